"""What a call should have given: its reference, and what else the CPU can tell of it."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import torch

from .._config import Config, FixedTolerance
from .._ops.evidence import Evidence, Uncheckable
from .._ops.facts import Op
from .._ops.kinds import CASTS, Family
from .._ops.tensors import Array, as_tensor, dtype_name, flat_values, is_inexact
from . import samples
from .reference import can_rerun_in_blocks, dtypes_of, rerun, wider_dtype
from .sensitivity import Sensitivity
from .ties import settle_ties

_MAX_WHOLE = 1 << 15


@dataclass
class _Plan:
    """What follows from a call's op and dtypes alone."""

    wide: torch.dtype | None
    right_dtypes: set[tuple[str, torch.dtype, torch.dtype]] = field(default_factory=set)
    """The outputs' dtypes that are known to be right, so that the CPU is asked only once."""


@lru_cache(maxsize=4096)
def _plan(op: Op, dtypes: tuple[torch.dtype, ...], *_: object) -> _Plan:
    is_moving = (
        op.family is Family.EXACT and op.stem not in CASTS and len(set(filter(is_inexact, dtypes))) < 2
    )
    # Widening cannot change which values an op picks or moves.
    return _Plan(None if is_moving or op.is_bound_to_dtype else wider_dtype(dtypes))


class Expectation:
    """Raises Uncheckable if there is no reference to be had."""

    def __init__(self, evidence: Evidence, config: Config) -> None:
        self.evidence = evidence
        self.op = op = evidence.op
        self._config = config
        # Which tensors are scalars bears on type promotion, as does softmax's flag.
        scalars = [not tensor.dim() for tensor in evidence.tensors.values()]
        self._plan = _plan(op, dtypes_of(evidence), evidence.arguments.get("half_to_float"), *scalars)
        self.is_random = op.is_seeded and samples.draws_a_sample(evidence)
        # Widening would change the range of `random_`.
        self.wide = None if self.is_random else self._plan.wide
        self._reference: dict[str, Any] | None = None
        self.is_in_blocks = op.is_elementwise and self._is_worth_blocks()
        """Whether the reference is computed whole only if `screen` does not pass the call."""
        self.names = ("output",) if self.is_in_blocks else self.reference.keys()

    def _is_worth_blocks(self) -> bool:
        result, wide = self.evidence.outputs.get("output"), self.wide
        return (
            isinstance(result, torch.Tensor)
            and result.numel() > _MAX_WHOLE
            # So a call like this one has been rerun whole.
            and ("output", result.dtype, wide) in self._plan.right_dtypes
            and bool(self.evidence.tensors)
            and can_rerun_in_blocks(self.evidence, result)
        )

    @property
    def reference(self) -> dict[str, Any]:
        """The outputs, by name."""
        if self._reference is None:
            self._reference = settle_ties(self.evidence, self._rerun())
        return self._reference

    def may_screen(self, name: str, actual: torch.Tensor) -> bool:
        """Whether only the values are in question, and the built-in tolerance applies to them."""
        if self.is_random or not actual.numel() or self.fixed_tolerance(actual.dtype):
            return False
        if self.is_in_blocks:
            return True
        reference = self.reference[name]
        return (
            type(reference) is torch.Tensor
            and reference.shape == actual.shape
            and reference.dtype in (actual.dtype, torch.float32, torch.float64)
            and not reference.is_neg()
            and self.has_right_dtype(name, actual.dtype, reference.dtype)
        )

    def fixed_tolerance(self, dtype: torch.dtype) -> FixedTolerance | None:
        config = self._config
        if not (config.op_tolerances or config.dtype_tolerances):
            return None
        return config.tolerance(self.op.name, dtype_name(dtype.to_real()))

    def has_right_dtype(self, name: str, actual: torch.dtype, reference: torch.dtype) -> bool:
        key = (name, actual, reference)
        if key not in self._plan.right_dtypes:
            if self.right_dtype(name) != actual:
                return False
            self._plan.right_dtypes.add(key)
        return True

    def right_dtype(self, name: str) -> torch.dtype:
        """The dtype that an output should have."""
        reference = as_tensor(self.reference[name]).dtype
        actual = as_tensor(self.evidence.outputs.get(name, self.reference[name])).dtype
        expected = as_tensor(self._peer[name]).dtype if name in self._peer else None
        if not (is_inexact(actual) and is_inexact(reference)) or actual.is_complex != reference.is_complex:
            return expected or reference
        if expected is None:
            return actual
        # Devices differ in whether they keep saved statistics in float32.
        is_extra = name.startswith("output[") and name != "output[0]"
        if is_extra and self.op.family is not Family.POINTWISE and torch.float32 in (actual, expected):
            return actual
        # A custom reference may compute in a dtype of its own, whatever it is given.
        is_custom = self.op.namespace != "aten" and self.op.family is not Family.EXACT
        if is_custom and expected == reference and actual in dtypes_of(self.evidence):
            return actual
        return expected

    def right_values(self) -> dict[str, Any]:
        """The outputs to go on with."""
        values = dict(self.reference)
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and value.dtype is torch.bool:
                values[name] = self._peer.get(name, value)  # `x > 0.1` rounds the 0.1 to the dtype of x.
        return values

    def _rerun(self) -> dict[str, Any]:
        if self.op.stem == "native_dropout":
            return samples.dropout_reference(self.evidence, self.wide)
        try:
            return rerun(self.evidence, self.wide)
        except Uncheckable:
            if self.wide is None:
                raise
            # Some kernels insist on their dtypes, such as fp8 matmul and the gradient scaler's.
            self.wide = None
            return rerun(self.evidence, None)

    @cached_property
    def _peer(self) -> dict[str, Any]:
        """The outputs of PyTorch's CPU kernel in the call's own dtypes, if it has one."""
        if self.wide is None:
            return self.reference
        try:
            return {} if self.op.stem == "native_dropout" else rerun(self.evidence, None)
        except Uncheckable:
            return {}

    @cached_property
    def sensitivity(self) -> Sensitivity:
        return Sensitivity(self.evidence, self.reference, self.wide)

    def peer_values(self, name: str, like: torch.Tensor) -> Array | None:
        peer = self._peer.get(name)
        if peer is None or as_tensor(peer).shape != like.shape:
            return None
        return flat_values(as_tensor(peer).to(like.dtype))
