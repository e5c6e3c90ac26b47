"""Reading trace files, whole or cut short."""

import gzip
import io
import json
import mmap
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from .._format import HEADER, SEPARATOR, STATUS

Event = dict[str, Any]

_HEADER_BYTES = 16384
# Far above any summary that we write, even after another tool has indented it.
MAX_FILE_BYTES = 512_000_000
# Likewise for an event. A trace is read in blocks of this many characters.
MAX_EVENT_LENGTH = 1_000_000
_STATUS = b'{"ph":"M","name":"%b"' % STATUS.encode()
_BETWEEN_EVENTS = re.compile(r"[\s,\0]*")


class InputError(Exception):
    """Something that the user gave us cannot be used. The message says what and why."""


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn a missing or mistyped field of a file into a message that names the file."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path} is damaged: the field {error} is missing") from None
    except RecursionError:
        raise InputError(f"{path} is damaged: it is nested too deeply") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            yield file  # type: ignore[misc]
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def read_text(path: Path, limit: int | None = None) -> str:
    """A file's text, or that of its first `limit` bytes. It may be gzipped, and in any encoding of JSON."""
    with _opened(path) as file:
        data = file.read(limit or MAX_FILE_BYTES + 1)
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


def read_events(path: Path) -> Iterator[Event]:
    # A file may be rotated away after we have listed it, if the job is still running.
    with suppress(FileNotFoundError), _opened(path) as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        with io.TextIOWrapper(file, encoding, errors="replace") as text:
            yield from _parse(text, path)


def read_tail(path: Path, size: int, later: list[Path]) -> tuple[bool, Iterable[Event]]:
    """The events in this file that are among the last `size` bytes of it and the later ones, with its last
    status; and whether any were left out."""
    with suppress(FileNotFoundError):
        size = max(size - sum(each.stat().st_size for each in later), 0)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            # Only a file as we write it can be entered in the middle.
            if len(data) > size and data[:5] == b'[\n{"p' and (status := data.rfind(_STATUS)) > 0:
                start = data.find(SEPARATOR, len(data) - size)
                start = len(data) if start < 0 else start
                earlier = data[status : data.find(SEPARATOR, status)] if status < start else b""
                text = (b"[" + earlier + data[start:]).decode(errors="replace")
                return True, _parse(io.StringIO(text), path)
    return False, read_events(path)


def _parse(file: IO[str], path: Path) -> Iterator[Event]:
    """The members of a JSON array, which may lack its end."""
    text, line = file.read(MAX_EVENT_LENGTH).replace("[", " ", 1), 1
    decode = json.JSONDecoder().raw_decode
    while True:
        more, at = file.read(MAX_EVENT_LENGTH), 0
        try:  # With one event a line, as we write them, a whole block can be parsed at once.
            cut = text.rfind("},\n") + 1
            events, at = json.loads("[" + text[:cut].lstrip(", \n") + "]"), cut
        except json.JSONDecodeError:
            events = []
        yield from events
        while (at := _BETWEEN_EVENTS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            try:
                event, end = decode(text, at)
            except json.JSONDecodeError as error:
                if more and len(text) - at < MAX_EVENT_LENGTH:
                    break
                # A job that was killed can have spoilt only the last line.
                if not more and "\n" not in text[at:].rstrip(" \t\n\0"):
                    return
                raise InputError(
                    f"{path} is damaged at line {line + error.lineno - 1}: {error.msg}"
                ) from None
            at = end
            yield event
        if not more:
            return
        text, line = text[at:] + more, line + text.count("\n", 0, at)


def check_version(path: Path, found: object, known: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} is damaged: its format version is {found!r}")
    if found > known:
        raise InputError(f"{path} has format version {found}, and we read up to {known}: upgrade mstx-patch")
