"""The disk cache, with a stand-in for the compiler except where a library is loaded."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from inductor_npu import __version__
from inductor_npu._cache import Cache, UnsafeCache
from inductor_npu._native import compiler
from tests.harness.compilers import check
from tests.harness.processes import run_python

FETCH = """
import os, sys, time
from inductor_npu._cache import Cache

def build(source, library):
    print("built")
    library.write_text("half")
    if sys.argv[1] == "die":
        os.kill(os.getpid(), 9)
    time.sleep(0.3)
    library.write_text("whole")

cache = Cache()
cache.prepare()
with cache.library("abcd", "source", build) as path:
    print(path.read_text())
"""


def fetch(cache, key, size=10):
    """Returns whether it had to be built."""
    built = []
    with cache.library(
        key, "source", lambda _, library: built.append(library.write_bytes(b"x" * size))
    ) as path:
        assert path.read_bytes() == b"x" * size
    return bool(built)


@pytest.fixture
def cache(empty_cache):
    cache = Cache()
    cache.prepare()
    return cache


def test_eight_processes_build_once(empty_cache):
    racers = [
        subprocess.Popen([sys.executable, "-c", FETCH, "live"], stdout=subprocess.PIPE, text=True)
        for _ in range(8)
    ]
    assert sorted(racer.communicate()[0] for racer in racers) == ["built\nwhole\n", *["whole\n"] * 7]


def test_kill_in_mid_write(cache):
    assert run_python("-c", FETCH, "die", check=False).returncode == -signal.SIGKILL
    assert cache.usage().entries == 0
    fetch(cache, "ef01")
    assert [entry.name for entry in cache.folder.glob("v1/*")] == ["ef01"]
    assert run_python("-c", FETCH, "live").stdout == "built\nwhole\n"


def replace_with_link(path):
    moved = path.rename(path.parents[2] / "elsewhere")
    path.symlink_to(moved)


DAMAGE = {
    "cut short": lambda entry: (entry / "kernel.so").write_bytes(b"x"),
    "no library": lambda entry: (entry / "kernel.so").unlink(),
    "bad digest": lambda entry: (entry / "kernel.sha256").write_bytes(b"\xff"),
    "a file for a folder": lambda entry: shutil.rmtree(entry) or entry.touch(),
    "library writable by others": lambda entry: (entry / "kernel.so").chmod(0o706),
    "folder writable by the group": lambda entry: entry.chmod(0o770),
    "symbolic link": lambda entry: replace_with_link(entry / "kernel.so"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_or_unsafe_entry_is_built_anew(cache, damage):
    assert [fetch(cache, "abcd"), fetch(cache, "abcd")] == [True, False]
    DAMAGE[damage](cache.folder / "v1" / "abcd")
    assert [fetch(cache, "abcd"), fetch(cache, "abcd")] == [True, False]


def test_another_users_library_is_never_loaded(cache, monkeypatch):
    fetch(cache, "abcd")
    path, lstat = cache.folder / "v1" / "abcd" / "kernel.so", Path.lstat

    def foreign(self):
        status = list(lstat(self))
        return os.stat_result([*status[:4], os.geteuid() + 1, *status[5:]]) if self == path else lstat(self)

    monkeypatch.setattr(Path, "lstat", foreign)
    assert fetch(cache, "abcd")


def test_folder_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    shared = tmp_path / "shared"
    shared.mkdir()
    shared.chmod(0o777)
    monkeypatch.setenv("INDUCTOR_NPU_CACHE_DIR", str(shared / "kernels"))
    with pytest.raises(UnsafeCache, match="shared can be written by other users"):
        Cache().prepare()
    with pytest.warns(RuntimeWarning, match="keeps no kernels after this process"):
        check("inductor_npu", lambda x: x * 7, (torch.ones(3),), options={"tier": "native"})
    assert not list(shared.iterdir())
    shared.chmod(0o1777)
    Cache().prepare()


def test_size_is_bounded_and_recent_entries_stay(cache):
    cache.limit = 3500
    for number, key in enumerate(["aa", "bb", "cc"]):
        fetch(cache, key, 1000)
        os.utime(cache.folder / "v1" / key, (number, number))
    fetch(cache, "aa", 1000)
    fetch(cache, "dd", 1000)
    assert sorted(entry.name for entry in cache.folder.glob("v1/*")) == ["aa", "cc", "dd"]


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 1, "tiling": [7, 0, 0], "beats_vm": true}'])
def test_damaged_tuning_is_done_again(cache, text):
    for _ in range(2):
        torch.compiler.reset()
        torch._inductor.codecache.PyCodeCache.cache_clear()
        check("inductor_npu", lambda x: x * 7, (torch.ones(3),), options={"tier": "native"})
        (record,) = cache.folder.glob("v1/*/tuning-*.json")
        assert '"tiling": [' in record.read_text()
        assert record.read_text() != text
        record.write_text(text)


def test_key_covers_compiler_flags_cpu_and_version(tmp_path, monkeypatch):
    isa = ["avx2"]

    def fingerprint():
        compiler._find.cache_clear()
        return compiler.find_compiler(isa[-1]).fingerprint

    def install(version):
        (tmp_path / "cxx").write_text(f"#!/bin/sh\necho {version}\n")
        (tmp_path / "cxx").chmod(0o700)

    install(1)
    monkeypatch.setenv("CXX", str(tmp_path / "cxx"))
    seen = [fingerprint()]
    assert fingerprint() == seen[0]
    for change in (
        lambda: install(2),
        lambda: monkeypatch.setenv("CXX", f"{tmp_path / 'cxx'} -g"),
        lambda: isa.append("other"),
        lambda: monkeypatch.setattr(compiler, "__version__", "9"),
    ):
        change()
        seen.append(fingerprint())
    assert len(set(seen)) == len(seen)


def command(*args, **env):
    program = Path(sys.executable).with_name("inductor-npu")
    return subprocess.run([program, *args], capture_output=True, text=True, env=os.environ | env)


def test_command_line(empty_cache):
    assert command("cache", "info").stdout == f"folder   {empty_cache}\nkernels  0\nsize     0.0 of 512 MB\n"
    cache = Cache()
    cache.prepare()
    fetch(cache, "abcd", 300_000)
    (empty_cache / "notes.txt").write_text("not ours")
    assert "kernels  1\nsize     0.3 of 512 MB" in command("cache", "info").stdout
    assert command("cache", "clear").stdout == f"removed 1 kernels from {empty_cache}\n"
    assert (cache.usage(), (empty_cache / "notes.txt").exists()) == ((0, 0), True)
    assert command("--version").stdout == f"inductor-npu {__version__}\n"
    refused = command("cache", "info", INDUCTOR_NPU_CACHE_MB="1 GB")
    assert (refused.returncode, refused.stderr) == (
        1,
        "inductor-npu: INDUCTOR_NPU_CACHE_MB must be a number of megabytes, not '1 GB'\n",
    )
