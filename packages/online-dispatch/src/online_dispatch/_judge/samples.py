"""Random ops are judged by their distribution, against a sample drawn on the CPU."""

import math

import numpy as np
import torch

from .._ops.evidence import Evidence, Uncheckable
from .._ops.kinds import names
from .._ops.tensors import Array, flat_values
from .._records import FAIL, Output, flag
from .metrics import format_of, statistics

_FALSE_ALARM_RATE = 1e-12
_MAX_SAMPLE = 1 << 16
_PROBES = 128
_DISTRIBUTIONS = names("""
    bernoulli binomial cauchy exponential geometric log_normal multinomial normal normal_functional poisson
    rand rand_like randint randint_like randn randn_like random randperm uniform _sample_dirichlet
    _standard_gamma
""")


def draws_a_sample(evidence: Evidence) -> bool:
    """Whether the result is to be judged statistically. Attention is seeded, but only for its dropout."""
    op, arguments = evidence.op, evidence.arguments
    if not op.is_seeded or op.stem == "native_dropout" or arguments.get("training") is False:
        return False
    if op.stem in _DISTRIBUTIONS:
        return True
    if op.argument(arguments, "keep_prob") == 1 or arguments.get("train") is False:
        return False
    if any(op.argument(arguments, name) == 0 for name in ("dropout_p", "dropout")):
        return False
    raise Uncheckable("mixes random numbers into its arithmetic")


def distance_limit(size: int, dtype: torch.dtype) -> float:
    """How far two samples' distribution functions may be apart (the Dvoretzky-Kiefer-Wolfowitz bound).

    A half-precision sample may have been rounded or truncated, which moves it by about one step.
    """
    rounding = format_of(dtype).eps if dtype.is_floating_point else 0.0
    return math.sqrt(math.log(2 * _PROBES / _FALSE_ALARM_RATE) / size) + rounding


def _thinned(values: Array) -> Array:
    sample = values[:: values.size // _MAX_SAMPLE | 1]
    return np.sort(sample.view(np.uint8) if sample.dtype == bool else sample)


def compare_samples(output: Output, evidence: Evidence, actual: torch.Tensor, drawn: torch.Tensor) -> None:
    ours, theirs = flat_values(actual), flat_values(drawn)
    output.device, output.reference = (
        statistics(values if values.dtype.kind == "f" else values.astype(np.float64))
        for values in (ours, theirs)
    )
    if not ours.size:
        return
    if output.device.nan and not output.reference.nan:
        flag(output, FAIL, "non-finite", f"{output.device.nan:,} of the random values are NaN")
    if problem := _outside_support(evidence, ours):
        flag(output, FAIL, "distribution", problem)
    ours, theirs = _thinned(ours), _thinned(theirs)
    spacing = ours.size // _PROBES + 1
    probes = np.concatenate((ours[::spacing], theirs[::spacing]))
    gaps = ours.searchsorted(probes, "right") - theirs.searchsorted(probes, "right")
    distance, limit = int(np.abs(gaps).max()) / ours.size, distance_limit(ours.size, actual.dtype)
    output.ratio = distance / limit
    if distance > limit:
        reason = f"its distribution is {distance:.1%} away from the CPU's; chance explains {limit:.1%}"
        flag(output, FAIL, "distribution", reason)


def _outside_support(evidence: Evidence, values: Array) -> str | None:
    op, arguments = evidence.op, evidence.arguments
    if op.stem == "randperm":
        is_permutation = np.array_equal(np.sort(values), np.arange(values.size))
        return None if is_permutation else "it is not a permutation"
    if op.stem == "bernoulli":
        return None if ((values == 0) | (values == 1)).all() else "it holds values other than 0 and 1"
    if op.stem in ("rand", "rand_like"):
        low, high = 0, 1
    elif op.stem == "uniform":
        low, high = op.argument(arguments, "from"), op.argument(arguments, "to")
    elif op.stem in ("randint", "randint_like") and isinstance(arguments["high"], int):
        low, high = arguments.get("low", 0), arguments["high"] - 1
    elif op.stem == "multinomial":
        low, high = 0, arguments["self"].shape[-1] - 1
    else:
        return None
    margin = 2**-7 * max(abs(low), abs(high)) if values.dtype.kind == "f" else 0
    if values.min() < low - margin or values.max() > high + margin:
        return f"its values span [{values.min():.6g}, {values.max():.6g}], outside [{low:.6g}, {high:.6g}]"
    return None


def dropout_reference(evidence: Evidence, wide: torch.dtype | None) -> dict[str, torch.Tensor]:
    """What `native_dropout` must return, given the elements that the device chose to keep."""
    source, p = evidence.arguments["input"].to(wide), evidence.arguments["p"]
    if evidence.arguments["train"] is False:
        return {"output[0]": source}
    return {"output[0]": source * _kept(evidence) * (1 / (1 - p) if p < 1 else 0.0)}


def _kept(evidence: Evidence) -> torch.Tensor:
    source, result, mask = evidence.arguments["input"], *evidence.outputs.values()
    # Ascend packs the mask into bits, so there the zeros in the result have to tell.
    kept: torch.Tensor = mask if mask.shape == source.shape and mask.dtype == torch.bool else result != 0
    return kept if kept.shape == source.shape else torch.ones_like(source, dtype=torch.bool)


def check_dropout_rate(output: Output, evidence: Evidence) -> None:
    kept = _kept(evidence)[evidence.arguments["input"] != 0]
    if evidence.arguments["train"] is not False and kept.numel():
        p, dropped = evidence.arguments["p"], 1 - int(kept.sum()) / kept.numel()
        if abs(dropped - p) > distance_limit(2 * kept.numel(), torch.bool):
            flag(output, FAIL, "distribution", f"it dropped {dropped:.1%} of the values, not {p:.1%}")
