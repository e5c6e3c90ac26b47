"""Shape inference for calls of ATen whose sizes are known, without fake tensors.

The operator itself is asked, on tensors of zeros, because nothing else gives eager's dtypes, strides and
errors exactly. Where its sizes follow a simple rule, it runs on a miniature: tensors of a few elements whose
sizes and strides compare with each other as the real ones do.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._ir.graph import TensorType, tensors_in
from .._ir.sizes import span
from .._torch import named_arguments, tree_map

aten = torch.ops.aten
# With the pointwise operators, these have results whose every size is 1 or a size of an operand.
_KEEP_SIZES = frozenset(
    """_fused_rms_norm _int_mm _log_softmax _log_softmax_backward_data _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _prelu_kernel _safe_softmax
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward _softmax
    _softmax_backward_data _to_copy addmm all amax amin any argmax argmin baddbmm bmm copy cumsum fill
    full_like hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh_backward
    leaky_relu_backward linalg_vector_norm logsumexp max mean min mm native_batch_norm_backward
    native_layer_norm native_layer_norm_backward ones_like sum tril triu zero zeros_like""".split()
)
_FEWEST_TO_SHRINK = 4096  # under so many elements, the real sizes are as quick


class _NoMiniature(Exception):
    """The call must be tried with its real sizes."""


def _map_types(nest: Any, function: Callable[[TensorType], Any]) -> Any:
    if isinstance(nest, list | tuple):
        return type(nest)([_map_types(item, function) for item in nest])
    if isinstance(nest, dict):
        return {key: _map_types(item, function) for key, item in nest.items()}
    return function(nest) if isinstance(nest, TensorType) else nest


def _zeros(kind: TensorType) -> torch.Tensor:
    memory = torch.zeros(span(kind.shape, kind.strides), dtype=kind.dtype, device=kind.device)
    return memory.as_strided(kind.shape, kind.strides)


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    def type_of(result: Any) -> TensorType | None:
        if result is None:
            return None
        return TensorType(result.dtype, tuple(result.shape), result.stride(), str(result.device))

    results = op(*_map_types(args, _zeros), **_map_types(kwargs, _zeros))
    return tree_map(type_of, tuple(results) if isinstance(results, list) else results)


def _resized(kind: TensorType, shape: Sequence[int]) -> TensorType:
    """With other sizes, and strides that keep their order, their ties and their gaps."""
    strides, old_end, new_end = {0: 0}, 1, 1
    for stride, old, new in sorted(zip(kind.strides, kind.shape, shape, strict=True)):
        if stride and stride < old_end and (old > 1 or stride not in strides):
            raise _NoMiniature
        if stride not in strides:
            strides[stride] = new_end if stride == old_end else max(new_end, *strides.values()) + 1
        if stride and old > 1:
            old_end, new_end = stride * old, strides[stride] * new
    return TensorType(kind.dtype, tuple(shape), tuple(map(strides.__getitem__, kind.strides)), kind.device)


def _grown(small: TensorType, shape: Sequence[int]) -> TensorType:
    """A miniature's result at its real size. Only a dense one tells what its real strides are."""
    grown = _resized(small, shape)
    products = itertools.accumulate(
        (size for _, size in sorted(zip(grown.strides, shape, strict=True))), int.__mul__, initial=1
    )
    if not set(products).issuperset(grown.strides):
        raise _NoMiniature
    return grown


def _keeping_sizes(op: Any, args: Any, kwargs: Any, operands: Sequence[TensorType]) -> Any:
    # Attention needs one count of heads to divide the other.
    kept = {1, *(x.shape[1] for x in operands if x.rank > 2 and "attention" in op.__name__)}
    sizes = sorted({size for x in operands for size in x.shape} - kept)
    small = dict(zip(sizes, (n for n in itertools.count(2) if n not in kept), strict=False))
    small.update(zip(kept, kept, strict=True))
    real = {size: given for given, size in small.items()}
    args, kwargs = _map_types((args, kwargs), lambda x: _resized(x, [small[size] for size in x.shape]))
    if op.__name__.startswith(("native_layer_norm", "_fused_rms_norm")):
        at = list(named_arguments(op, (), {})).index("normalized_shape")
        args = *args[:at], [small.get(size, 0) for size in args[at]], *args[at + 1 :]
    return _map_types(
        _run(op, args, kwargs), lambda x: _grown(x, [real[n] for n in x.shape]) if x.numel else x
    )


def _convolution(given: Mapping[str, Any]) -> TensorType:
    x, filters, bias, *window, is_transposed, output_padding, groups = given.values()
    (batch, channels, *pixels), (count, depth, *kernel_size) = x.shape, filters.shape
    # Which of the library's kernels runs depends on the sizes, and in 3-D they differ in their layouts.
    if is_transposed or x.rank > 4 or groups < 1 or channels != depth * groups or count % groups:
        raise _NoMiniature
    sizes, small_pixels = [], []
    for axis, (length, taps) in enumerate(zip(pixels, kernel_size, strict=True)):
        stride, padding, dilation = (field[axis % len(field)] for field in window)
        reach = dilation * (taps - 1) + 1 - 2 * padding
        if stride < 1 or length < reach or (bias and bias.shape != (count,)):
            raise _NoMiniature
        sizes.append((length - reach) // stride + 1)
        small_pixels.append(max(min(length, 2), reach + stride * (sizes[-1] > 1)))
    few = functools.partial(min, 2)
    small_count = few(count // groups) * few(groups)
    small = (
        _resized(x, [few(batch), few(depth) * few(groups), *small_pixels]),
        _resized(filters, [small_count, few(depth), *kernel_size]),
        bias and _resized(bias, [small_count]),
    )
    result = _run(aten.convolution.default, (*small, *window, False, output_padding, few(groups)), {})
    return _grown(result, [batch, count, *sizes])


def infer(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The type of the result, or a tuple of them. The arguments hold types in place of tensors.

    It raises what eager raises for such arguments, but perhaps with a miniature's sizes in the message.
    """
    operands, name = tensors_in((args, kwargs)), op.__name__.partition(".")[0].rstrip("_")
    counts = [x.numel for x in operands]
    if sum(counts) >= _FEWEST_TO_SHRINK and all(counts) and all(x.is_cpu for x in operands):
        try:
            if op is aten.convolution.default:
                return _convolution(named_arguments(op, args, kwargs))
            if torch.Tag.pointwise in op.tags or name in _KEEP_SIZES:
                return _keeping_sizes(op, args, kwargs, operands)
        except _NoMiniature:
            pass
    return _run(op, args, kwargs)
