"""The verdict on one call. "fail" means that the kernel is wrong; "warn", that the dtype is too small."""

import cmath
import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from . import _metrics, _random
from ._config import Config
from ._evidence import Evidence, Uncheckable
from ._metrics import Format, format_of, statistics, worst_ratio
from ._ops import Family, Op, leaves, names
from ._records import FAIL, PASS, WARN, Output, Stats
from ._reference import dtypes_of, rerun, wider_dtype
from ._tensors import Array, as_tensor, dtype_name, flat_values, is_inexact, same_bytes
from ._ties import settle_ties
from ._tolerance import Sensitivity, Tolerance

PROPAGATED = "propagated"
"""The kind of a passing output whose NaN or inf came in with the inputs."""

# A kernel may be this many times further off than PyTorch's CPU kernel is in the same dtype.
_PEER_FACTOR = 4
# Beyond this share of the result's norm, rounding is reported as lost precision.
_NOTABLE_LOSS = 0.1
# Beyond this share, most kernels are wrong even if the CPU's is no better: it may be the one under test.
_GROSS_LOSS = 0.25
_UPDATES = names("add sub addcmul addcdiv lerp")
_CASTS = names("_to_copy copy npu_dtype_cast _npu_dtype_cast")


@dataclass
class _Plan:
    """What follows from a call's op and dtypes alone."""

    wide: torch.dtype | None
    right_dtypes: set[tuple[str, torch.dtype, torch.dtype]] = field(default_factory=set)
    """The outputs' dtypes that are known to be right, so that the CPU is asked only once."""


@lru_cache(maxsize=4096)
def _plan(op: Op, dtypes: tuple[torch.dtype, ...], *_: object) -> _Plan:
    is_moving = (
        op.family is Family.EXACT and op.stem not in _CASTS and len(set(filter(is_inexact, dtypes))) < 2
    )
    # Widening cannot change which values an op picks or moves.
    return _Plan(None if is_moving or op.is_bound_to_dtype else wider_dtype(dtypes))


