"""See where a PyTorch job's time and memory go, with no code change and no harm to torch.compile."""

import importlib as _importlib
import typing as _typing

__version__ = "0.2.0"
__all__ = ["annotate", "apply_mstx_patch", "mark", "range_end", "range_start", "remove_mstx_patch"]

if _typing.TYPE_CHECKING:
    from ._observe.annotations import annotate, mark, range_end, range_start
    from ._session import apply_mstx_patch, remove_mstx_patch
else:

    def __getattr__(name):
        # Loaded on first use, because the commands must not import torch: `run` leaves that to the
        # job, which may set variables first, and the others work where torch is absent or broken.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Under `run`, importing torch imports our modules, so none of them may be half loaded then.
        _importlib.import_module("torch")
        for source in ("._observe.annotations", "._session"):
            members = vars(_importlib.import_module(source, __name__))
            globals().update({public: members[public] for public in __all__ if public in members})
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
