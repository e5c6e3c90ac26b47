"""An op by its formula or else by torch's decomposition, so long as that never comes back to its kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils import _python_dispatch as modes

from ..._ops.facts import Op, describe
from ..._ops.kinds import CASTS
from ..._ops.tensors import is_inexact
from .table import NoOpinion, by_formula

# This decomposition returns the weights where the kernel returns their log-sum-exp.
_UNLIKE_ITS_KERNEL = "_scaled_dot_product_flash_attention_for_cpu"


def _fused_adam(op: Op, *lists: Sequence[torch.Tensor], **options: Any) -> None:
    if options["amsgrad"] or options.get("grad_scale") is not None or options.get("found_inf") is not None:
        raise NoOpinion
    rate, decay, first, second = (float(options[name]) for name in ("lr", "weight_decay", "beta1", "beta2"))
    for weight, grad, mean, square, step in zip(*lists[:4], lists[5], strict=True):
        grad = -grad if options["maximize"] else grad
        if op.stem == "_fused_adamw":
            weight.mul_(1 - rate * decay)
        else:
            grad = grad.add(weight, alpha=decay)
        mean.lerp_(grad, 1 - first)
        square.mul_(second).addcmul_(grad, grad, value=1 - second)
        spread = (square / (1 - second ** step.item())).sqrt() + options["eps"]
        weight.addcdiv_(mean, spread, value=-rate / (1 - first ** step.item()))


class _ByFormulas(modes.TorchDispatchMode):
    """Computes the parts of one op's decomposition."""

    def __init__(self, whole: Op) -> None:
        super().__init__()
        self._whole = whole

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        modes._push_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            modes._pop_mode()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        part, kwargs = describe(func), kwargs or {}
        if part.namespace == "prims":
            return self.run(func.impl_aten, args, kwargs)
        if part.is_composite:
            return self.run(func._op_dk, (torch._C.DispatchKey.CompositeImplicitAutograd, *args), kwargs)
        try:
            return by_formula(part, args, kwargs)
        except NoOpinion:
            if part.stem == self._whole.stem:
                raise
        return func(*args, **kwargs)


def _is_finite(tensors: Any) -> bool:
    values = (item for item in tensors if isinstance(item, torch.Tensor) and is_inexact(item.dtype))
    return all(bool(item.isfinite().all()) for item in values)


def compute(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """Called like the op. Raises NoOpinion, and may by then have modified what the op modifies."""
    try:
        return by_formula(op, args, kwargs)
    except NoOpinion:
        pass
    decomposition: Any = decomposition_table.get(op.function)
    if op.bare_name in ("_fused_adam_", "_fused_adamw_"):
        decomposition = lambda *lists, **options: _fused_adam(op, *lists, **options)  # noqa: E731
    if decomposition is None or op.stem == _UNLIKE_ITS_KERNEL or op.picks_nearest or op.stem in CASTS:
        raise NoOpinion
    arguments = op.bind(args, kwargs)
    try:
        had_finite_inputs = _is_finite(op.tensors(arguments).values())
        result = _ByFormulas(op).run(decomposition, args, kwargs)
        # Decompositions and kernels often part ways over infinities, and neither is then wrong.
        is_plain = had_finite_inputs and _is_finite(op.outputs(arguments, result).values())
    except Exception as error:
        raise NoOpinion from error
    if result is NotImplemented or not is_plain:
        raise NoOpinion
    return result