class Judge:
    """Raises Uncheckable if there is no reference to be had."""

    def __init__(self, evidence: Evidence, config: Config) -> None:
        self._evidence = evidence
        self._op = op = evidence.op
        self._config = config
        # Which tensors are scalars bears on type promotion, as does softmax's flag.
        scalars = [not tensor.dim() for tensor in evidence.tensors.values()]
        self._plan = _plan(op, dtypes_of(evidence), evidence.arguments.get("half_to_float"), *scalars)
        self.is_random = op.is_seeded and _random.draws_a_sample(evidence)
        # Widening would change the range of `random_`.
        self._wide = None if self.is_random else self._plan.wide
        self.reference = settle_ties(evidence, self._rerun())

    def verdict(self) -> list[Output]:
        actual = self._evidence.outputs
        with np.errstate(all="ignore"):
            outputs = [self._compare(name, actual.get(name), value) for name, value in self.reference.items()]
            if self._op.stem == "native_dropout":
                _random.check_dropout_rate(outputs[0], self._evidence)
            for path, after in self._evidence.clobbered.items():
                outputs.append(_clobbered(path, self._evidence.tensors[path], after))
        if not outputs:
            raise Uncheckable("has a reference that returns nothing")
        return outputs

    def right_dtype(self, name: str) -> torch.dtype:
        """The dtype that an output should have."""
        reference = as_tensor(self.reference[name]).dtype
        actual = as_tensor(self._evidence.outputs.get(name, self.reference[name])).dtype
        expected = as_tensor(self._peer[name]).dtype if name in self._peer else None
        if not (is_inexact(actual) and is_inexact(reference)) or actual.is_complex != reference.is_complex:
            return expected or reference
        if expected is None:
            return actual
        # Devices differ in whether they keep saved statistics in float32.
        is_extra = name.startswith("output[") and name != "output[0]"
        if is_extra and self._op.family is not Family.POINTWISE and torch.float32 in (actual, expected):
            return actual
        # A custom reference may compute in a dtype of its own, whatever it is given.
        is_custom = self._op.namespace != "aten" and self._op.family is not Family.EXACT
        if is_custom and expected == reference and actual in dtypes_of(self._evidence):
            return actual
        return expected

    def allowed_error(self, name: str) -> Array | None:
        """For each element of a floating-point output, on any device. This reruns the op several times."""
        dtype, reference = self.right_dtype(name), as_tensor(self.reference[name])
        if not is_inexact(dtype) or not reference.numel():
            return None
        with np.errstate(all="ignore"):
            magnitude = np.nan_to_num(np.abs(flat_values(reference.to(dtype))), posinf=0.0)
            if fixed := self._config.tolerance(self._op.name, dtype_name(dtype.to_real())):
                return fixed.allowed(magnitude)
            tolerance = Tolerance(self._evidence, format_of(dtype))
            quick = tolerance.quick(
                magnitude, (statistics(magnitude).norm or 0.0) / math.sqrt(magnitude.size)
            )
            *_, terms = self._sensitivity.estimates(name)
            return tolerance.measured(quick, magnitude, terms, reference)

    def _rerun(self) -> dict[str, Any]:
        if self._op.stem == "native_dropout":
            return _random.dropout_reference(self._evidence, self._wide)
        try:
            return rerun(self._evidence, self._wide)
        except Uncheckable:
            if self._wide is None:
                raise
            # Some kernels insist on their dtypes, such as fp8 matmul and the gradient scaler's.
            self._wide = None
            return rerun(self._evidence, None)

    @cached_property
    def _peer(self) -> dict[str, Any]:
        """The outputs of PyTorch's CPU kernel in the call's own dtypes, if it has one."""
        if self._wide is None:
            return self.reference
        try:
            return {} if self._op.stem == "native_dropout" else rerun(self._evidence, None)
        except Uncheckable:
            return {}

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        return Sensitivity(self._evidence, self.reference, self._wide)

    def _peer_values(self, name: str, like: torch.Tensor) -> Array | None:
        peer = self._peer.get(name)
        if peer is None or as_tensor(peer).shape != like.shape:
            return None
        return flat_values(as_tensor(peer).to(like.dtype))

    def _compare(self, name: str, value: Any, reference_value: Any) -> Output:
        reference = as_tensor(reference_value)
        if value is None:
            return Output(name, "", (), Stats(), Stats()).flag(FAIL, "shape", "it is missing")
        actual = as_tensor(value)
        output = Output(name, dtype_name(actual.dtype), tuple(actual.shape), Stats(), Stats())
        if actual.shape != reference.shape:
            reason = f"its shape is {list(actual.shape)}, not {list(reference.shape)}"
            return output.flag(FAIL, "shape", reason)
        key = (name, actual.dtype, reference.dtype)
        if key not in self._plan.right_dtypes:
            if (expected := self.right_dtype(name)) != actual.dtype:
                return output.flag(FAIL, "dtype", f"its dtype is {output.dtype}, not {dtype_name(expected)}")
            self._plan.right_dtypes.add(key)
        if self.is_random:
            return _random.compare_samples(output, self._evidence, actual, reference)
        if not actual.numel():
            _metrics.record_agreement(output)
        elif is_inexact(actual.dtype):
            self._compare_floats(output, actual, reference)
        else:
            self._compare_integers(output, actual, reference)
        return output

    def _compare_integers(self, output: Output, actual: torch.Tensor, reference: torch.Tensor) -> None:
        ours, theirs = flat_values(actual), flat_values(reference)
        output.device = statistics(ours.astype(np.float64))
        wrong = ours != theirs
        if wrong.any() and (peer := self._peer_values(output.name, actual)) is not None:
            # As in `x > 0.1`, where the threshold is rightly rounded to the dtype of x.
            theirs = np.where(ours == peer, peer, theirs)
            wrong = ours != theirs
        if not wrong.any():
            output.reference = output.device
            _metrics.record_agreement(output)
            return
        output.reference = statistics(theirs.astype(np.float64))
        # Above 2**53 a difference of one is lost in float64.
        error = np.maximum(np.abs(ours.astype(np.float64) - theirs), wrong)
        _metrics.record_errors(output, error, np.abs(theirs.astype(np.float64)), None)
        if self._op.stem in _CASTS and not (wrong & self._fits_integer(actual)).any():
            output.flag(
                WARN, "overflow", f"{output.dtype} cannot hold {_share(wrong)} of the values cast to it"
            )
        else:
            reason = f"{_share(wrong)} values differ; {_example(output, ours, theirs, int(wrong.argmax()))}"
            output.flag(FAIL, "mismatch", reason)

    def _fits_integer(self, actual: torch.Tensor) -> Array:
        """Casting a float that is out of range gives what each device likes."""
        source = [*self._evidence.tensors.values()][-1 if self._op.stem == "copy" else 0]
        if actual.dtype == torch.bool or not source.is_floating_point():
            return np.ones(actual.numel(), bool)
        values, limits = flat_values(source.double().expand(actual.shape)), torch.iinfo(actual.dtype)
        fits: Array = (values > limits.min - 1.0) & (values < limits.max + 1.0)
        return fits

    def _compare_floats(self, output: Output, actual: torch.Tensor, reference: torch.Tensor) -> None:
        """Errors are measured from the best that the dtype can do: the reference, rounded to it."""
        form = format_of(actual.dtype)
        rounded = reference.type(actual.dtype).contiguous()
        ours = best = flat_values(actual)
        output.device = output.reference = statistics(ours)
        if actual.is_complex() or not same_bytes(actual, rounded):
            best = flat_values(rounded)
            output.reference = statistics(best)
        if output.device.nan or output.device.inf or output.reference.nan or output.reference.inf:
            self._compare_non_finite(output, actual, ours, best, flat_values(reference))
            finite = np.isfinite(ours) & np.isfinite(best)
            ours, best = np.where(finite, ours, 0), np.where(finite, best, 0)
            # The cosine and the tolerance need the norms of just these elements.
            whole = output.device, output.reference
            output.device, output.reference = statistics(ours), statistics(best)
            self._compare_finite(output, actual, ours, best, form)
            output.device, output.reference = whole
        elif ours is best:
            _metrics.record_agreement(output)
        else:
            self._compare_finite(output, actual, ours, best, form)
        if output.status == PASS and self._wide:
            self._look_for_loss(output, best, reference, form)

    def _compare_finite(
        self, output: Output, actual: torch.Tensor, ours: Array, best: Array, form: Format
    ) -> None:
        error, magnitude = ours - best, np.abs(best)
        np.abs(error, error)
        relative_error, loss = _metrics.record_errors(output, error, magnitude, form)
        tolerance = Tolerance(self._evidence, form)
        fixed = self._config.tolerance(self._op.name, dtype_name(actual.dtype.to_real()))
        if not fixed and relative_error < tolerance.relative / 4:
            output.ratio = relative_error / tolerance.relative
            return
        if fixed:
            allowed = fixed.allowed(magnitude)
        else:
            allowed = tolerance.quick(magnitude, (output.reference.norm or 0.0) / math.sqrt(best.size))
        output.ratio = worst_ratio(error, allowed)
        if output.ratio <= 1:
            return
        if not fixed:
            quick, reference = allowed, as_tensor(self.reference[output.name])
            for terms in self._sensitivity.estimates(output.name):
                allowed = tolerance.measured(quick, magnitude, terms, reference)
                if worst_ratio(error, allowed) <= 1:
                    break
            else:
                allowed = self._allow_what_the_cpu_loses(output, actual, error, best, allowed, loss)
            output.ratio = worst_ratio(error, allowed)
        if output.ratio > 1:
            worst = int(np.nan_to_num(error / allowed).argmax())
            bound = (
                f"where {allowed[worst]:.2g} is allowed" if allowed[worst] > 1e-37 else "and must be exact"
            )
            example = _example(output, ours, best, worst)
            reason = (
                f"{_share(error > allowed)} values are wrong; {example}: off by {error[worst]:.2g} {bound}"
            )
            output.flag(FAIL, "mismatch", reason)
        elif loss > _NOTABLE_LOSS:
            reason = f"its terms cancel, and {output.dtype} leaves {_rounding_error(loss)}"
            output.flag(WARN, "cancellation", reason)

    def _allow_what_the_cpu_loses(
        self, output: Output, actual: torch.Tensor, error: Array, best: Array, allowed: Array, loss: float
    ) -> Array:
        """Some ops are inaccurate by design, such as a scatter that accumulates in half precision."""
        peer = self._peer_values(output.name, actual)
        if peer is None or (loss > _GROSS_LOSS and not self._op.may_be_far_off):
            return allowed
        peer_error = np.nan_to_num(np.abs(peer - best), posinf=0.0)
        if self._op.family in (Family.EXACT, Family.POINTWISE):
            excused = np.maximum(
                allowed, peer_error * (1 if self._op.family is Family.EXACT else _PEER_FACTOR)
            )
        else:
            # Another order of summation puts the same errors in other places.
            scaled = allowed * min(worst_ratio(peer_error, allowed), 1e30)
            excused = np.maximum(allowed, _PEER_FACTOR * np.minimum(scaled, peer_error.max()))
        if worst_ratio(error, excused) <= 1 and loss > 16 * format_of(actual.dtype).eps:
            reason = f"{output.dtype} leaves {_rounding_error(loss)}; PyTorch's CPU kernel does no better"
            output.flag(WARN, "precision", reason)
        return excused  # type: ignore[no-any-return]

    def _compare_non_finite(
        self, output: Output, actual: torch.Tensor, ours: Array, best: Array, wide: Array
    ) -> None:
        form = format_of(actual.dtype)
        # A result beyond the dtype's range may become inf, or saturate as on Ascend 910A.
        edge = form.largest * (1 - 4 * form.eps)
        at_edge = (np.abs(wide) >= edge) & (np.abs(ours) >= edge) & (np.sign(ours) == np.sign(wide))
        involved = ~(np.isfinite(ours) & np.isfinite(best))
        wrong = involved & ~_same(ours, best) & ~(at_edge & np.isfinite(wide))
        overflowed = involved & np.isfinite(wide) & ~wrong
        if wrong.any():
            example = _example(output, ours, best, int(wrong.argmax()))
            peer = self._peer_values(output.name, actual)
            if (
                peer is not None
                and (~_same(peer, best) & (np.isfinite(peer) == np.isfinite(ours)))[wrong].all()
            ):
                reason = f"an intermediate leaves the range of {output.dtype}, as on the CPU; {example}"
                output.flag(WARN, "overflow", reason)
            else:
                output.flag(
                    FAIL, "non-finite", f"NaN or inf is misplaced in {_share(wrong)} values; {example}"
                )
        elif overflowed.any():
            output.reference = statistics(wide)
            reached = np.abs(wide[overflowed]).max()
            reason = (
                f"{_share(overflowed)} values reach {reached:.6g}; {output.dtype} ends at {form.largest:.6g}"
            )
            output.flag(WARN, "overflow", reason)
        else:
            self._trace_non_finite(output)

    def _trace_non_finite(self, output: Output) -> None:
        """The reference agrees: did this op make the NaN or inf, or only hand it on?"""
        has_nan = has_inf = False
        for name, argument in self._evidence.arguments.items():
            for _, value in leaves(name, argument):
                if not isinstance(value, torch.Tensor):
                    if cmath.isnan(value) or (cmath.isinf(value) and not output.device.nan):
                        return  # Asked for, as in masked_fill(mask, -inf).
                elif is_inexact(value.dtype):
                    values = flat_values(value)
                    has_nan |= bool(np.isnan(values).any())
                    has_inf |= bool(np.isinf(values).any())
        if output.device.nan and not has_nan:
            origin = "inputs that hold inf but no NaN" if has_inf else "finite inputs"
            output.flag(WARN, "nan", f"it makes {output.device.nan:,} NaN from {origin}")
        elif not (has_nan or has_inf):
            output.flag(WARN, "inf", f"it makes {output.device.inf:,} inf from finite inputs")
        elif output.device.nan:
            output.flag(PASS, PROPAGATED, "its inputs already hold NaN")

    def _look_for_loss(self, output: Output, best: Array, reference: torch.Tensor, form: Format) -> None:
        """The kernel is right. Is there still something that the dtype has lost?"""
        if _metrics.largest_magnitude(output.reference) < form.smallest_normal:
            wide = flat_values(reference)
            exact = statistics(wide)
            if exact.norm and (statistics(wide - best).norm or 0.0) > _NOTABLE_LOSS * exact.norm:
                output.reference = exact
                largest = _metrics.largest_magnitude(exact)
                reason = (
                    f"its values are at most {largest:.3g}; {output.dtype} steps by {form.smallest_step:.3g}"
                )
                output.flag(WARN, "underflow", reason)
        elif self._op.stem in _UPDATES and len(self._evidence.tensors) > 1:  # Adding an epsilon is no update.
            before = self._evidence.tensors.get(output.name.replace("output", "self"))
            if (
                before is None
                or before.shape != output.shape
                or before.dtype.is_complex != reference.is_complex()
            ):
                return
            spacing = best.size // 251 | 1
            old = flat_values(before)[::spacing]
            unchanged = best[::spacing] == old
            # Out of place, a small term often vanishes beside a large one, as in GELU's polynomial.
            notable = old.size * (0.5 if self._op.written else 0.99)
            if np.count_nonzero(unchanged) > notable:
                lost = np.count_nonzero(unchanged & (flat_values(reference)[::spacing] != old))
                if lost > notable:
                    share = f"{lost / old.size:.0%} of the values"
                    reason = f"the update is too small for {output.dtype}: {share} stay unchanged"
                    output.flag(WARN, "precision", reason)


