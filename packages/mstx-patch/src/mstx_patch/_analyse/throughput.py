"""How well the hardware is used: FLOP/s, samples and tokens a second, and padding."""

from typing import Any, NamedTuple

import numpy as np

from .._format import DATALOADER, PHASE
from .intervals import between
from .recording import Recording
from .timeline import Timeline


class _Rates(NamedTuple):
    flops: float | None
    samples: float | None
    tokens: float | None


def throughput(recording: Recording, peak_flops: float | None) -> dict[str, Any]:
    """FLOPs are those of one rank, as the peak is. Samples and tokens are summed over the ranks."""
    ranks = recording.ranks.values()
    rates = [_rates(each) for each in ranks if len(each.steady_steps)]
    flops, samples, tokens = ([value for rate in rates if (value := rate[field])] for field in range(3))
    counts = [each.status.flops for each in ranks if each.status.flops]
    padding, places = (sum(float(each.padding[column].sum()) for each in ranks) for column in (1, 2))
    speed = float(np.mean(flops)) if flops else None
    return {
        "flops_per_step": float(np.mean([each.flops for each in counts])) if counts else None,
        "flops_leave_out_compiled_kernels": any(each.compiled for each in counts),
        "flops_per_second": speed,
        "peak_flops_per_second": peak_flops,
        "share_of_peak": speed / peak_flops if speed and peak_flops else None,
        "samples_per_second": sum(samples) if samples else None,
        "tokens_per_second": sum(tokens) if tokens else None,
        "padding_share": padding / places if places else None,
    }


def _rates(timeline: Timeline) -> _Rates:
    seconds = float(timeline.step_times(waits=True, rollouts=True).sum()) / 1e6
    if seconds <= 0:
        return _Rates(None, None, None)
    flops = None
    if counted := timeline.status.flops:
        steps, step = (
            float(len(timeline.steady_steps)),
            between(counted.start, counted.start + counted.duration),
        )
        # Other steps are taken to do as much more work as their inputs are larger. Nothing is known of a
        # model that the counted step did not call.
        if callers := [key for key in timeline.batches if timeline.input_sizes(step, key)[0]]:
            steps = float(
                timeline.input_sizes(timeline.steady_stretches(), *callers).sum()
                / timeline.input_sizes(step, *callers)[0]
            )
        flops = counted.flops * steps / seconds
    if len(timeline.generations[0]):  # It has its own figures, and a call there is a token and not a sample.
        return _Rates(flops, None, None)
    samples, tokens = _inputs(timeline)
    return _Rates(flops, samples / seconds, tokens / seconds)


def _inputs(timeline: Timeline) -> tuple[float, float]:
    """The samples and tokens of the steady steps, as given to the model that a step calls first.

    A batch may pass through that model several times, as two views of it or in a GAN. So where a loader gives
    the batches, no more calls count than there were batches.
    """
    steady = timeline.steady_stretches()
    calls = {}
    for key, (moments, samples, sizes) in timeline.batches.items():
        if (kept := steady.contain(moments) & ~timeline.asides.contain(moments) & (samples > 0)).any():
            tokens = sizes[kept].sum(dtype=float) * key.tokens
            calls[key] = moments[kept][0], int(kept.sum()), samples[kept].sum(dtype=float), tokens
    if not calls:
        return 0, 0
    first = min(calls, key=calls.__getitem__)
    _, count, samples, tokens = np.sum([each for key, each in calls.items() if key[:2] == first[:2]], axis=0)
    batches = _batches_loaded(timeline)
    # A loader that feeds only a few steps, as one that fills a replay buffer, does not give the batches.
    passes = max(round(count / batches), 1) if batches >= len(timeline.steady_steps) / 2 else 1
    return float(samples / passes), float(tokens / passes)


def _batches_loaded(timeline: Timeline) -> int:
    """Starting an epoch and ending it are ranges of the loader's too."""
    steady = timeline.steady_stretches()
    loads, starts = (
        int((steady.contain(moments) & ~timeline.asides.contain(moments)).sum())
        for moments in (timeline.intervals(PHASE, DATALOADER).starts, timeline.epochs[0])
    )
    return max(loads - 2 * starts, 0)
