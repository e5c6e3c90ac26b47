"""Giving a plan's matmuls, convolutions and attention the choices that run fastest on this processor."""

import dataclasses
import functools
import hashlib
import logging
import resource
import time
from collections import Counter
from pathlib import Path
from typing import Any, TypeGuard

import torch
from tqdm import tqdm

from dvm_fusion._extension import contractions, has_larger_tiles, may_round, options, plan, registry, vm

from .._cache import usable_cache
from .rehearsal import Rehearsal
from .search import race, search

_FORMAT = 1
_SMALLEST_SHARE = 0.005  # of all contractions' time; a kind of step that takes less is left alone
_MOST_BYTES = 1 << 30  # in the tensors that are made up for one step
_COLD_BYTES = 64 << 20  # more than a last-level cache keeps for us
# An idle machine takes the processor from a thread 10 to 20 times a second, and a busy one about 200 times.
_MOST_PREEMPTIONS_A_SECOND = 75

_THREADS = {"threads": ("", "one", "all")}
_BLOCKS = {"blocks": (1, 0.5, 2)}
_GEMM = {
    "layout": ("", "as given", "transposed"),
    "cut": ("", "rows", "columns"),
    **_BLOCKS,
    "tasks": (1, 0.25, 2),
    **_THREADS,
}
_CHOICES: dict[type, dict[str, tuple[Any, ...]]] = {
    contractions.Matmul: _GEMM,
    contractions.Convolution: _GEMM,
    contractions.FilterGradient: _GEMM,
    contractions.Pooling: _BLOCKS | _THREADS,
    contractions.Fold: _THREADS,
    contractions.Attention: _THREADS,
}

log = logging.getLogger("inductor_npu")


def _choices(step: plan.Contraction) -> dict[str, tuple[Any, ...]]:
    choices = _CHOICES[type(step.operation)]
    # The algorithm changes the last bits, which must then not depend on a clock.
    if has_larger_tiles(step.operation) and not torch.are_deterministic_algorithms_enabled():
        choices = {"algorithm": ("", "direct", "winograd 2", "winograd 4")[: 3 + may_round()], **choices}
    unshared = ("cut", "tasks", "threads") if vm.pool_threads() == 1 else ()
    return {field: values for field, values in choices.items() if field not in unshared}


def _digest(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:40]


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


class _Busy(Exception):
    """Other programs have disturbed the timings. Those would favour one thread, and be kept for good."""


class _Tuner:
    def __init__(self, settings: options.Options, cold_bytes: int) -> None:
        self._settings, self._cold_bytes, self._cache = settings, cold_bytes, usable_cache()
        code = registry.source_digest(Path(vm.__file__).parent), registry.source_digest(Path(__file__).parent)
        # One entry of the cache holds all that was measured on this kind of processor.
        self._entry = _digest(sorted(torch.cpu.get_capabilities().items()), settings.isa, code)
        self._checked = time.perf_counter(), _preemptions()

    def _expect_idle(self) -> None:
        (then, before), self._checked = self._checked, (time.perf_counter(), _preemptions())
        seconds = self._checked[0] - then + 0.05  # so that a few in a short time do not count
        if self._checked[1] - before > _MOST_PREEMPTIONS_A_SECOND * vm.pool_threads() * seconds:
            raise _Busy

    def _name(self, rehearsal: Rehearsal) -> str:
        row = self._settings.microkernel(rehearsal.step.dtypes[0])
        return _digest(
            rehearsal, _choices(rehearsal.step), row, vm.pool_threads(), self._cold_bytes.bit_length()
        )

    def stored(self, rehearsal: Rehearsal) -> tuple[float, plan.Tuning | None] | None:
        """Its untuned seconds, and its tuning if it has been searched for."""
        match self._cache.read_tuning(self._entry, self._name(rehearsal)):
            case {"format": 1, "seconds": float(seconds), "choices": None}:
                return seconds, None
            case {"format": 1, "seconds": float(seconds), "choices": dict(chosen)}:
                allowed = _choices(rehearsal.step)
                if all(value in allowed.get(field, ()) for field, value in chosen.items()):
                    return seconds, plan.Tuning(rehearsal.elements, vm.pool_threads(), **chosen)
        return None

    def _store(self, rehearsal: Rehearsal, seconds: float, tuning: plan.Tuning | None) -> None:
        self._expect_idle()
        chosen = tuning and {field: getattr(tuning, field) for field in _choices(rehearsal.step)}
        record = {"format": _FORMAT, "seconds": seconds, "choices": chosen}
        self._cache.write_tuning(self._entry, self._name(rehearsal), record)

    def time(self, rehearsal: Rehearsal) -> float:
        try:
            (seconds,) = race(
                [rehearsal.launcher(self._settings, None)], [rehearsal.inputs(self._cold_bytes)]
            )
        except RuntimeError as error:  # its epilogue may divide by a made-up integer
            log.debug("%s cannot be timed: %s", rehearsal.step.origin.name, error)
            seconds = 0.0
        self._store(rehearsal, seconds, None)
        return seconds

    def tune(self, rehearsal: Rehearsal, seconds: float) -> plan.Tuning:
        tuning: plan.Tuning = search(
            plan.Tuning(rehearsal.elements, vm.pool_threads()),
            _choices(rehearsal.step),
            functools.cache(functools.partial(rehearsal.launcher, self._settings)),
            [rehearsal.inputs(self._cold_bytes)],
        )
        self._store(rehearsal, seconds, tuning)
        return tuning


