"""Writing a file whole, or not at all."""

import gzip
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .._analyse.reader import InputError


@contextmanager
def replacing(output: Path) -> Iterator[IO[str]]:
    """A name that ends in .gz is compressed."""
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    try:
        with (gzip.open if output.suffix == ".gz" else open)(partial, "wt", encoding="utf-8") as file:
            yield file
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)
