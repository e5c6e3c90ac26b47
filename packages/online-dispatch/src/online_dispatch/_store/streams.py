"""Appending to a file of results, on a disk that may be full."""

import csv
import errno
import io
from collections.abc import Iterable
from pathlib import Path

from .._console import say


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def as_text(cell: str) -> str:
    """Keep a spreadsheet from taking a name for a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


class Stream:
    """An unbuffered file: a killed job loses nothing. After an error it says so once, and drops the rest."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: io.FileIO | None = None
        self.error: OSError | None = None
        try:
            self._file = io.FileIO(path, "a")
        except OSError as error:
            self._fail(error)

    def write(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        try:
            while self._file and data:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._fail(error)

    def write_rows(self, rows: Iterable[Iterable[object]]) -> None:
        self.write(csv_text(rows))

    def close(self) -> None:
        file, self._file = self._file, None
        try:
            if file:
                file.close()
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        self.error = error
        say(f"online-dispatch: cannot write {self._path} ({error.strerror}); checking goes on without it")
        self.close()
