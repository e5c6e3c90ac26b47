"""Float32 matrix products on our own kernel, for processors on which torch's library is slow."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import _vm
from .._torch import empty_strided_cpu, is_dense
from .launcher import instruction_set

aten = torch.ops.aten
SWITCH = "DVM_FUSION_CPU_MATMUL"
_IN_ATEN: dict[Any, Callable[..., torch.Tensor]] = {
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.addmm.default: torch.addmm,
}


class ProductKernel(NamedTuple):
    """`run` takes the operator's tensors, and perhaps `out`."""

    name: str
    run: Callable[..., torch.Tensor]


def _kernel(in_aten: Callable[..., torch.Tensor], isa: str) -> ProductKernel:
    multiply = _vm.multiply

    def run(*operands: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if out is None:
            *batch, rows, _ = operands[-2].shape
            columns = operands[-1].shape[-1]
            strides = (rows * columns, columns, 1) if batch else (columns, 1)
            out = empty_strided_cpu((*batch, rows, columns), strides, torch.float32)
        return out if multiply(isa, out, *operands) else in_aten(*operands, out=out)

    return ProductKernel(f"dvm_{in_aten.__name__}_{isa}", run)


PRODUCT_KERNELS = {(op, isa): _kernel(f, isa) for op, f in _IN_ATEN.items() for isa in _vm.INSTRUCTION_SETS}


def own_products_are_wanted() -> bool:
    """MKL, which torch calls on x86-64, uses its best kernels on Intel's processors alone."""
    setting = os.environ.get(SWITCH, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, not {setting!r}")
    return setting == "1" if setting else _vm.IS_AMD and instruction_set() != "baseline"


def product_kernel(node: fx.Node) -> ProductKernel | None:
    if node.target not in _IN_ATEN or node.kwargs or not own_products_are_wanted():
        return None
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    if not all(is_dense(value) and value.is_cpu and value.dtype == torch.float32 for value in values):
        return None
    left: Any = node.args[-2]
    sizes = zip((*left.meta["val"].shape[-2:], node.meta["val"].shape[-1]), _vm.SMALLEST_PRODUCT, strict=True)
    is_too_small = any(type(size) is int and size < least for size, least in sizes)
    return None if is_too_small else PRODUCT_KERNELS[node.target, instruction_set()]
