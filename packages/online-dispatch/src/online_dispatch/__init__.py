"""Name the PyTorch operator that computes wrongly, in a real training run."""

import importlib as _importlib
import typing as _typing

from ._errors import DispatchException, OpFailedError
from ._records import Call
from ._version import __version__ as __version__

if _typing.TYPE_CHECKING:
    from ._api import check, fallback, watch
    from ._judge.reference import register_reference
    from ._msprobe.dispatch import PtdbgDispatch
    from ._run import Run

__all__ = [
    "Call",
    "DispatchException",
    "OpFailedError",
    "PtdbgDispatch",
    "Run",
    "check",
    "fallback",
    "register_reference",
    "watch",
]

# Loaded on first use: the commands that only read results start at once, and work where torch does not.
_NEEDING_TORCH = {
    "PtdbgDispatch": "._msprobe.dispatch",
    "Run": "._run",
    "check": "._api",
    "fallback": "._api",
    "register_reference": "._judge.reference",
    "watch": "._api",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _NEEDING_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # First, because in a process that a checked job has started, importing torch imports our modules.
        _importlib.import_module("torch")
        return getattr(_importlib.import_module(_NEEDING_TORCH[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