def _tunings(counts: Counter[Rehearsal], settings: options.Options) -> dict[Rehearsal, plan.Tuning]:
    weights = sum(count * rehearsal.bytes(only_weights=True) for rehearsal, count in counts.items())
    tuner = _Tuner(settings, min(weights, _COLD_BYTES))
    stored = {rehearsal: found for rehearsal in counts if (found := tuner.stored(rehearsal))}
    tunings = {rehearsal: tuning for rehearsal, (_, tuning) in stored.items() if tuning}
    try:
        seconds = {x: stored[x][0] if x in stored else tuner.time(x) for x in counts}
        least = _SMALLEST_SHARE * sum(counts[x] * seconds[x] for x in counts)
        if due := [x for x in counts if x not in tunings and counts[x] * seconds[x] > least]:
            # The bar shows on a terminal, and stays out of logs.
            with tqdm(due, "inductor_npu is tuning", unit="step", leave=False, disable=None) as bar:
                for rehearsal in bar:
                    tunings[rehearsal] = tuner.tune(rehearsal, seconds[rehearsal])
    except _Busy:
        log.warning("inductor_npu has stopped tuning, because other programs are using the processor")
    return tunings


def _is_tunable(step: plan.Step) -> TypeGuard[plan.Contraction]:
    return (
        isinstance(step, plan.Contraction)
        and type(step.operation) in _CHOICES
        and not step.library
        and not any(step.mods)
    )


def tuned(made: plan.Plan, settings: options.Options) -> plan.Plan:
    """The same plan, with a tuning for each contraction that takes a fair share of its time."""
    if not vm.pool_threads():  # a forked child has lost the threads
        return made
    rehearsals = {
        (body, at): rehearsal
        for body in made.with_bodies()
        for at, step in enumerate(body.steps)
        if _is_tunable(step) and (rehearsal := Rehearsal.of(step, body)) and rehearsal.bytes() <= _MOST_BYTES
    }
    if not rehearsals:
        return made
    tunings = _tunings(Counter(rehearsals.values()), settings)

    @functools.cache
    def rebuilt(body: plan.Plan) -> plan.Plan:
        steps: list[Any] = list(body.steps)
        for at, step in enumerate(steps):
            if (body, at) in rehearsals:
                steps[at] = dataclasses.replace(step, tuning=tunings.get(rehearsals[body, at]))
            elif isinstance(step, plan.Call) and step.reason:
                args = tuple(rebuilt(x) if isinstance(x, plan.Plan) else x for x in step.args)
                steps[at] = dataclasses.replace(step, args=args)
        return dataclasses.replace(body, steps=tuple(steps))

    return rebuilt(made)
