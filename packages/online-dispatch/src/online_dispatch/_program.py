"""Running a script or a module as `python` does, from its `__main__` to its last handler at exit.

`runpy` is not enough: it takes `__main__` away when the last line has run. A thread or a handler that saves a
model after that could no longer pickle the classes that the script defines.
"""

import atexit
import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import re
import sys
import threading
from types import ModuleType
from typing import Any

from ._console import say
from ._errors import InputError, OpFailedError

INTERRUPTED = 130


def _hint(command: str) -> str:
    name = os.path.basename(command)
    if name == "torchrun":
        return "put torchrun first, as in `torchrun --nproc-per-node 2 -m online_dispatch run train.py`"
    if re.fullmatch(r"python[\d.]*", name):
        return "leave out `python`, and name the script"
    return "to run a module, use -m"


class Program:
    def __init__(self, target: str, arguments: list[str], *, is_module: bool) -> None:
        if not is_module and not os.path.exists(target):
            raise InputError(f"there is no script {target}; {_hint(target)}")
        self._target, self._is_module = target, is_module
        # A folder or a zip file holds a `__main__.py`.
        self._importer: Any = None if is_module else pkgutil.get_importer(os.path.abspath(target))
        home = os.path.abspath(target) if self._importer else os.path.dirname(os.path.realpath(target))
        sys.argv = [target, *arguments]
        sys.path.insert(0, os.getcwd() if is_module else home)
        package = target.partition(".")[0]
        if is_module and not (package and importlib.util.find_spec(package)):
            raise InputError(f"there is no module {target}")

    def _main_module(self) -> ModuleType:
        if self._is_module:
            spec = importlib.util.find_spec(self._target)
            if spec and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(f"{self._target}.__main__")
        elif self._importer:
            spec = self._importer.find_spec("__main__")
        else:
            path, main = os.path.abspath(self._target), ModuleType("__main__")
            kind = importlib.machinery.SourcelessFileLoader if path.endswith(".pyc") else _ScriptLoader
            vars(main).update(__file__=path, __cached__=None, __loader__=kind("__main__", path))
            return main
        if spec is None:
            raise SystemExit(f"online-dispatch: {self._target} has no module to run")
        if self._is_module:
            sys.argv[0] = spec.origin or self._target
        main = importlib.util.module_from_spec(spec)
        main.__name__ = "__main__"
        return main

    def run(self) -> int:
        """Returns the program's own exit status."""
        try:
            main: Any = self._main_module()
            main.__builtins__, sys.modules["__main__"] = builtins, main
            exec(main.__loader__.get_code(main.__spec__.name if main.__spec__ else "__main__"), vars(main))
        except SystemExit as stop:
            if stop.code is None or isinstance(stop.code, int):
                return stop.code or 0
            say(str(stop.code))
            return 1
        except OpFailedError as error:
            say(f"online-dispatch: stopped at {error.call}")
            return 1
        except BaseException as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals is globals():
                frames = frames.tb_next
            # A program may have its own hook, which saves a checkpoint.
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0


class _ScriptLoader(importlib.machinery.SourceFileLoader):
    def path_stats(self, path: str) -> Any:
        """Without these, no bytecode is read or written, as for any script."""
        raise OSError(path)


def shut_down() -> None:
    """Wait for the program's threads and run the handlers at exit now, while the status can still change."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    finally:
        atexit._run_exitfuncs()
