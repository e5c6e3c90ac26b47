"""An Inductor backend with no compile wait. `torch.compile(backend="inductor_npu")` needs no import."""

import typing as _typing

from ._summary import Summary, summary
from ._version import __version__

if _typing.TYPE_CHECKING:
    from ._checks import AccuracyError, FusedLayoutContractError
    from ._native.kernels import NpuInductorAutoTuneKernel, NpuInductorKernel

__all__ = [
    "AccuracyError",
    "FusedLayoutContractError",
    "NpuInductorAutoTuneKernel",
    "NpuInductorKernel",
    "Summary",
    "__version__",
    "summary",
]


def __getattr__(name: str) -> _typing.Any:
    # On demand, so that the command line does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _checks
    from ._native import kernels

    return getattr(_checks if name.endswith("Error") else kernels, name)
