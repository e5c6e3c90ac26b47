"""How far a right kernel may be from the reference.

    allowed = relative * |reference| + underflow + slack

`relative` comes from the dtype and the depth of the reduction. `slack` is for cancellation, where a
result is far smaller than the terms that were rounded on the way to it. At first it is guessed from the
typical size of the results, which costs nothing and settles nearly every call. For the rest, the size of
the terms is measured: see `sensitivity`.
"""

import dataclasses
import math

import numpy as np
import torch

from .._ops.arguments import Arguments
from .._ops.evidence import Evidence
from .._ops.facts import Op
from .._ops.kinds import Family, names
from .._ops.tensors import Array, as_tensor, flat_values, is_inexact
from .metrics import Format, format_of, typical_magnitude

_NARROW_ULPS = 2
_WIDE_ULPS = 16
_FLOAT32_EPS = 2.0**-23
# A second opinion on float64 is no wider than the kernel, and may come from a less careful formula.
_FLOAT64_ON_CPU = 2.0**-44
_TF32_EPS = 2.0**-10
# No sound kernel adds more terms than this one after another.
_MAX_DEPTH = 1 << 16

# The usual formulas for these cancel against a term that no nudge reveals, as in 1 + erf(x) or log(1 + e).
_CANCELS_AGAINST_ONE = names("""
    _log_softmax logsumexp logcumsumexp logaddexp softplus log_sigmoid_forward elu celu logit
    binary_cross_entropy_with_logits
""")
_CANCELS_AGAINST_FIRST_INPUT = names("""
    gelu gelu_backward silu_backward mish mish_backward softplus_backward _log_softmax_backward_data
    soft_margin_loss_backward npu_gelu npu_gelu_backward npu_fast_gelu_backward npu_mish npu_mish_backward
""")


def _rounding(eps: float) -> float:
    return eps * (_NARROW_ULPS if eps > _FLOAT32_EPS else _WIDE_ULPS)


