"""Rerunning a call on the CPU."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar, overload

import numpy as np
import torch

from .._console import first_line
from .._errors import InputError
from .._ops.arguments import Arguments, Tensors, argument_of, map_tensors, with_tensors
from .._ops.evidence import Evidence, Uncheckable
from .._ops.facts import Op
from .._ops.kinds import names
from .._ops.names import op_name
from .._ops.tensors import converted_copy, is_inexact
from . import second_opinion
from .guards import require_safe_inputs
from .references import BUILT_IN, ON_ASCEND, ByName

_Function = TypeVar("_Function", bound=Callable[..., Any])
Perturbation = Callable[[str, torch.Tensor], object]
"""Modifies, in place, the widened copy of a tensor of the named argument."""

_CPU = torch.device("cpu")
_ARITHMETIC = names("add sub rsub mul div")
_CASTING_TO_FIRST_DTYPE = names("npu_rotary_mul npu_rotary_mul_backward")
_SEED = 0x0D15
_registered: dict[str, Callable[..., Any]] = {}


@overload
def register_reference(op: object) -> Callable[[_Function], _Function]: ...
@overload
def register_reference(op: object, reference: _Function) -> _Function: ...
@overload
def register_reference(op: object, reference: None) -> None: ...
def register_reference(op: object, reference: Any = ...) -> Any:
    """Say what an op should compute. Use it as a decorator, or pass `None` to undo it.

    `op` is a `torch.ops` entry, a `torch.library.custom_op`, or a name such as "mylib::fused_add". The
    reference is called like the op, with CPU tensors that are usually one precision wider, and modifies
    the arguments that the op modifies. Where it returns `None` in place of a result, that is not compared.
    """
    name = op_name(op)
    if reference is ...:
        return lambda function: register_reference(name, function)
    if reference is not None and not callable(reference):
        raise InputError(f"the reference for {name} must be callable, not {reference!r}")
    for earlier in [key for key in _registered if f"{key}.".startswith(f"{name}.")]:
        del _registered[earlier]
    if reference is not None:
        _registered[name] = reference
    find_reference.cache_clear()
    return reference


def registered_reference(op: Op) -> Callable[..., Any] | None:
    return _registered.get(op.name) or _registered.get(op.packet)


@cache
def find_reference(op: Op, is_on_ascend: bool = False) -> Callable[..., Any] | ByName | None:
    """Only ATen ops are their own reference: a custom kernel may have side effects, or assume its dtype."""
    built_in = (is_on_ascend and ON_ASCEND.get(op.packet)) or BUILT_IN.get(op.packet)
    return (
        registered_reference(op) or built_in or (op.function if op.namespace in ("aten", "prims") else None)
    )


def dtypes_of(evidence: Evidence) -> tuple[torch.dtype, ...]:
    """Those of a call's tensors, and those that it is asked for."""
    dtypes = [tensor.dtype for tensor in evidence.tensors.values()]
    for name in evidence.op.option_names:
        if type(value := evidence.arguments.get(name)) is torch.dtype:
            dtypes.append(value)
    return tuple(dtypes)


