"""The inductor-npu command."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from ._cache import Cache
from ._version import __version__


def _parser() -> argparse.ArgumentParser:
    exact: dict[str, Any] = {"allow_abbrev": False}  # or a new flag would break an abbreviation
    parser = argparse.ArgumentParser(
        "inductor-npu", description="Manage inductor-npu's compiled kernels.", **exact
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    actions = commands.add_parser("cache", help="the kernel cache", **exact).add_subparsers(
        required=True, dest="action"
    )
    actions.add_parser("info", help="show where it is and how much it holds", **exact)
    actions.add_parser("clear", help="remove every kernel that is not being built or loaded", **exact)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    action = _parser().parse_args(argv).action
    try:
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
    except (OSError, ValueError) as error:
        print(f"inductor-npu: {error}", file=sys.stderr)
        return 1
    return 0
