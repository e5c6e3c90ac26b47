"""Which calls of ATen are deferred, and as what."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._ir.graph import TensorType, tensors_in
from ..._ir.primitives import COMPUTE_DTYPE, FLOAT8
from ..._ir.sizes import is_dense
from ..._ir.tensor import Unsupported
from ..._lowering.contractions import is_contraction
from ..._lowering.foreach import foreach_decompositions, in_place_foreach_decompositions
from ..._lowering.inference import infer
from ..._lowering.lower import why_unregistered
from ..._lowering.registry import info_of
from ..._lowering.transformer import WHOLE_LAYERS
from ..._targets.ascend.runtime import approximates_gelu
from ..._torch import OpOverload, mutates
from .calls import Effect, Signature
from .internals import composite_kernel, schema_arguments

aten = torch.ops.aten
# These fail for some values, and must raise where the user's code can catch it. The gradients that take an
# index are not among them, since their forward has checked it.
_MAY_FAIL = frozenset(
    """_grouped_mm _unsafe_index _unsafe_index_put embedding gather grouped_mm_fallback index index_add
    index_copy index_fill index_put index_reduce index_select nll_loss2d_forward nll_loss_forward scatter
    scatter_add scatter_reduce""".split()
)
_FAIL_ON_INTEGERS = frozenset(("div", "floor_divide", "fmod", "remainder"))
# They take a tensor only for its sizes, dtype and device.
READ_NO_VALUES = frozenset(
    """empty empty_like empty_permuted empty_strided is_same_size lift_fresh new_empty new_empty_strided
    rand_like randint_like randn_like""".split()
)


@functools.cache
def name_of(op: OpOverload) -> str:
    return op.__name__.partition(".")[0]


@functools.cache
def written_arguments(op: OpOverload) -> tuple[tuple[int, str], ...]:
    """Their positions and names. Batch norm's schema hides that it updates its running statistics."""
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(schema_arguments(op))
        if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_")
    )


@functools.cache
def _out_of_place(op: OpOverload) -> OpOverload | None:
    """The operator that returns what this one writes into its first operand."""
    name, _, overload = op.__name__.partition(".")
    if op.namespace != "aten" or not name.endswith("_") or torch.Tag.inplace_view in op.tags:
        return None
    other = getattr(getattr(aten, name[:-1], None), overload, None)
    names = ([(each.name, str(each.type)) for each in schema_arguments(x)][1:] for x in (op, other or op))
    return other if next(names) == next(names) else None


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Any:
    if not x.is_cpu or (mean is None) != (variance is None) or (mean is None and not training):
        return NotImplemented
    if not training:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, *rest)
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, True, *rest)
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, True, *rest
    )
    mean.copy_(new_mean)
    variance.copy_(new_variance)
    return tuple(results)


def _batch_norm_with_update(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    results = _batch_norm(x, weight, bias, mean, variance, True, *rest)
    return results if results is NotImplemented else (*results, x.new_empty(0, dtype=torch.uint8))


@functools.cache
def _own_decompositions() -> dict[Any, Callable[..., Any]]:
    foreach = foreach_decompositions() | in_place_foreach_decompositions()
    norms = dict.fromkeys(
        (aten.native_batch_norm.default, aten._native_batch_norm_legit.default), _batch_norm
    )
    return foreach | norms | WHOLE_LAYERS | {aten._batch_norm_with_update.default: _batch_norm_with_update}


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """A function that is recorded in the operator's place. It may return NotImplemented."""
    if (info := info_of(op)) and info._decomposes:
        rule, function = info._rule, info._function
        return lambda *a, **k: NotImplemented if rule and rule(*a, **k) is not None else function(*a, **k)
    # Autograd decomposes the composite operators, but inference mode skips it.
    return _own_decompositions().get(op) or (composite_kernel(op) if op.namespace == "aten" else None)


def deferred_as(op: OpOverload, args: Any, kwargs: Any) -> tuple[Signature, Effect]:
    """Takes a call that is no view, with types for its tensors. Raises `Unsupported` if it must run now."""
    pure = _out_of_place(op) if mutates(op) else op
    info = pure and info_of(pure)
    if pure is None or not (is_contraction(pure) or (info and not info._decomposes)):
        raise Unsupported(why_unregistered(op))
    if name_of(pure) in _MAY_FAIL:
        raise Unsupported("an index may be out of range, and must raise at once")
    if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
        raise Unsupported("its result is no plain tensor")
    operands = tensors_in((args, kwargs))
    devices = {x.device for x in operands} | {str(kwargs.get("device") or (operands or [_CPU])[0].device)}
    if len(devices) > 1 or not devices.pop().startswith(("cpu", "npu")):
        raise Unsupported("its tensors are not all on the CPU, or all on one NPU")
    try:
        result = infer(pure, args, kwargs)
        if pure is not op:
            infer(op, args, kwargs)  # it refuses more
    except Exception:
        raise Unsupported("eager refuses these arguments") from None
    results = tensors_in(result)
    widens = pure is aten._to_copy.default and operands[0].is_cpu and operands[0].dtype in FLOAT8
    if not all(x.dtype in COMPUTE_DTYPE for x in (results if widens else (*operands, *results))):
        raise Unsupported("a dtype that no kernel has")
    if name_of(pure) in _FAIL_ON_INTEGERS and not results[0].dtype.is_floating_point:
        raise Unsupported("a divisor may be zero, and must raise at once")
    if name_of(pure) in ("gelu", "gelu_backward") and not results[0].is_cpu and approximates_gelu():
        kwargs = {**kwargs, "approximate": "tanh"}
    if not operands:  # the default dtype may be another by the time that it runs
        kwargs = {**kwargs, "dtype": results[0].dtype}
    if pure is not op:
        if (result.dtype, result.shape) != (args[0].dtype, args[0].shape):
            raise Unsupported("it computes in another dtype than it writes")
        result = args[0].new(result.shape, args[0].strides)
    if not all(is_dense(x.shape, x.strides) for x in tensors_in(result)):
        raise Unsupported("its result does not fill its memory")
    return Signature(pure, args, kwargs, result), Effect.NEW if pure is op else Effect.WRITE


_CPU = TensorType(torch.float32, (), ())
