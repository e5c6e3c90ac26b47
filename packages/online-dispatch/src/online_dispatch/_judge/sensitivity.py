"""Measuring the terms behind a result, by nudging the inputs and seeing how far the reference moves.

That needs no knowledge of the op, so it serves custom ops too.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from .._ops.evidence import Evidence, Uncheckable
from .._ops.kinds import Family
from .._ops.tensors import Array, as_tensor, flat_values, is_inexact
from .reference import Perturbation

_RANDOM_NUDGES = 6


class Sensitivity:
    """The size of each element's terms: how far the reference moves, per relative change of the inputs."""

    def __init__(
        self,
        evidence: Evidence,
        reference: dict[str, Any],
        wide: torch.dtype | None,
        rerun: Callable[[Evidence, Perturbation], dict[str, Any]],
    ) -> None:
        self._rerun = partial(rerun, evidence)
        tensors = {name: as_tensor(value) for name, value in reference.items()}
        self._baseline = {name: flat_values(item) for name, item in tensors.items() if is_inexact(item.dtype)}
        self._terms = {name: np.zeros_like(values) for name, values in self._baseline.items()}
        self._generator = torch.Generator().manual_seed(0)
        # Nudges shrink values: a mask of the lowest finite number must not become infinite.
        self._nudge = 2.0**-16 if wide is torch.float64 else 2.0**-8
        self._is_pointwise = evidence.op.family is Family.POINTWISE
        self._to_do: list[Perturbation] = []
        if self._is_pointwise:
            self._to_do += [partial(self._scale, name) for name in sorted(evidence.operands())]
        elif evidence.op.family is not Family.EXACT:
            self._to_do += [self._scatter] * _RANDOM_NUDGES

    def estimates(self, name: str) -> Iterator[Array]:
        """They only grow, and each costs a rerun: stop at the first that explains the error."""
        yield self._terms[name]
        while self._to_do:
            try:
                nudged = self._rerun(self._to_do.pop())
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
