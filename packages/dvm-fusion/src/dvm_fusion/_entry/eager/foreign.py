"""Code that reads a tensor's memory without asking torch: compiled backwards, and C++ extensions."""

import ctypes
import os
import sys
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

import torch

_OWN_PACKAGES = ("torch", "torch_npu", "functorch", "dvm_fusion")
# The last is torch's, but lays its gradients out in another way under a dispatch mode.
_FOREIGN_NODES = ("CompiledFunctionBackward", "CppFunction", "OrmqrBackward0")


def has_foreign_backward(roots: Iterable[torch.Tensor]) -> bool:
    """Whether a backward from these would run compiled code, or a C++ extension's own function."""
    pending = [node for root in roots if (node := root.grad_fn)]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if type(node).__name__ in _FOREIGN_NODES:
            return True
        earlier = {each for each, _ in node.next_functions if each is not None and each not in seen}
        seen |= earlier
        pending += earlier
    return False


def takes_tensors(module: Any) -> bool:
    """Whether it is an extension, other than torch's, that is linked to the library which unpacks tensors."""
    path = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(path, str) or not path.endswith(tuple(EXTENSION_SUFFIXES)):
        return False
    if module.__name__.partition(".")[0] in _OWN_PACKAGES:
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
        """Of the loaded extensions whose functions take tensors."""
        if len(sys.modules) != self._count:
            modules = sys.modules.copy()
            for name in modules.keys() - self._seen:
                if takes_tensors(modules[name]):
                    self._imported.add(name)
            self._seen, self._count = set(modules), len(modules)
        # What `load` and `load_inline` build is not always entered among the modules.
        built = getattr(sys.modules.get("torch.utils.cpp_extension"), "JIT_EXTENSION_VERSIONER", None)
        if not built or not built.entries:
            return self._imported
        versions = (f"{name}_v{n}" for name, entry in built.entries.items() for n in range(entry.version + 1))
        return {*self._imported, *built.entries, *versions}


extensions = _Extensions()
