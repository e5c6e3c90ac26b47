"""What a call should have given: its reference, and what else the CPU can tell of it."""

import contextlib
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
from .blocks import can_rerun_in_blocks
from .reference import (
    Perturbation,
    dtypes_of,
    inferred_dtype,
    is_own_reference,
    rerun,
    wider_dtype,
    with_rounded_operands,
)
from .second_opinion import NoOpinion, formula_of
from .sensitivity import Sensitivity
from .ties import settle_ties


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
    wide = None if is_moving or op.is_bound_to_dtype else wider_dtype(dtypes)
    return _Plan(None if op.picks_nearest and wide is torch.float64 else wide)


def _shapes(outputs: dict[str, Any]) -> dict[str, object]:
    return {name: getattr(value, "shape", ()) for name, value in outputs.items()}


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
        self._by_second_opinion = False
        self.is_self_checked = False
        """Whether the reference came from the very kernel that is under test."""
        self.is_in_blocks = op.is_elementwise and self._is_worth_blocks()
        """Whether the reference is computed whole only if `screen` does not pass the call."""
        self.names = ("output",) if self.is_in_blocks else self.reference.keys()

    def _is_worth_blocks(self) -> bool:
        result, wide = self.evidence.outputs.get("output"), self.wide
        return (
            isinstance(result, torch.Tensor)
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
        expected = self._declared_dtype(name)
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

    def _declared_dtype(self, name: str) -> torch.dtype | None:
        """The CPU kernel's, unless that is under test: then the one that torch infers without running it."""
        if is_own_reference(self.evidence) and name in ("output", "output[0]"):
            with contextlib.suppress(Exception):
                return inferred_dtype(self.evidence, name)
        return as_tensor(self._peer[name]).dtype if name in self._peer else None

    def right_values(self) -> dict[str, Any]:
        """The outputs to go on with."""
        values = dict(self.reference)
        for name, value in values.items():
            is_mask = isinstance(value, torch.Tensor) and value.dtype is torch.bool
            if is_mask and (rounded := self.values_with_rounded_operands(name)) is not None:
                values[name] = torch.from_numpy(rounded).view(value.shape)
        return values

    def _rerun(self) -> dict[str, Any]:
        if self.op.stem == "native_dropout":
            return samples.dropout_reference(self.evidence, self.wide)
        if is_own_reference(self.evidence):
            if found := self._second_opinion():
                self._by_second_opinion = True
                return found
            self.is_self_checked = True
        try:
            return rerun(self.evidence, self.wide)
        except Uncheckable:
            if self.wide is None:
                raise
            # Some kernels insist on their dtypes, such as fp8 matmul and the gradient scaler's.
            self.wide = None
            return rerun(self.evidence, None)

    def _second_opinion(self) -> dict[str, Any] | None:
        if self.is_random:
            return None
        try:
            found = rerun(self.evidence, self.wide, by_second_opinion=True)
        except (NoOpinion, Uncheckable):
            return None
        outputs = self.evidence.outputs
        if _shapes(found) == _shapes(outputs):
            return found
        # Kernels may save other things for their backward than a decomposition does. But on the shape of a
        # formula's first result there is no doubt.
        is_misshapen = list(_shapes(found).items())[:1] != list(_shapes(outputs).items())[:1]
        return found if formula_of(self.op) and is_misshapen else None

    def rerun(self, evidence: Evidence, perturb: Perturbation | None = None) -> dict[str, Any]:
        """For other inputs, by whatever gave the reference."""
        try:
            return rerun(evidence, self.wide, perturb, by_second_opinion=self._by_second_opinion)
        except NoOpinion:
            raise Uncheckable("could not be rerun on the CPU") from None

    def values_with_rounded_operands(self, name: str) -> Array | None:
        """As in `x > 0.1`, where a kernel rightly rounds the 0.1 to the dtype of x."""
        try:
            rounded = with_rounded_operands(self.evidence)
            return flat_values(as_tensor(self.rerun(rounded)[name])) if rounded else None
        except Uncheckable:
            return None

    @cached_property
    def _peer(self) -> dict[str, Any]:
        """The outputs of PyTorch's CPU kernel in the call's own dtypes, if it has one."""
        if self.wide is None and not self._by_second_opinion:
            return self.reference
        try:
            return {} if self.op.stem == "native_dropout" else rerun(self.evidence, None)
        except Uncheckable:
            return {}

    @cached_property
    def sensitivity(self) -> Sensitivity:
        return Sensitivity(self.evidence, self.reference, self.wide, self.rerun)

    def peer_values(self, name: str, like: torch.Tensor) -> Array | None:
        peer = self._peer.get(name)
        if peer is None or as_tensor(peer).shape != like.shape:
            return None
        return flat_values(as_tensor(peer).to(like.dtype))
