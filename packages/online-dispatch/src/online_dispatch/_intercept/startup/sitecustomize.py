"""Python runs this as it starts, in each process that a checked job starts. It waits for `import torch`."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _join_the_run() -> None:
    try:
        from online_dispatch._children import join_parent

        join_parent()
    except Exception as error:
        print(f"online-dispatch: process {os.getpid()} is not checked: {error!r}", file=sys.stderr)


class _TorchFinder:
    is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _join_the_run()

            loader.exec_module = exec_module
        return spec


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _TorchFinder())
_run_the_hidden_sitecustomize()
