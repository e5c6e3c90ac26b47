"""How far a right compiler may be from eager.

Rounding errors add up along a graph, by an amount that no table can give. So it is measured: the graph is run
eagerly again while each op's result is disturbed by a little more than its rounding (Monte Carlo arithmetic).
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._judge.metrics import LARGEST, errors_of, format_of, record_errors, same, statistics
from .._judge.patterns import describe_error
from .._judge.wording import example_of
from .._ops.facts import describe
from .._ops.kinds import CASTS, Family
from .._ops.tensors import Array, dense_host_copy, dtype_name, flat_values, is_inexact
from .._records import FAIL, Output, Stats, flag
from .trials import GRADIENT, Conditions, Results, copies_of

_HALVES = (torch.float16, torch.bfloat16)
_DISTURBANCE = {
    torch.float32: 2.0**-19,
    torch.float64: 2.0**-48,
    torch.float16: 2.0**-10,
    torch.bfloat16: 2.0**-7,
}
# In these, a long sum in another order is off by more than a disturbance of its terms shows.
_ANY_ORDER = {torch.float32: 2.0**-15, torch.float64: 2.0**-40}
# Each disturbance is tried with both signs, so that a value at the edge of a step falls on both sides.
_DISTURBED_RUNS = 8


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class _Disturbing(_Mode):
    def __init__(self, number: int) -> None:
        super().__init__()
        self._generator, self._sign = torch.Generator().manual_seed(number // 2), (-1) ** number

    def disturb(self, value: Any) -> None:
        if not isinstance(value, Tensor) or value.dtype not in _DISTURBANCE or value.layout != torch.strided:
            return
        # Whole numbers are masks, counts and positions, which no compiler rounds.
        if 0 in value.stride() or torch.equal(value, value.round()):
            return
        size = self._sign * _DISTURBANCE[value.dtype]
        shares = torch.rand(value.shape, generator=self._generator, device="cpu").sub_(0.5).to(value.device)
        moved = (value + value * (2 * size * shares)).to(value.dtype)
        value.copy_(torch.where(moved.isfinite(), moved, value))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        results = tree_leaves(result)
        if isinstance(func, torch._ops.OpOverload):
            op = describe(func)
            is_exact = op.family is Family.EXACT and op.stem not in CASTS
            if op.skip_reason or is_exact or (op.is_random and op.family is not Family.ATTENTION):
                return result
            results = list(op.outputs(op.bind(args, kwargs or {}), result).values())
        for value in results:
            self.disturb(value)
        return result


class _Widening(_Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.dtype, _widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _HALVES else dtype


def _distance(ours: Array, theirs: Array) -> Any:
    """Infinite where just one is NaN."""
    if ours.dtype.kind != "f":
        return (ours != theirs).astype(np.float32)
    distance: Array = np.abs(ours - theirs)
    if not np.isfinite(distance.max(initial=0)):
        distance = np.where(same(ours, theirs), 0, np.nan_to_num(distance, nan=np.inf, posinf=np.inf))
    return distance


def _sizes(values: Array) -> tuple[float, float]:
    """The norm and the largest of some magnitudes."""
    figures = statistics(values)
    return (math.inf, math.inf) if figures.inf else (figures.norm or 0.0, figures.max or 0.0)


@dataclass
class _Noise:
    norm: float = 0.0
    largest: float = 0.0
    is_unstable: Any = None
    """Where a disturbance decides between a number and NaN or inf."""


class Experiment:
    """A graph's eager results on some inputs, against which compiled ones are judged."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], conditions: Conditions) -> None:
        self.module, self.inputs, self.conditions = module, inputs, conditions
        self.eager = conditions.run(module.forward, inputs)
        self._noise: dict[str, _Noise] = {}
        self._wide: Results = {}
        self._refinements = self._refine()

    def _refine(self) -> Iterator[None]:
        """Each step costs a run, and can only make the tolerance larger."""
        for number in range(_DISTURBED_RUNS):
            mode, inputs = _Disturbing(number), copies_of(self.inputs)
            with torch.no_grad():
                for item in inputs:
                    if isinstance(item, Tensor) and item.dtype not in _HALVES:
                        mode.disturb(item)
            # A disturbed value may leave an op's domain.
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                self._take_in(self.conditions.run(self.module.forward, inputs, mode))
            yield
            if number == 1:
                # A fused kernel keeps float32 where eager overflows, or stalls in a sum.
                with contextlib.suppress(RuntimeError, IndexError, ValueError), torch._C._DisableAutocast():
                    self._wide = self.conditions.run(self.module.forward, self._wide_inputs, _Widening())
                yield

    @cached_property
    def _wide_inputs(self) -> list[Any]:
        with torch.enable_grad():
            return [
                item.to(_widened(item.dtype)) if isinstance(item, Tensor) else item for item in self.inputs
            ]

    def _take_in(self, disturbed: Results) -> None:
        for name, value in disturbed.items():
            if value.shape == (eager := self.expected(name)).shape:
                distance, noise = _distance(flat_values(value), flat_values(eager)), self.noise_of(name)
                if (is_unstable := np.isinf(distance)).any():
                    distance[is_unstable] = 0
                    noise.is_unstable = is_unstable | (
                        False if noise.is_unstable is None else noise.is_unstable
                    )
                noise.norm, noise.largest = map(max, (noise.norm, noise.largest), _sizes(distance))

    def noise_of(self, name: str) -> _Noise:
        return self._noise.setdefault(name, _Noise())

    def expected(self, name: str) -> Tensor:
        return self.eager[name] if name in self.eager else self._unmodified(name)

    def _unmodified(self, name: str) -> Tensor:
        """What stands for a result that one side lacks: an input as it was, or a gradient of zero."""
        if "input[" not in name:
            return torch.empty(0, device="cpu")
        before = dense_host_copy(self.inputs[int(name.partition("[")[2][:-1])].detach())
        return before.zero_() if name.startswith(GRADIENT) else before

    def allowed(self, name: str) -> tuple[float, float]:
        """The norm of a result's errors, and the largest of them."""
        eager, noise = self.expected(name), self.noise_of(name)
        # The fewer the elements, the less a few runs say of their noise.
        factor = 2 + 8 / math.sqrt(max(eager.numel(), 1))
        norm, largest = factor * noise.norm, 2 * factor * noise.largest
        if not is_inexact(eager.dtype):
            return norm, float(norm > 0)
        form, sizes = format_of(eager.dtype), np.abs(flat_values(eager))
        relative = _ANY_ORDER.get(eager.dtype.to_real(), form.eps)
        sizes[~(sizes < form.largest / 4)] = 0  # Masks, NaN and inf.
        scale, step = _sizes(sizes), max(form.smallest_step, 1e-38)
        return norm + relative * scale[0] + step * math.sqrt(sizes.size), largest + 4 * (
            relative * scale[1] + step
        )

    def judge(self, compiled: Results, *, has_gradients: bool = True) -> list[Output]:
        names = [name for name in self.eager | compiled if has_gradients or not name.startswith(GRADIENT)]
        values = {name: compiled[name] if name in compiled else self._unmodified(name) for name in names}
        with np.errstate(all="ignore"):
            outputs = {name: self._compare(name, value) for name, value in values.items()}
            while doubtful := [
                name for name, output in outputs.items() if output.kind in ("mismatch", "non-finite")
            ]:
                if next(self._refinements, True):
                    break
                outputs |= {name: self._compare(name, values[name]) for name in doubtful}
        return list(outputs.values())

    def _compare(self, name: str, actual: Tensor) -> Output:
        eager = self.expected(name)
        output = Output(name, dtype_name(actual.dtype), tuple(actual.shape), Stats(), Stats())
        if actual.shape != eager.shape:
            return flag(output, FAIL, "shape", f"its shape is {list(actual.shape)}, not {list(eager.shape)}")
        if actual.dtype != eager.dtype:
            return flag(output, FAIL, "dtype", f"its dtype is {output.dtype}, not {dtype_name(eager.dtype)}")
        if not actual.numel():
            return output
        ours, theirs = flat_values(actual), flat_values(eager)
        output.device, output.reference = (
            statistics(side if side.dtype.kind == "f" else side.astype(np.float64)) for side in (ours, theirs)
        )
        distance = _distance(ours, theirs)
        if name in self._wide and self._wide[name].shape == actual.shape:
            distance = np.minimum(distance, _distance(ours, flat_values(self._wide[name].to(actual.dtype))))
        if (is_unstable := self.noise_of(name).is_unstable) is not None:
            distance[is_unstable] = 0
        (norm, largest), allowed = _sizes(distance), self.allowed(name)
        output.ratio = min(max(norm / (allowed[0] or 1e-300), largest / (allowed[1] or 1e-300)), LARGEST)
        share = math.inf
        if ours.dtype.kind == "f" and math.isfinite(norm):
            magnitude = np.nan_to_num(np.abs(theirs), posinf=0.0)
            share = record_errors(output, errors_of(distance, magnitude, format_of(actual.dtype)))
        if output.ratio <= 1:
            return output
        example = example_of(output, ours, theirs, int(distance.argmax()))
        pattern = describe_error(
            output, distance > min(allowed[0] / math.sqrt(ours.size), allowed[1]), ours, theirs
        )
        if math.isinf(norm):
            output.ratio = None
            return flag(
                output, FAIL, "non-finite", f"NaN or inf is not where eager has it{pattern}; {example}"
            )
        size = f" by {share:.2g} of its norm" if math.isfinite(share) else ""
        return flag(output, FAIL, "mismatch", f"it differs from eager{size}{pattern}; {example}")
