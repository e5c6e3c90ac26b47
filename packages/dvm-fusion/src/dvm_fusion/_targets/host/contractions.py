"""Which contractions the host's kernels run, and which are faster in torch's library."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._ir import contractions as ir
from ..._ir.graph import Node, tensors_in
from ..._ir.primitives import COMPUTE_DTYPE
from ..._options import Options


def has_larger_tiles(operation: ir.Operation) -> bool:
    """Whether it may run by Winograd's algorithm, whose larger tiles are faster and round more."""
    return (
        isinstance(operation, ir.Convolution)
        and operation.groups == 1
        and operation.window.kernel_size in ((3, 3), (0, 0))
    )


def may_round() -> int:
    """Whether `torch.set_float32_matmul_precision` allows those tiles. As in eager, each call asks anew."""
    return int(torch.backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16"))  # type: ignore[attr-defined]


def filters_to_check(operation: ir.Operation) -> int | None:
    """The position of the filters, if our kernel is right only where they are finite.

    It gathers an input's gradient from a padded copy of the result's, and so multiplies filters by zeros that
    eager never meets.
    """
    if isinstance(operation, ir.DepthwiseBackward):
        return 2
    return 1 if isinstance(operation, ir.Convolution) and operation.is_gradient else None


def run_in_library(
    operation: Any, results: Sequence[torch.Tensor | None], grad: torch.Tensor, *rest: Any
) -> None:
    """Fills the results of a step whose filters have failed that check."""
    stride, padding, dilation = (field[2 - grad.dim() :] for field in operation.window[:3])
    if isinstance(operation, ir.Convolution):
        made = [ir.input_gradient(grad, rest[0], padding, dilation, operation.groups)]
    else:
        channels, wanted = grad.size(1), [result is not None for result in results]
        made = torch.ops.aten.convolution_backward(
            grad, *rest, [channels], stride, padding, dilation, False, [0], channels, wanted
        )
    for result, values in zip(results, made, strict=True):
        if result is not None:
            result.copy_(values)


def _needs_our_kernel(matmul: Node) -> bool:
    """Whether its weights are packed or quantized, which the library cannot read."""
    return bool(matmul.operation.packing) or matmul.args[1].type.dtype != matmul.type.dtype


def is_left_to_library(node: Node, options: Options) -> bool:
    """Whether this is a matmul whose step calls torch, with the plan's buffer for its result."""
    is_plain = isinstance(node.operation, ir.Matmul) and not _needs_our_kernel(node)
    return is_plain and node.type.dtype not in options.matmul_dtypes


def is_supported(options: Options, node: Node) -> bool:
    operation, dtype = node.operation, tensors_in(node.type)[0].dtype
    if dtype == torch.int32 and isinstance(operation, ir.Matmul) and node.args[1].type.dtype == torch.int8:
        return bool(options.matmul_dtypes) and node.args[0].type.dtype in (torch.int8, torch.uint8)
    same = node.args[: 2 if isinstance(operation, ir.GroupedMatmul) else 3]
    if any(operand and operand.type.dtype != dtype for operand in same):
        return False
    if isinstance(operation, ir.Matmul):
        is_scaled = (operation.alpha, operation.beta) != (1, 1)
        return dtype in COMPUTE_DTYPE and not (is_scaled and is_left_to_library(node, options))
    if isinstance(operation, ir.DepthwiseBackward):
        image, kernel_size = node.args[1].type, node.args[2].type.shape[2:]
        # The library has a faster kernel for channels-last images and small filters.
        if image.rank == 4 and image.strides[1] == 1 and all(type(n) is int and n <= 3 for n in kernel_size):
            return False
    # Our attention's backward multiplies in float32 alone.
    is_slower = dtype == torch.bfloat16 and options.multiplies_bfloat16 and options.cpu_matmul is None
    return dtype in options.matmul_dtypes and not (is_slower and isinstance(operation, ir.AttentionBackward))
