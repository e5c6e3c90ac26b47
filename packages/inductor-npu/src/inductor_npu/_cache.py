"""The disk cache of compiled libraries and tuning results.

    <folder>/v1/<key>/   kernel.cpp, kernel.so, kernel.sha256, tuning-<setting>.json
    <folder>/v1/<key>/   or only tuning-<step>.json, for the contractions on one kind of processor
    <folder>/v1/<key>.staging/
    <folder>/locks/<the key's first two digits>

An entry is built under its lock, in the staging folder, and appears by one rename.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

FORMAT = "v1"
DEFAULT_MEGABYTES = 512
SOURCE, LIBRARY, _DIGEST = "kernel.cpp", "kernel.so", "kernel.sha256"


class UnsafeCache(OSError):
    pass


class Usage(NamedTuple):
    entries: int
    bytes: int


def _check_trusted(path: Path, *, may_be_shared: bool = False) -> None:
    """In a shared folder such as /tmp, the sticky bit keeps others from replacing what is ours."""
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        raise UnsafeCache(f"{path} is a symbolic link")
    if status.st_uid not in (0, os.geteuid()):
        raise UnsafeCache(f"{path} belongs to another user")
    if status.st_mode & 0o022 and not (may_be_shared and status.st_mode & stat.S_ISVTX):
        raise UnsafeCache(f"{path} can be written by other users")


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _remove(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def _write_private(path: Path, text: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "w") as file:
        file.write(text)


class Cache:
    def __init__(self, folder: Path | None = None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inductor-npu")
        self.folder = (
            Path(folder or os.environ.get("INDUCTOR_NPU_CACHE_DIR") or default).expanduser().resolve()
        )
        self._entries = self.folder / FORMAT
        megabytes = os.environ.get("INDUCTOR_NPU_CACHE_MB") or str(DEFAULT_MEGABYTES)
        try:
            self.limit = int(float(megabytes) * 1e6)
        except (ValueError, OverflowError):
            self.limit = -1
        if self.limit < 0:
            raise ValueError(f"INDUCTOR_NPU_CACHE_MB must be a number of megabytes, not {megabytes!r}")

    def prepare(self) -> None:
        """Create the folders, and make sure that nobody else can swap them."""
        for folder in (*reversed(self.folder.parents), self.folder, self._entries, self.folder / "locks"):
            if not folder.exists():
                folder.mkdir(mode=0o700, exist_ok=True)
            _check_trusted(folder, may_be_shared=folder in self.folder.parents)

    def _locked(self, key: str, *, wait: bool = True) -> contextlib.AbstractContextManager[Any]:
        lock = filelock.FileLock(self.folder / "locks" / key[:2], mode=0o600)
        return lock.acquire(blocking=wait)

    def _is_sound(self, entry: Path) -> bool:
        try:
            for path in (entry, entry / LIBRARY, entry / _DIGEST):
                _check_trusted(path)
            return (entry / _DIGEST).read_bytes() == _digest(entry / LIBRARY).encode()
        except OSError:
            return False

    @contextlib.contextmanager
    def library(self, key: str, source: str, build: Callable[[Path, Path], None]) -> Iterator[Path]:
        """The library's path, valid inside the block. A missing, damaged or unsafe entry is built anew."""
        entry, staging = self._entries / key, self._entries / f"{key}.staging"
        with self._locked(key):
            built = not self._is_sound(entry)
            if built:
                _remove(staging)
                staging.mkdir(mode=0o700)
                try:
                    _write_private(staging / SOURCE, source)
                    build(staging / SOURCE, staging / LIBRARY)
                    (staging / LIBRARY).chmod(0o700)
                    _write_private(staging / _DIGEST, _digest(staging / LIBRARY))
                    _remove(entry)
                    staging.rename(entry)
                finally:
                    _remove(staging)
            os.utime(entry)  # marks it as used
            yield entry / LIBRARY
        if built:
            self.shrink_to(self.limit)

    def read_tuning(self, key: str, setting: str) -> Any:
        try:
            return json.loads((self._entries / key / f"tuning-{setting}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def write_tuning(self, key: str, setting: str, result: Any) -> None:
        # A result that cannot be stored, or is cut short, only costs another tuning.
        with contextlib.suppress(OSError), self._locked(key):
            (self._entries / key).mkdir(mode=0o700, exist_ok=True)
            _write_private(self._entries / key / f"tuning-{setting}.json", json.dumps(result))

    def _survey(self) -> list[tuple[float, int, Path]]:
        """Each entry's last use and size, oldest first."""
        found = []
        for entry in self._entries.glob("*"):
            with contextlib.suppress(OSError):  # another process may be removing it
                size = sum(path.lstat().st_size for path in entry.iterdir())
                found.append((entry.lstat().st_mtime, size, entry))
        return sorted(found)

    def usage(self) -> Usage:
        found = self._survey()
        return Usage(sum(not entry.suffix for _, _, entry in found), sum(size for _, size, _ in found))

    def shrink_to(self, limit: int) -> None:
        """Remove what killed builds left, then the entries used longest ago. Those in use stay."""
        found = self._survey()
        total = sum(size for _, size, _ in found)
        for _, size, entry in found:
            if total > limit or entry.suffix:
                with contextlib.suppress(filelock.Timeout), self._locked(entry.name, wait=False):
                    _remove(entry)
                    total -= size


@functools.cache
def _private_cache(problem: str) -> Cache:
    warnings.warn(
        f"inductor_npu keeps no kernels after this process: {problem}", RuntimeWarning, stacklevel=1
    )
    cache, owner = Cache(Path(tempfile.mkdtemp(prefix="inductor-npu-"))), os.getpid()
    atexit.register(lambda: shutil.rmtree(cache.folder, ignore_errors=True) if os.getpid() == owner else None)
    cache.prepare()
    return cache


def usable_cache() -> Cache:
    cache = Cache()
    try:
        cache.prepare()
    except OSError as problem:
        return _private_cache(str(problem))
    return cache
