"""torch_npu's fused cross-entropy, and its backward ops for ATen's losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops.arguments import Arguments
from ..._ops.evidence import Evidence
from .table import at_least_float32, by_name, like_the_op, refuse_others

_MEAN = 1
_CROSS_ENTROPY_OPTIONS = "target weight reduction ignore_index label_smoothing"


def _for_each_element(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    shape = torch.broadcast_shapes(x.shape, target.shape)
    return (grad / shape.numel() if reduction == _MEAN else grad).expand(shape)


@like_the_op("kl_div_backward")
def kl_div_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int = _MEAN, *, log_target: bool = False
) -> Tensor:
    return -_for_each_element(grad, x, target, reduction) * (target.exp() if log_target else target)


@like_the_op("kl_div_target_backward")
def kl_div_target_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int = _MEAN, *, log_target: bool = False
) -> Tensor:
    if log_target:
        slope = target.exp() * (target + 1 - x)
    else:
        slope = torch.where(target == 0, 0, target.log() + 1 - x)
    return _for_each_element(grad, x, target, reduction) * slope


@like_the_op("l1_loss_backward")
def l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _for_each_element(grad, x, target, reduction) * (x - target).sign()


@like_the_op("npu_binary_cross_entropy_with_logits_backward")
def binary_cross_entropy_with_logits_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> Tensor:
    positive = target if pos_weight is None else target * pos_weight
    slope = (positive + 1 - target) * x.sigmoid() - positive
    return (_for_each_element(grad, x, target, reduction) * slope * (1 if weight is None else weight)).to(
        x.dtype
    )


@by_name("npu_cross_entropy_loss")
def cross_entropy_loss(given: Arguments, evidence: Evidence) -> tuple[Tensor, ...]:
    refuse_others(given, evidence, f"input {_CROSS_ENTROPY_OPTIONS}")
    x, logits = given["input"], at_least_float32(given["input"])
    loss = F.cross_entropy(logits, **{name: given[name] for name in _CROSS_ENTROPY_OPTIONS.split()})
    return loss.reshape(-1).to(x.dtype), logits.log_softmax(-1).to(x.dtype)


@by_name("npu_cross_entropy_loss_backward")
def cross_entropy_loss_backward(given: Arguments, evidence: Evidence) -> Tensor:
    refuse_others(given, evidence, f"grad_loss log_prob grad_zloss lse_for_zloss {_CROSS_ENTROPY_OPTIONS}")
    log_prob, smoothing = at_least_float32(given["log_prob"]), given["label_smoothing"]
    classes = log_prob.shape[-1]
    weight = log_prob.new_ones(classes) if given["weight"] is None else given["weight"]
    counts = given["target"] != given["ignore_index"]
    target = given["target"] * counts
    # Each row's loss is minus the sum of these times its log-probabilities.
    shares = torch.full_like(log_prob, smoothing / classes)
    shares[torch.arange(len(target)), target] += 1 - smoothing
    shares *= weight * counts[:, None] * given["grad_loss"].reshape(-1, 1)
    if given["reduction"] == "mean":
        shares /= (weight[target] * counts).sum()
    return (log_prob.exp() * shares.sum(-1, keepdim=True) - shares).to(given["log_prob"].dtype)
