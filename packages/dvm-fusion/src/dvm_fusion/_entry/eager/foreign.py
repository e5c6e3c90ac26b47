"""Code that reads a tensor's memory without asking torch: compiled functions, and C++ extensions."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

import torch

from .watched import this_thread

_OWN_PACKAGES = ("torch", "torch_npu", "functorch", "dvm_fusion")


class _EagerStance:
    """While a thread records, `torch.compile` leaves its functions to Python, which is then recorded too.

    `torch.compiler.set_stance` would do that for all threads, and import Dynamo. So this stands in for the
    stance's field instead. It also waits on `sys.meta_path`, in case the function imports Dynamo.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __get__(self, stance: Any, owner: Any = None) -> Any:
        return (
            "force_eager"
            if this_thread.is_watching
            else getattr(stance, "__dict__", {}).get("stance", "default")
        )

    def __set__(self, stance: Any, value: str) -> None:
        stance.__dict__["stance"] = value

    @staticmethod
    def _put(field: Any) -> bool:
        if owner := getattr(sys.modules.get("torch._dynamo.eval_frame"), "DynamoStance", None):
            owner.stance = field
        return owner is not None

    def find_spec(self, *_: Any) -> None:
        self._put(self)

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1 and not self._put(self):
                sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._put("default")
                if self in sys.meta_path:  # a new list, since another thread may be importing
                    sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


compiled_code_in_eager = _EagerStance()


def has_foreign_backward(roots: Iterable[torch.Tensor]) -> bool:
    """Whether a backward from these would run compiled code, or a C++ extension's own function."""
    pending = [node for root in roots if (node := root.grad_fn)]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if type(node).__name__ in ("CompiledFunctionBackward", "CppFunction"):
            return True
        earlier = {each for each, _ in node.next_functions if each is not None and each not in seen}
        seen |= earlier
        pending += earlier
    return False


def _takes_tensors(module: Any) -> bool:
    """Whether it is an extension that is linked to the library which unpacks torch's Python objects."""
    path = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(path, str) or not path.endswith(tuple(EXTENSION_SUFFIXES)):
        return False
    try:
        return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "THPVariableClass")
    except OSError:
        return False


class _Extensions:
    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._count = 0
        self._imported: set[str] = set()

    def names(self) -> set[str]:
        """Of the loaded extensions, other than torch's, whose functions take tensors."""
        if len(sys.modules) != self._count:
            modules = sys.modules.copy()
            for name in modules.keys() - self._seen:
                if name.partition(".")[0] not in _OWN_PACKAGES and _takes_tensors(modules[name]):
                    self._imported.add(name)
            self._seen, self._count = set(modules), len(modules)
        # What `load` and `load_inline` build is not always entered among the modules.
        built = getattr(sys.modules.get("torch.utils.cpp_extension"), "JIT_EXTENSION_VERSIONER", None)
        if not built or not built.entries:
            return self._imported
        versions = (f"{name}_v{n}" for name, entry in built.entries.items() for n in range(entry.version + 1))
        return {*self._imported, *built.entries, *versions}


extensions = _Extensions()