def _depth(op: Op, arguments: Arguments, smallest_output: int) -> int:
    """About how many terms are summed into one element."""
    if op.family in (Family.EXACT, Family.POINTWISE):
        return 1
    inputs = [tensor for tensor in op.tensors(arguments).values() if tensor.dim()]
    if not inputs:
        return 1
    if op.is_matmul and op.stem.endswith("_backward"):
        # One gradient sums along the result's rows, and the other over all of them.
        grad = arguments["grad_output" if "grad_output" in arguments else "grad"]
        row = grad.shape[-1] if grad.dim() else 1
        return int(max(row, grad.numel() // max(row, 1)))
    if op.is_matmul:
        matrices = [value for name, value in arguments.items() if name.startswith(("mat1", "batch1"))]
        left = (matrices or [arguments.get("mat", inputs[0])])[0]
        return int(left.shape[-1] * (left.shape[0] if op.stem == "addbmm" else 1))
    if op.is_convolution and "weight" in arguments:
        weight, grad = arguments["weight"], arguments.get("grad_output")
        window = max(weight.shape[:2]) * math.prod(weight.shape[2:])
        return int(window if grad is None else max(window, grad.numel() // max(grad.shape[1], 1)))
    largest = max(inputs, key=torch.Tensor.numel)
    dim = arguments.get("dim")
    row = largest.shape[dim if isinstance(dim, int) and -largest.dim() <= dim < largest.dim() else -1]
    return max(row, largest.numel() // smallest_output)


class Tolerance:
    """The tolerance of one output. Arrays are flat, as `flat_values` gives them."""

    def __init__(self, evidence: Evidence, form: Format) -> None:
        self._evidence = evidence
        family = evidence.op.family
        if form.eps < _FLOAT64_ON_CPU and evidence.device == "cpu":
            form = dataclasses.replace(form, eps=_FLOAT64_ON_CPU)
        self._rounding = _rounding(form.eps)
        # The error of the kernel's own arithmetic, relative to its terms. It is float32 at the least.
        arithmetic = min(form.eps, _FLOAT32_EPS)
        self._noise = 6 * arithmetic
        self.relative = 0.0 if family is Family.EXACT else self._rounding
        if family is not Family.EXACT and family is not Family.POINTWISE:
            dtypes = [tensor.dtype for tensor in evidence.tensors.values()]
            input_eps = max([format_of(dtype).eps for dtype in dtypes if is_inexact(dtype)], default=0.0)
            sizes = [as_tensor(value).numel() for value in evidence.outputs.values()]
            depth = _depth(evidence.op, evidence.arguments, min(filter(None, sizes), default=1))
            self._noise = arithmetic * (4 + 2 * math.sqrt(min(depth, _MAX_DEPTH)))
            if family is Family.ATTENTION:
                self._noise += 2 * input_eps
            if evidence.operand_format and form.eps == _FLOAT32_EPS:
                self._noise += 2 * _TF32_EPS
            if family is not Family.SOFTMAX:
                # A float32 statistic of half-precision inputs may have been computed from rounded terms.
                self._rounding = _rounding(max(form.eps, input_eps))
            self.relative = self._rounding + self._noise
        # Flushing to zero is harmless below 1e-38. In float16 it would lose all below 6e-5.
        if evidence.operand_format == "float16":
            self._underflow = 2 * format_of(torch.float16).smallest_step
        elif form.smallest_normal < 1e-30:
            self._underflow = form.smallest_normal
        else:
            self._underflow = 0.0 if family is Family.EXACT else 2 * form.smallest_step

    def floor(self, magnitude: Array, rms: float) -> float:
        """What any element may be off by, however small it is."""
        may_cancel = self._evidence.op.may_cancel
        return self._underflow + (self._noise * typical_magnitude(magnitude, rms) if may_cancel else 0.0)

    def quick(self, magnitude: Array, rms: float) -> Array:
        allowed: Array = magnitude * self.relative
        allowed += self.floor(magnitude, rms)
        return allowed

    def measured(self, quick: Array, magnitude: Array, terms: Array, reference: torch.Tensor) -> Array:
        """At least `quick`; more where the op is ill-conditioned at these inputs."""
        family = self._evidence.op.family
        if family is Family.EXACT:
            return quick
        slack: Array | float = 0.0
        if family is Family.POINTWISE:
            if self._has_two_operands():
                slack = self._rounding * np.maximum(terms - 2 * magnitude, 0)
        elif family is not Family.SOFTMAX:
            # A few random nudges can underrate any one element, but not its whole row. The cap is for
            # rows that are mostly masked.
            rows = terms.reshape(-1, next((size for size in reversed(reference.shape) if size > 1), 1))
            median = np.sort(rows, axis=1)[:, [(rows.shape[1] - 1) // 2]]
            terms = np.maximum(rows, np.minimum(median, 8 * rows)).ravel()
            slack = self._rounding * np.maximum(terms - magnitude, 0)
        allowed: Array = quick + slack + self._noise * (terms + self._hidden_terms(reference))
        return allowed

    def _has_two_operands(self) -> bool:
        numbers = sum(isinstance(value, float) for value in self._evidence.arguments.values())
        return len(self._evidence.operands()) + numbers > 1

    def _hidden_terms(self, reference: torch.Tensor) -> Array | float:
        stem = self._evidence.op.stem
        if reference.is_complex():
            return np.repeat(flat_values(reference.abs()), 2)
        if self._evidence.op.family is Family.SOFTMAX:
            # A small result is the exponential of a large difference, and that was rounded.
            values = np.maximum(flat_values(reference), self._underflow)
            return np.nan_to_num(np.abs(values * np.log(values)))  # type: ignore[no-any-return]
        if stem in _CANCELS_AGAINST_FIRST_INPUT:
            return np.abs(flat_values(next(iter(self._evidence.tensors.values())).expand(reference.shape)))
        return float(stem in _CANCELS_AGAINST_ONE)
