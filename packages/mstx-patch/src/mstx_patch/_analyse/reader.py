"""Reading trace files, whole or cut short."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._format import HEADER

Event = dict[str, Any]

_HEADER_BYTES = 16384
# Far above any file that we write, even after another tool has indented it.
MAX_FILE_BYTES = 512_000_000


class InputError(Exception):
    """Something that the user gave us cannot be used. The message says what and why."""


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn a missing or mistyped field of a file into a message that names the file."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path} is damaged: the field {error} is missing") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def read_text(path: Path, limit: int | None = None) -> str:
    """A file's text, or that of its first `limit` bytes. It may be gzipped, and in any encoding of JSON."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            data: bytes = file.read(limit or MAX_FILE_BYTES + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} holds more than {MAX_FILE_BYTES // 10**6} MB, so mstx-patch did not write it"
        )
    return data.decode(json.detect_encoding(data), errors="replace")


def read_header(path: Path) -> Event | None:
    """The first event, if this is one of our trace files."""
    text = read_text(path, _HEADER_BYTES).lstrip()
    if not text.startswith("["):
        return None
    try:
        event, _ = json.JSONDecoder().raw_decode(text[1:].lstrip())
    except (RecursionError, ValueError):
        return None
    ours = isinstance(event, dict) and event.get("name") == HEADER and isinstance(event.get("args"), dict)
    return event if ours else None


def read_events(path: Path) -> list[Event]:
    try:
        text = read_text(path).rstrip(" \t\r\n\0")
    except FileNotFoundError:  # Rotated away since we listed it: the job is still running.
        return []
    try:
        events: list[Event] = json.loads(text if text.endswith("]") else text.rstrip(",") + "]")
    except json.JSONDecodeError as error:
        # One event a line, so a job that was killed can have spoilt only the last.
        whole_lines = text[: text.rfind("\n")].rstrip("\r,")
        try:
            events = json.loads(whole_lines + "]")
        except json.JSONDecodeError:
            raise InputError(f"{path} is damaged at line {error.lineno}: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{path} is damaged: it is nested too deeply") from None
    return events


def check_version(path: Path, found: object, known: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} is damaged: its format version is {found!r}")
    if found > known:
        raise InputError(f"{path} has format version {found}, and we read up to {known}: upgrade mstx-patch")
