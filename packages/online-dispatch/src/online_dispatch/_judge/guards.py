"""Inputs that would crash a CPU kernel. These kernels trust values that a faulty device may have made.

tests/online_dispatch/wild_inputs.py searches for more of them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops.arguments import Arguments
from .._ops.evidence import Evidence, Uncheckable

_Guard = Callable[[Arguments, Evidence], bool]
_MAX_DEGREE = 1 << 20
_MAX_COORDINATE = 2.0**20
_GUARDS: dict[str, _Guard] = {}


def _guarding(stems: str) -> Callable[[_Guard], None]:
    return lambda guard: _GUARDS.update(dict.fromkeys(stems.split(), guard))


def require_safe_inputs(evidence: Evidence) -> None:
    op = evidence.op
    guard = _GUARDS.get(op.stem) if op.namespace == "aten" else None
    if guard and not guard({**op.defaults, **evidence.arguments}, evidence):
        raise Uncheckable("has inputs out of range, which would crash the CPU's kernel")


def _within(indices: Tensor | None, end: float, start: int = 0) -> bool:
    if indices is None or not indices.numel():
        return True
    return start <= int(indices.min()) and int(indices.max()) < end


def pooled_dims(stem: str) -> int:
    return 3 if "3d" in stem else 2


def points_into_planes(stem: str, given: Arguments) -> bool:
    indices, plane = given["indices"], given["self"].shape[-pooled_dims(stem) :]
    return bool(indices.shape == given["grad_output"].shape) and _within(indices, plane.numel())


@_guarding("""
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward fractional_max_pool2d_backward fractional_max_pool3d_backward
""")
def _pooling(given: Arguments, evidence: Evidence) -> bool:
    return points_into_planes(evidence.op.stem, given)


def _are_offsets(offsets: Tensor, size: int) -> bool:
    return _within(offsets, size + 1) and bool((offsets.diff() >= 0).all())


@_guarding("embedding_dense_backward")
def _embedding(given: Arguments, evidence: Evidence) -> bool:
    return _within(given["indices"], given["num_weights"])


@_guarding("""
    _embedding_bag _embedding_bag_forward_only _embedding_bag_backward _embedding_bag_dense_backward
    _embedding_bag_per_sample_weights_backward
""")
def _embedding_bag(given: Arguments, evidence: Evidence) -> bool:
    indices, offsets = given["indices"], given.get("offsets")
    rows = given["num_weights"] if "num_weights" in given else len(given["weight"])
    is_maximum = given["mode"] == 2
    return (
        _within(indices, rows)
        and (offsets is None or (_are_offsets(offsets, indices.numel()) and not offsets[:1].any()))
        and ("grad" not in given or _within(given["offset2bag"], len(given["grad"])))
        and (not is_maximum or _within(given.get("maximum_indices"), rows))
    )


@_guarding("nll_loss_backward nll_loss2d_backward")
def _likelihood(given: Arguments, evidence: Evidence) -> bool:
    x, target = given["self"], given["target"]
    return _within(target[target != given["ignore_index"]], x.shape[min(1, x.dim() - 1)])


@_guarding("_ctc_loss _ctc_loss_backward")
def _ctc(given: Arguments, evidence: Evidence) -> bool:
    targets, (steps, _, classes) = given["targets"], given["log_probs"].shape
    lengths = torch.as_tensor(given["target_lengths"])
    if not (
        _within(lengths, targets.shape[-1] + 1)
        and _within(torch.as_tensor(given["input_lengths"]), steps + 1)
    ):
        return False
    if "log_alpha" in given and not _within(2 * lengths, given["log_alpha"].shape[-1]):
        return False
    if targets.dim() == 1:
        return int(lengths.sum()) <= len(targets) and _within(targets[: int(lengths.sum())], classes)
    return _within(targets[torch.arange(targets.shape[1]) < lengths[:, None]], classes)


@_guarding("segment_reduce _segment_reduce_backward")
def _segments(given: Arguments, evidence: Evidence) -> bool:
    size, lengths = given["data"].shape[given["axis"]], given["lengths"]
    if given["offsets"] is not None:
        return _are_offsets(given["offsets"], size)
    return lengths is None or (_within(lengths, size + 1) and _within(lengths.sum(-1), size + 1))


@_guarding("linalg_ldl_solve")
def _pivots(given: Arguments, evidence: Evidence) -> bool:
    # A block of two rows has the same negative pivot twice.
    pivots, size = given["pivots"].long(), given["LD"].shape[-1]
    ends_a_pair = (pivots < 0).cumsum(-1) % 2 == 0
    is_paired = (ends_a_pair | (pivots < 0)).all() and ends_a_pair[..., -1:].all()
    return _within(pivots, size + 1, -size) and bool(pivots.all() and is_paired)


@_guarding("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid(given: Arguments, evidence: Evidence) -> bool:
    return bool((given["grid"].abs() < _MAX_COORDINATE).all())


def _holds(operand: Any, value: int) -> bool:
    return any(bool(torch.as_tensor(item == value).any()) for item in _items(operand))


def _items(operand: Any) -> list[Any]:
    return list(operand) if isinstance(operand, list | tuple) else [operand]


@_guarding("div floor_divide remainder fmod")
def _division(given: Arguments, evidence: Evidence) -> bool:
    """The processor traps on the lowest integer over -1."""
    if evidence.op.stem == "div" and not given.get("rounding_mode"):
        return True
    dividend, divisor = (given[name] for name in evidence.op.argument_names[:2])
    wide = (x for x in _items(dividend) if isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64))
    return not any(_holds(x, torch.iinfo(x.dtype).min) and _holds(divisor, -1) for x in wide)


def _result_size(evidence: Evidence) -> float:
    """The device has made a result of this size, so the host can. Before the call there is no bound."""
    result = evidence.outputs.get("output")
    return result.numel() if isinstance(result, Tensor) else torch.inf


@_guarding("bincount")
def _bins(given: Arguments, evidence: Evidence) -> bool:
    return _within(given["self"], 2 * _result_size(evidence) + _MAX_DEGREE)


@_guarding("repeat_interleave")
def _repeats(given: Arguments, evidence: Evidence) -> bool:
    repeats = torch.as_tensor(given["repeats"]).double()
    return bool((repeats >= 0).all() and repeats.sum() <= 2 * _result_size(evidence) + _MAX_DEGREE)


@_guarding(
    " ".join(
        f"special_{name}_polynomial_{letter}"
        for name, letters in (
            *(("chebyshev", "tuvw"), ("shifted_chebyshev", "tuvw"), ("hermite", ("h", "he"))),
            *(("laguerre", "l"), ("legendre", "p")),
        )
        for letter in letters
    )
)
def _degree(given: Arguments, evidence: Evidence) -> bool:
    """The kernel loops this many times."""
    return not bool((torch.as_tensor(given["n"]) > _MAX_DEGREE).any())
