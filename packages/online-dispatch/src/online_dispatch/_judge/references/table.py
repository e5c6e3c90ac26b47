"""How a built-in reference is declared, and what several of them need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._ops.arguments import Arguments
from ..._ops.evidence import Evidence, Uncheckable
from ..._threads import on_own_thread

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class ByName:
    """A reference that takes all the arguments in a dictionary, defaults included, and the evidence."""

    function: Callable[[Arguments, Evidence], Any]


BUILT_IN: dict[str, Callable[..., Any] | ByName] = {}
ON_ASCEND: dict[str, ByName] = {}
"""For ATen ops whose saved tensors have other formats on Ascend. Elsewhere they are their own reference."""


def _declaring(table: dict[str, Any], ops: str, wrap: Any) -> Callable[[_Function], _Function]:
    def declare(function: _Function) -> _Function:
        table.update({op if "." in op else f"npu.{op}": wrap(function) for op in ops.split()})
        return function

    return declare


def like_the_op(ops: str) -> Callable[[_Function], _Function]:
    return _declaring(BUILT_IN, ops, lambda function: function)


def by_name(ops: str) -> Callable[[_Function], _Function]:
    return _declaring(BUILT_IN, ops, ByName)


def on_ascend(ops: str) -> Callable[[_Function], _Function]:
    return _declaring(ON_ASCEND, ops, ByName)


def refuse_others(arguments: Arguments, evidence: Evidence, known: str) -> None:
    """An option that a reference does not know, perhaps a newer torch_npu's, must be at its default."""
    for name in arguments.keys() - set(known.split()):
        value = arguments[name]
        if isinstance(value, Tensor) or (value not in (None, []) and value != evidence.op.defaults.get(name)):
            raise Uncheckable(f"has no reference when `{name}` is given")


def refuse_unless(is_covered: bool, what: str) -> None:
    if not is_covered:
        raise Uncheckable(f"has no reference for {what}")


def devices_own(evidence: Evidence, name: str, like: Tensor) -> Tensor:
    """A result to fill in. What is not filled in has no defined value, so it stays as the device has it."""
    theirs = evidence.outputs.get(name)
    if not isinstance(theirs, Tensor) or theirs.shape != like.shape:
        return like.new_zeros(like.shape)
    return theirs.to(like.dtype, copy=True)


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def gradients(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> list[Tensor]:
    """By autograd, on a thread where it is switched on and has none of the user's hooks."""

    def differentiate() -> list[Tensor]:
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        pairs = zip(function(*leaves), grads, strict=False)
        terms = [(y * grad.clone().reshape(y.shape)).sum() for y, grad in pairs if grad is not None]
        return list(torch.autograd.grad(terms, leaves, materialize_grads=True))

    return on_own_thread(differentiate)


def call_with(evidence: Evidence, given: Arguments, **changes: Any) -> Any:
    """The CPU's kernel, with some arguments changed."""
    arguments = {name: changes.get(name, given[name]) for name in evidence.arguments}
    return evidence.op.call(evidence.op.function, arguments, evidence.positional)
