"""The inductor-npu command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ._cache import Cache
from ._library.build import build
from ._native.compiler import CannotCompile
from ._version import __version__


def _parser() -> argparse.ArgumentParser:
    exact: dict[str, Any] = {"allow_abbrev": False}  # or a new flag would break an abbreviation
    parser = argparse.ArgumentParser(
        "inductor-npu",
        description="Build a saved model into a C library, or manage the kernel cache.",
        **exact,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    actions = commands.add_parser("cache", help="the kernel cache", **exact).add_subparsers(
        required=True, dest="action"
    )
    actions.add_parser("info", help="show where it is and how much it holds", **exact)
    actions.add_parser("clear", help="remove every kernel that is not being built or loaded", **exact)
    builder = commands.add_parser(
        "build", help="build a saved model into a shared library and a C header", **exact
    )
    builder.add_argument("model", type=Path, help="a file that dvm_fusion.save has written")
    builder.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the files"
    )
    builder.add_argument("--name", help="of the library and its functions (default: the model file's)")
    builder.add_argument(
        "--no-tuning", action="store_true", help="do not time the contractions on this machine"
    )
    return parser


def _manage_cache(action: str) -> None:
    cache = Cache()
    if cache.folder.exists():
        cache.prepare()
    before = cache.usage()
    if action == "clear":
        cache.shrink_to(-1)
        print(f"removed {before.entries - cache.usage().entries} kernels from {cache.folder}")
    else:
        print(f"folder   {cache.folder}\nkernels  {before.entries}")
        print(f"size     {before.bytes / 1e6:.1f} of {cache.limit / 1e6:g} MB")


def main(argv: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(argv)
    try:
        if given.command == "build":
            model, folder = given.model.expanduser(), given.output.expanduser()
            print(*build(model, folder, given.name, tunes=not given.no_tuning), sep="\n")
        else:
            _manage_cache(given.action)
    except (OSError, ValueError, CannotCompile) as error:
        print(f"inductor-npu: {error}", file=sys.stderr)
        return 1
    return 0
