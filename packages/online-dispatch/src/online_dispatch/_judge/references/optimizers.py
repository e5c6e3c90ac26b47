"""Ascend's fused optimizers. Their kernels get rounded betas, and in `1 - beta2` that rounding is 100 eps."""

from typing import Any

import torch

from ..._ops.arguments import Arguments
from ..._ops.evidence import Evidence
from .table import by_name, call_with, on_ascend, refuse_unless


def _rounded(given: Arguments, names: str, dtype: torch.dtype) -> list[float]:
    return [torch.tensor(given[name], dtype=torch.float64).to(dtype).item() for name in names.split()]


@on_ascend("aten._fused_adamw_")
def fused_adamw(given: Arguments, evidence: Evidence) -> Any:
    beta1, beta2 = _rounded(given, "beta1 beta2", torch.float32)
    return call_with(evidence, given, beta1=beta1, beta2=beta2)


def _scalars(given: Arguments, evidence: Evidence) -> list[float]:
    """These ops put each into a tensor of the gradient's dtype."""
    return _rounded(given, "beta1 beta2 beta1_power beta2_power lr epsilon", evidence.tensors["grad"].dtype)


@by_name("npu_apply_adam_w")
def apply_adam_w(given: Arguments, evidence: Evidence) -> tuple[Any, ...]:
    refuse_unless("out" in given and not given["amsgrad"], "amsgrad, or a call without out=")
    weight, mean, square = given["out"]
    beta1, beta2, power1, power2, rate, epsilon = _scalars(given, evidence)
    grad = -given["grad"] if given["maximize"] else given["grad"]
    mean.mul_(beta1).add_(grad, alpha=1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    # The powers are those of the step before.
    spread = (square / (1 - power2 * beta2)).sqrt() + epsilon
    weight.mul_(1 - rate * given["weight_decay"]).addcdiv_(mean, spread, value=-rate / (1 - power1 * beta1))
    return weight, mean, square


@by_name("npu_apply_adam")
def apply_adam(given: Arguments, evidence: Evidence) -> tuple[Any, ...]:
    """TensorFlow's form of Adam: the powers are this step's, and epsilon is added before the correction."""
    state = given.get("out") or [given[name] for name in ("var", "m", "v") if name in given]
    refuse_unless(len(state) == 3, "a call without out=")
    (weight, mean, square), grad = state, given["grad"]
    beta1, beta2, power1, power2, rate, epsilon = _scalars(given, evidence)
    mean.lerp_(grad, 1 - beta1)
    square.lerp_(grad * grad, 1 - beta2)
    direction = mean.lerp(grad, 1 - beta1) if given["use_nesterov"] else mean
    weight.addcdiv_(direction, square.sqrt() + epsilon, value=-rate * (1 - power2) ** 0.5 / (1 - power1))
    return weight, mean, square