def _clobbered(path: str, before: torch.Tensor, after: torch.Tensor) -> Output:
    output = Output(path, dtype_name(after.dtype), tuple(after.shape), Stats(), Stats())
    reason = "the kernel changed this input, which it may only read"
    if after.shape == before.shape and after.dtype == before.dtype:
        ours, theirs = flat_values(after), flat_values(before)
        output.device, output.reference = (statistics(side.astype(np.float64)) for side in (ours, theirs))
        reason += f"; {_example(output, ours, theirs, int(np.argmin(_same(ours, theirs))))}"
    return output.flag(FAIL, "clobber", reason)


def _same(ours: Array, theirs: Array) -> Array:
    same: Array = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    return same


def _share(mask: Array) -> str:
    return f"{np.count_nonzero(mask):,} of {mask.size:,}"


def _rounding_error(loss: float) -> str:
    return f"an error of {loss:.2g} times the result" if math.isfinite(loss) else "noise in place of zeros"


def _example(output: Output, ours: Array, theirs: Array, position: int) -> str:
    parts_per_element = ours.size // max(math.prod(output.shape), 1)
    index = [int(axis) for axis in np.unravel_index(position // parts_per_element, output.shape)]
    return f"{index or 'it'} is {ours[position]!s}, not {theirs[position]!s}"
