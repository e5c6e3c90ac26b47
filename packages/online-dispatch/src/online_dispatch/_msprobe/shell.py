"""`online-dispatch parse`: msprobe's shell for dumped tensors, whose commands also run one at a time."""

import argparse
import cmd
import contextlib
import difflib
import glob
import math
import os
import re
import shlex
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .._console import say
from .._errors import InputError
from . import arrays, cann, statistics

_DATA = Path("parse_data")
_WAYS_OUT = ("exit", "quit", "EOF")


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _existing(text: str) -> Path:
    if not os.path.exists(_path(text)):
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return _path(text)


def _at_least_zero(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be 0 or more, not {text}")
        return kind(text)

    return number


def _layout(text: str) -> str:
    if not re.fullmatch(r"\w+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a layout such as NCHW")
    return text


def _pt(args: argparse.Namespace) -> bool:
    arrays.show(args.name)
    return True


def _cn(args: argparse.Namespace) -> bool:
    return arrays.compare(
        args.my_dump_path, args.golden_dump_path, args.print, args.atol, args.rtol, args.save
    )


def _pk(args: argparse.Namespace) -> bool:
    statistics.show(args.file, args.name)
    return True


def _vc(args: argparse.Namespace) -> bool:
    trees = (args.my_dump_path, args.golden_dump_path)
    for tree in trees:
        if not tree.is_dir():
            raise InputError(f"{tree} is not a folder; compare two files with cn")
    # pt and cn leave text files beside the arrays.
    if all(any(tree.rglob("*.npy")) or arrays.is_run(tree) for tree in trees):
        return arrays.compare_trees(*trees, args.output_path or _DATA / "batch_compare_result")
    for tree in trees:
        if not any(path.is_file() for path in tree.rglob("*")):
            raise InputError(f"{tree} holds no files")
    cann.compare(cann.find_tool(args.msaccucmp_path), *trees, args.output_path or _DATA / "compare_result")
    return True


def _dc(args: argparse.Namespace) -> bool:
    tool = cann.find_tool(args.msaccucmp_path)
    cann.convert(tool, args.name, args.format, args.output_path or _DATA / "dump_convert")
    return True


def _cad(args: argparse.Namespace) -> bool:
    out_dir = args.output_path or _DATA / "batch_dump_convert" / time.strftime("%Y%m%d%H%M%S")
    return cann.convert_tree(cann.find_tool(args.msaccucmp_path), args.my_dump_path, out_dir)


def add_commands(parent: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    subparsers = parent.add_subparsers(title="commands", metavar="COMMAND")

    def command(action: Callable[[argparse.Namespace], bool], text: str) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(action.__name__[1:], help=text, description=text, allow_abbrev=False)
        parser.set_defaults(action=action)
        return parser

    pt = command(_pt, "Show an npy file or a dump, and write it as text beside itself.")
    pt.add_argument("-n", "--name", required=True, type=_existing, help="the npy file or dump")
    cn = command(_cn, "Compare two npy files, or two dumps.")
    vc = command(_vc, "Compare two folders of dumps. For binary kernel dumps, this needs CANN.")
    for parser in (cn, vc):
        parser.add_argument("-m", "--my_dump_path", required=True, type=_existing, help="the values to judge")
        parser.add_argument(
            "-g", "--golden_dump_path", required=True, type=_existing, help="the right values"
        )
    cn.add_argument("-p", "--print", type=_at_least_zero(int), default=20, help="rows to show (20)")
    cn.add_argument(
        "-al", "--atol", type=_at_least_zero(float), default=1e-3, help="absolute tolerance (0.001)"
    )
    cn.add_argument(
        "-rl", "--rtol", type=_at_least_zero(float), default=1e-3, help="relative tolerance (0.001)"
    )
    cn.add_argument("-s", "--save", action="store_true", help="write both as text too")
    pk = command(_pk, "Show an op's statistics and call stack from a run, a .pkl or a dump.json.")
    pk.add_argument("-f", "--file", required=True, type=_existing, help="a run, or msprobe's file")
    pk.add_argument("-n", "--name", required=True, help="the start of the op's name")
    dc = command(_dc, "Convert a binary kernel dump to npy. This needs CANN.")
    dc.add_argument("-n", "--name", required=True, type=_existing, help="the dump, or a folder of them")
    dc.add_argument("-f", "--format", type=_layout, help="the layout to convert to, such as NCHW")
    cad = command(
        _cad, "Convert every kernel dump in a tree to <op name>/<timestamp>/*.npy. This needs CANN."
    )
    cad.add_argument("-m", "--my_dump_path", required=True, type=_existing, help="the tree")
    for parser, flag in ((vc, "-cmp_path"), (dc, "-cmp_path"), (cad, "-asc")):
        parser.add_argument("-out", "--output_path", type=_path, help=f"the folder to write (under {_DATA}/)")
        parser.add_argument(flag, "--msaccucmp_path", type=_path, help="CANN's msaccucmp.py")
    return dict(subparsers.choices)


def execute(args: argparse.Namespace) -> int:
    with np.errstate(all="ignore"):
        return 0 if args.action(args) else 1


class Shell(cmd.Cmd):
    intro = (
        "Commands: pt, cn, pk, vc, dc, cad. Type help, or help COMMAND; Tab completes; exit or Ctrl-D leaves."
    )
    prompt = "Parse >>> "

    def __init__(self) -> None:
        super().__init__()
        self._parsers = add_commands(argparse.ArgumentParser(prog=""))
        for name, parser in self._parsers.items():
            parser.prog = name

    def run(self) -> int:
        with contextlib.suppress(ImportError):
            import readline

            readline.set_completer_delims(" \t")  # So that a flag or a path is one word.
        while True:
            try:
                self.cmdloop()
                return 0
            except KeyboardInterrupt:
                self.intro = "\nType exit, or press Ctrl-D, to leave."
            except UnicodeDecodeError as error:
                self.intro = f"error: that is not {error.encoding} text"

    def onecmd(self, line: str) -> bool:
        try:
            name, *words = shlex.split(line) or [""]
            if name in _WAYS_OUT:
                print()
                return True
            if name in ("help", "?", "-h", "--help"):
                self._help(words)
            elif name:
                execute(self._parser(name).parse_args(words))
        except SystemExit:
            pass  # argparse has shown its help, or what was wrong.
        except Exception as error:
            say(f"error: {error}")
        return False

    def _parser(self, name: str) -> argparse.ArgumentParser:
        if name not in self._parsers:
            close = difflib.get_close_matches(name.lower(), self.completenames(""), n=1, cutoff=0.5)
            hint = f"did you mean {close[0]}?" if close else "type help to list them"
            raise InputError(f"there is no command {name!r}; {hint}")
        return self._parsers[name]

    def _help(self, names: list[str]) -> None:
        for name in names:
            self._parser(name).print_help()
        if not names:
            for name, parser in self._parsers.items():
                print(f"{name:5}{parser.description}")
            print("help Show this list, or with a command its flags.\nexit Leave.")

    def completenames(self, text: str, *ignored: object) -> list[str]:
        return [name for name in (*self._parsers, "help", "exit", "quit") if name.startswith(text)]

    def complete_help(self, text: str, *ignored: object) -> list[str]:
        return [name for name in self._parsers if name.startswith(text)]

    def completedefault(self, *context: str) -> list[str]:
        text, line = context[:2]
        parser = self._parsers.get(line.split()[0])
        if parser and text.startswith("-"):
            return [flag for flag in parser._option_string_actions if flag.startswith(text)]
        paths = glob.glob(glob.escape(os.path.expanduser(text)) + "*")
        return sorted(path + os.sep if os.path.isdir(path) else shlex.quote(path) for path in paths)
