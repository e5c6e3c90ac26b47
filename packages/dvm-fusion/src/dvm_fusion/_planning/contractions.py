"""Which ATen nodes become contraction steps, and which stay with torch's library."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .._ir import contractions as ir
from .._ir import loop
from .._ir.primitives import COMPUTE_DTYPE
from .._options import Options
from .._torch import is_strided, named_arguments, statically_known_true
from .partition import label
from .support import may_overlap, traced

aten = torch.ops.aten
FLASH_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
LIBRARY = "a library kernel is used"


class Mod(NamedTuple):
    """A function of flex attention."""

    kernel: loop.Kernel
    captured: list[fx.Node | torch.Tensor]
    nodes: list[fx.Node]


class Found(NamedTuple):
    operation: ir.Operation
    arguments: tuple[fx.Node | None, ...]
    results: tuple[fx.Node | None, ...]
    library: str = ""  # these two are for a matmul, as in its step
    reason: str = ""
    mods: tuple[Mod | None, ...] = (None, None)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    return named_arguments(node.target, node.args, node.kwargs)


def are_numbers(*values: Any) -> bool:
    return all(type(value) in (int, float, bool) for value in values)


def _unless_packed(weights: fx.Node) -> tuple[fx.Node, ir.Packing | None]:
    if weights.target is not ir.unpack:
        return weights, None
    packed, packing, *_ = weights.args
    return packed, ir.Packing(*packing)  # type: ignore[return-value, misc]


def picked(node: fx.Node, count: int, *, needs_first: bool = True) -> tuple[fx.Node | None, ...] | None:
    """The nodes that take each result out of a tuple, unless it is used in any other way."""
    users = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    is_picked = len(users) == len(node.users) and (0 in users or not needs_first)
    return tuple(map(users.get, range(count))) if is_picked else None


def _matmul(node: fx.Node, options: Options) -> Found | None:
    a, b = node.args[-2:]
    alpha, beta = (arguments_of(node).get(name, 1) for name in ("alpha", "beta"))
    # BLAS leaves the product out for an alpha of 0, and ATen does so only at times.
    if not are_numbers(alpha, beta) or not alpha or traced(node).dtype not in COMPUTE_DTYPE:
        return None
    assert isinstance(a, fx.Node) and isinstance(b, fx.Node)
    sizes = traced(a).shape[-1], *traced(node).shape[-2:]
    is_shallow, *is_short = (type(size) is int and size < ir.SHORTEST_MATMUL for size in sizes)
    (b, packing), bias = _unless_packed(b), node.args[0] if len(node.args) == 3 else None
    if is_quantized := b.target is ir.widened:
        b = b.all_input_nodes[0]
    only_ours = packing or is_quantized
    is_ours = only_ours or (traced(node).dtype in options.matmul_dtypes and not (is_shallow or all(is_short)))
    if not is_ours and (alpha, beta) != (1, 1):
        return None
    arguments: Any = a, b, bias if beta else None
    library = label(node) if (alpha, beta) == (1, 1) and not only_ours else ""
    return Found(
        ir.Matmul(alpha, beta or 1, packing), arguments, (node,), library, "" if is_ours else LIBRARY
    )


def _window(rank: int, *fields: Sequence[Any]) -> ir.Window | None:
    """From the steps, padding, dilation and taps, each of which may be given once for all axes."""
    if not all(are_numbers(*field) for field in fields):
        return None
    pairs: Any = zip(fields, (1, 0, 1, 1), strict=True)
    return ir.Window(*((neutral if rank == 1 else field[0], field[-1]) for field, neutral in pairs))


def _has_rows_end_to_end(image: torch.Tensor) -> bool:
    rows_follow = image.dim() == 3 or statically_known_true(
        image.stride(2) == image.size(3) * image.stride(3)
    )
    return rows_follow or any(statically_known_true(size == 1) for size in image.shape[2:])


def _convolution(node: fx.Node, _: Options) -> Found | None:
    x, weights, bias, steps, padding, dilation, is_transposed, _, groups = arguments_of(node).values()
    _, channels, *taps = traced(weights).shape
    if is_transposed or len(taps) > 2 or not are_numbers(groups) or not statically_known_true(channels > 0):
        return None
    window = _window(len(taps), steps, padding, dilation, taps if are_numbers(*taps) else [0])
    weights, packing = _unless_packed(weights)
    if not window or not _has_rows_end_to_end(traced(node)):
        return None
    if x.target is ir.zero_padded:
        widths: Any
        x, widths = x.args
        left, top = [*widths[::2], 0, 0][:2]
        window = window._replace(padding=(window.padding[0] + top, window.padding[1] + left))
    return Found(ir.Convolution(window, groups, packing), (x, weights, bias), (node,))


def _convolution_backward(node: fx.Node, options: Options) -> Found | None:
    grad, x, weights, _, steps, padding, dilation, is_transposed, _, groups, wanted = arguments_of(
        node
    ).values()
    (count, channels, *taps), results = traced(weights).shape, picked(node, 3, needs_first=False)
    if is_transposed or len(taps) > 2 or not results or not are_numbers(groups, count, channels):
        return None
    window = _window(len(taps), steps, padding, dilation, [0])
    if not window or (count, channels) != (groups, 1) or max(window.steps) > 4:
        return None
    # The library's own kernel for these is faster.
    if (
        len(taps) == 2
        and statically_known_true(traced(x).stride(1) == 1)
        and all(statically_known_true(n <= 3) for n in taps)
    ):
        return None
    if any(result and not is_wanted for result, is_wanted in zip(results, wanted, strict=True)):
        return None
    return Found(ir.DepthwiseBackward(window), (grad, x, weights), results)


def _pooling(node: fx.Node, _: Options) -> Found | None:
    given, averages = arguments_of(node), node.target is aten.avg_pool2d.default
    result, *indices = ((node,) if averages else picked(node, 2)) or (None,)
    taps, divisor = given["kernel_size"], given.get("divisor_override") or 0
    fields = given["stride"] or taps, given["padding"], given.get("dilation", [1]), taps
    window = _window(2, *(field if isinstance(field, Sequence) else [field] for field in fields))
    if (
        not result
        or any(index and index.users for index in indices)
        or not window
        or not are_numbers(divisor)
    ):
        return None
    if traced(result).dim() != 4 or not _has_rows_end_to_end(traced(result)):
        return None
    operation = ir.Pooling(window, averages, given.get("count_include_pad", False), divisor)
    return Found(operation, (given["self"],), (result,))


def _flash_attention(node: fx.Node, _: Options) -> Found | None:
    q, k, v, dropout, is_causal, bias, scale = arguments_of(node).values()
    head, results = traced(q).size(-1), picked(node, 2)
    if dropout or not results or not are_numbers(head if scale is None else scale, is_causal):
        return None
    if not statically_known_true(head > 0) or (bias and not traced(bias).is_floating_point()):
        return None
    operation = ir.Attention(1 / math.sqrt(head) if scale is None else scale, is_causal=is_causal)
    return Found(operation, (q, k, v, bias, None), results)


def _flash_attention_backward(node: fx.Node, options: Options) -> Found | None:
    grad, q, k, v, result, log_sums, dropout, is_causal, bias, scale = arguments_of(node).values()
    head, results = traced(q).size(-1), picked(node, 3, needs_first=False)
    if dropout or not results or not are_numbers(head if scale is None else scale, is_causal):
        return None
    # Ours multiplies in float32 alone.
    if traced(q).dtype == torch.bfloat16 and options.multiplies_pairs and options.cpu_matmul is None:
        return None
    if not statically_known_true(traced(q).numel() > 0) or (bias and not traced(bias).is_floating_point()):
        return None
    operation = ir.AttentionBackward(1 / math.sqrt(head) if scale is None else scale, is_causal)
    return Found(operation, (q, k, v, bias, result, log_sums, grad), results)


def _written_attention(node: fx.Node, _: Options) -> Found:
    tensors: Any = node.args[:5]
    settings: Any = node.args[5:]
    scale, fill, zeroes_hidden_rows = settings
    return Found(ir.Attention(scale, fill, False, zeroes_hidden_rows), tensors, (node, None))


_FINDERS: dict[Any, Callable[[fx.Node, Options], Found | None]] = {
    **dict.fromkeys(MATMULS, _matmul),
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices.default: _pooling,
    aten.avg_pool2d.default: _pooling,
    FLASH_ATTENTION: _flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _flash_attention_backward,
    ir.attention: _written_attention,
    ir.grouped_matmul: lambda node, _: Found(ir.GroupedMatmul(), node.args, (node,)),  # type: ignore[arg-type]
}


def find_contraction(node: fx.Node, options: Options) -> Found | None:
    if node.op != "call_function" or node.target not in _FINDERS:
        return None
    examples = [each.meta.get("val") for each in node.all_input_nodes]
    tensors = [example for example in examples if isinstance(example, torch.Tensor)]
    if "val" not in node.meta or not all(is_strided(tensor) and tensor.is_cpu for tensor in tensors):
        return None
    dtypes = {tensor.dtype for tensor in tensors[: 2 if node.target is ir.grouped_matmul else 3]}
    if len(dtypes) != 1 or not (node.target in MATMULS or dtypes.issubset(options.matmul_dtypes)):
        return None
    found = _FINDERS[node.target](node, options)
    results = (traced(result) for result in (found.results if found else ()) if result)
    return None if any(map(may_overlap, results)) and node.target not in MATMULS else found
