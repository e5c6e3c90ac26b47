"""The inductor-npu command."""

import argparse
import sys
from collections.abc import Sequence

from ._cache import Cache
from ._version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="inductor-npu", description="Manage inductor-npu's compiled kernels."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    cache_command = parser.add_subparsers(required=True, dest="command").add_parser(
        "cache", help="the kernel cache"
    )
    actions = cache_command.add_subparsers(required=True, dest="action")
    actions.add_parser("info", help="show where it is and how much it holds")
    actions.add_parser("clear", help="remove every kernel that is not being built or loaded")
    action = parser.parse_args(argv).action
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
