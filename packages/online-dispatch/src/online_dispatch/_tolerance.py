"""How far a right kernel may be from the reference.

    allowed = relative * |reference| + underflow + slack

`relative` comes from the dtype and the depth of the reduction. `slack` is for cancellation, where a
result is far smaller than the terms that were rounded on the way to it. At first it is guessed from the
typical size of the results, which costs nothing and settles nearly every call. For the rest, the size of
the terms is measured, by nudging the inputs and seeing how far the reference moves. That needs no
knowledge of the op, so it serves custom ops too.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ._evidence import Evidence, Uncheckable
from ._metrics import Format, format_of, typical_magnitude
from ._ops import Family, names
from ._reference import rerun
from ._tensors import Array, as_tensor, flat_values, is_inexact

_NARROW_ULPS = 2
_WIDE_ULPS = 16
_FLOAT32_EPS = 2.0**-23
_TF32_EPS = 2.0**-10
# No sound kernel adds more terms than this one after another.
_MAX_DEPTH = 1 << 16
_RANDOM_NUDGES = 6

# The usual formulas for these cancel against a term that no nudge reveals, as in 1 + erf(x) or log(1 + e).
_CANCELS_AGAINST_ONE = names("""
    _log_softmax logsumexp logcumsumexp logaddexp softplus log_sigmoid_forward elu celu logit
    binary_cross_entropy_with_logits
""")
_CANCELS_AGAINST_FIRST_INPUT = names("""
    gelu gelu_backward silu_backward mish mish_backward softplus_backward _log_softmax_backward_data
    soft_margin_loss_backward
""")


def _rounding(eps: float) -> float:
    return eps * (_NARROW_ULPS if eps > _FLOAT32_EPS else _WIDE_ULPS)


class Tolerance:
    """The tolerance of one output. Arrays are flat, as `flat_values` gives them."""

    def __init__(self, evidence: Evidence, form: Format) -> None:
        self._evidence = evidence
        family = evidence.op.family
        self._rounding = _rounding(form.eps)
        # The error of the kernel's own arithmetic, relative to its terms. It is float32 at the least.
        arithmetic = min(form.eps, _FLOAT32_EPS)
        self._noise = 6 * arithmetic
        self.relative = 0.0 if family is Family.EXACT else self._rounding
        if family is not Family.EXACT and family is not Family.POINTWISE:
            dtypes = [tensor.dtype for tensor in evidence.tensors.values()]
            input_eps = max([format_of(dtype).eps for dtype in dtypes if is_inexact(dtype)], default=0.0)
            sizes = [as_tensor(value).numel() for value in evidence.outputs.values()]
            depth = evidence.op.depth(evidence.arguments, min(filter(None, sizes), default=1))
            self._noise = arithmetic * (4 + 2 * math.sqrt(min(depth, _MAX_DEPTH)))
            if family is Family.ATTENTION:
                self._noise += 2 * input_eps
            elif evidence.uses_tf32 and form.eps == _FLOAT32_EPS:
                self._noise += 2 * _TF32_EPS
            if family is not Family.SOFTMAX:
                # A float32 statistic of half-precision inputs may have been computed from rounded terms.
                self._rounding = _rounding(max(form.eps, input_eps))
            self.relative = self._rounding + self._noise
        # Flushing to zero is harmless below 1e-38. In float16 it would lose all below 6e-5.
        if form.smallest_normal < 1e-30:
            self._underflow = form.smallest_normal
        else:
            self._underflow = 0.0 if family is Family.EXACT else 2 * form.smallest_step

    def quick(self, magnitude: Array, rms: float) -> Array:
        floor = self._underflow
        if self._evidence.op.may_cancel:
            floor += self._noise * typical_magnitude(magnitude, rms)
        allowed: Array = magnitude * self.relative
        allowed += floor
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
        if stem in _CANCELS_AGAINST_FIRST_INPUT:
            return np.abs(flat_values(next(iter(self._evidence.tensors.values())).expand(reference.shape)))
        return float(stem in _CANCELS_AGAINST_ONE)


class Sensitivity:
    """The size of each element's terms: how far the reference moves, per relative change of the inputs."""

    def __init__(self, evidence: Evidence, reference: dict[str, Any], wide: torch.dtype | None) -> None:
        self._evidence = evidence
        self._wide = wide
        tensors = {name: as_tensor(value) for name, value in reference.items()}
        self._baseline = {name: flat_values(item) for name, item in tensors.items() if is_inexact(item.dtype)}
        self._terms = {name: np.zeros_like(values) for name, values in self._baseline.items()}
        self._generator = torch.Generator().manual_seed(0)
        # Nudges shrink values: a mask of the lowest finite number must not become infinite.
        self._nudge = 2.0**-16 if wide is torch.float64 else 2.0**-8
        self._is_pointwise = evidence.op.family is Family.POINTWISE
        if self._is_pointwise:
            self._to_do = [partial(self._scale, name) for name in sorted(evidence.operands())]
        else:
            self._to_do = [partial(self._scatter)] * _RANDOM_NUDGES * (evidence.op.family is not Family.EXACT)

    def estimates(self, name: str) -> Iterator[Array]:
        """They only grow, and each costs a rerun: stop at the first that explains the error."""
        yield self._terms[name]
        while self._to_do:
            try:
                nudged = rerun(self._evidence, self._wide, self._to_do.pop())
            except Uncheckable:
                continue  # The nudge has left the op's domain.
            for key, baseline in self._baseline.items():
                values = flat_values(as_tensor(nudged[key]))
                if values.shape == baseline.shape:
                    move = np.nan_to_num(np.abs(values - baseline) / self._nudge, copy=False, posinf=0.0)
                    so_far = self._terms[key]
                    self._terms[key] = so_far + move if self._is_pointwise else np.hypot(so_far, move)
            yield self._terms[name]

    def _scale(self, chosen: str, name: str, tensor: torch.Tensor) -> None:
        if name == chosen:
            tensor.mul_(1 - self._nudge)

    def _scatter(self, _: str, tensor: torch.Tensor) -> None:
        # A uniform variable whose variances, over all the nudges, add up to one.
        shrink = torch.rand(tensor.shape, generator=self._generator, dtype=torch.float32, device="cpu")
        tensor.addcmul_(tensor, shrink, value=-self._nudge * math.sqrt(12 / _RANDOM_NUDGES))