def wider_dtype(dtypes: tuple[torch.dtype, ...]) -> torch.dtype | None:
    """float32 if all that is inexact is half precision or less, else float64; None if nothing is."""
    sizes = [dtype.itemsize // (1 + dtype.is_complex) for dtype in dtypes if is_inexact(dtype)]
    if not sizes:
        return None
    return torch.float32 if max(sizes) < 4 else torch.float64


@cache
def _widened(dtype: torch.dtype, wide: torch.dtype | None) -> torch.dtype:
    if wide is None or not is_inexact(dtype):
        return dtype
    return wide.to_complex() if dtype.is_complex else wide


def _as_the_kernel_reads(evidence: Evidence) -> Tensors:
    """Some of Ascend's kernels begin by rounding an operand, as they are meant to."""
    tensors = evidence.tensors
    if evidence.operand_format == "float16":
        return {
            path: item.half().float() if item.dtype is torch.float32 else item
            for path, item in tensors.items()
        }
    if evidence.op.stem in _CASTING_TO_FIRST_DTYPE:
        dtype = next(iter(tensors.values())).dtype
        return {path: tensor.to(dtype) for path, tensor in tensors.items()}
    return tensors


def is_own_reference(evidence: Evidence) -> bool:
    """Whether a rerun would use the very kernel that is under test."""
    return evidence.device == "cpu" and find_reference(evidence.op) is evidence.op.function


def rerun(
    evidence: Evidence,
    wide: torch.dtype | None,
    perturb: Perturbation | None = None,
    seed: int = _SEED,
    *,
    by_second_opinion: bool = False,
) -> dict[str, Any]:
    """The reference's outputs, by name. With `wide=None` it runs in the call's own dtypes."""
    op = evidence.op
    reference = find_reference(op, evidence.device.startswith("npu"))
    assert reference is not None
    only_reads = reference is op.function and not (op.written or perturb or evidence.clobbered)
    if not isinstance(reference, ByName):
        require_safe_inputs(evidence)

    def convert(path: str, tensor: torch.Tensor) -> torch.Tensor:
        dtype = _widened(tensor.dtype, wide)
        if dtype is tensor.dtype and only_reads:
            return tensor
        copy = converted_copy(tensor, dtype)
        if perturb and is_inexact(copy.dtype):
            copy = copy.contiguous()  # Its elements may share memory.
            perturb(argument_of(path), copy)
        return copy

    arguments = with_tensors(evidence.arguments, map_tensors(_as_the_kernel_reads(evidence), convert))
    widen_options(arguments, evidence, wide)
    try:
        if by_second_opinion:
            result = op.call(partial(second_opinion.compute, op), arguments, evidence.positional)
        elif isinstance(reference, ByName):
            result = reference.function({**op.defaults, **arguments}, evidence)
        elif op.is_random or (reference is not op.function and registered_reference(op)):
            result = _call_with_private_randomness(op, reference, arguments, evidence.positional, seed)
        else:
            result = op.call(reference, arguments, evidence.positional)
    except (Uncheckable, second_opinion.NoOpinion):
        raise
    except Exception as error:
        raise Uncheckable("could not be rerun on the CPU", first_line(error)) from error
    return op.outputs(arguments, result)


def widen_options(arguments: Arguments, evidence: Evidence, wide: torch.dtype | None) -> None:
    for name in evidence.op.option_names:
        value = arguments.get(name)
        if isinstance(value, torch.dtype):
            arguments[name] = _widened(value, wide)
        elif isinstance(value, torch.device):
            arguments[name] = _CPU
        elif value is True and (wide or name != "half_to_float"):
            arguments[name] = False
    if evidence.op.stem in _ARITHMETIC and wide is torch.float64:
        _round_numbers(arguments, evidence)


def inferred_dtype(evidence: Evidence, name: str) -> torch.dtype:
    """That of an output, by the op's meta kernel."""
    op, blanks = evidence.op, map_tensors(evidence.tensors, lambda _, x: torch.empty_like(x, device="meta"))
    arguments = with_tensors(evidence.arguments, blanks)
    if "device" in op.argument_names:
        arguments["device"] = torch.device("meta")
    return op.outputs(arguments, op.call(op.function, arguments, evidence.positional))[name].dtype  # type: ignore[no-any-return]


def with_rounded_operands(evidence: Evidence) -> Evidence | None:
    """The call with its numbers and tensors rounded to the float dtype that torch promotes them to."""
    operands = [value for value in evidence.arguments.values() if isinstance(value, torch.Tensor | float)]
    if not evidence.tensors or not operands:
        return None
    dtype = torch.result_type(operands[0], operands[min(1, len(operands) - 1)])
    if not dtype.is_floating_point:
        return None
    tensors = map_tensors(evidence.tensors, lambda _, x: x if x.dtype is torch.bool else x.to(dtype))
    arguments = with_tensors(evidence.arguments, tensors)
    for name, value in arguments.items():
        if type(value) is float or (type(value) is int and name == "other"):
            arguments[name] = torch.tensor(value, dtype=torch.float64).to(dtype).item()
    return dataclasses.replace(evidence, arguments=arguments, tensors=tensors)


def _round_numbers(arguments: Arguments, evidence: Evidence) -> None:
    """A float32 kernel is given the 0.1 of `x * 0.1` as a float32. That rounding is not its error."""
    for name, value in arguments.items():
        if type(value) is float and 1e-37 < abs(value) < 1e38:
            if any(tensor.dtype is not torch.float32 for tensor in evidence.tensors.values()):
                return
            arguments[name] = float(np.float32(value))


def _call_with_private_randomness(
    op: Op, reference: Callable[..., Any], arguments: Arguments, positional: int, seed: int
) -> Any:
    private = torch.Generator().manual_seed(seed)
    if "generator" in arguments or ("generator" in op.argument_names and reference is op.function):
        return op.call(reference, arguments | {"generator": private}, positional)
    state = torch.default_generator.get_state()
    torch.default_generator.set_state(private.get_state())
    try:
        return op.call(reference, arguments, positional)
    finally:
        torch.default_generator.set_state(state)
