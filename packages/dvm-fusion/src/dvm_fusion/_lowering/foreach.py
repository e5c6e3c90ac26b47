"""Foreach operators as one call for each tensor, so that each tensor's update becomes a kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .registry import functional_overloads

aten = torch.ops.aten

_SAME_NAME = (
    "abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp "
    "expm1 floor frac lerp log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh "
    "sqrt sub tan tanh trunc zero"
)
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm", "max": "max"}
# One that DVM cannot fuse is better left whole.
_ON_ASCEND = "abs add addcdiv addcmul clamp_max clamp_min copy div lerp mul neg pow reciprocal sqrt sub zero"


def _one_by_one(op: Any, *args: Any, **kwargs: Any) -> Any:
    lists = [arg for arg in args if isinstance(arg, list | tuple)]
    name = op.__name__.removesuffix("_")
    takes_value = name in ("addcmul", "addcdiv") and len(args) == 4
    is_fused = (t.is_cpu or (t.device.type == "npu" and name in _ON_ASCEND.split()) for t in lists[0])
    are_refused = not lists[0] or len(set(map(len, lists))) > 1  # the operator itself says what is wrong
    if are_refused or not all(is_fused) or (takes_value and isinstance(args[3], torch.Tensor)):
        return NotImplemented
    results = []
    for n in range(len(lists[0])):
        own = [arg[n] if isinstance(arg, list | tuple) else arg for arg in args]
        if op is aten.linalg_vector_norm and len(own) == 3:
            kwargs["dtype"] = own.pop()
        results.append(op(*own[:3], value=own[3]) if takes_value else op(*own, **kwargs))
    return results


@functools.cache
def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        overload: functools.partial(_one_by_one, getattr(aten, single))
        for name, single in ({name: name for name in _SAME_NAME.split()} | _RENAMED).items()
        for overload in functional_overloads(getattr(aten, f"_foreach_{name}"))
    }


def _in_place_one_by_one(op: Any, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if _one_by_one(op, *args, **kwargs) is NotImplemented else None


@functools.cache
def in_place_foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    """For `fuse`. Tracing makes these functional before it looks for a decomposition."""
    packets = {
        getattr(aten, f"_foreach_{name}_"): getattr(aten, f"{name}_")
        for name in _SAME_NAME.replace("clone", "").split()
    }
    return {
        getattr(packet, overload): functools.partial(_in_place_one_by_one, single)
        for packet, single in packets.items()
        for overload in packet.overloads()
    }
