"""Ops with more than one right answer: an index may point at any of several equal values."""

from typing import Any

import torch

from .._ops.evidence import Evidence

_POOLED_DIMS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
_ONLY_INDICES = ("argmax", "argmin")
_DISTINCT_INDICES = ("sort", "topk")
_VALUES_AND_INDICES = ("max", "min", "median", "nanmedian", "kthvalue", "mode", "cummax", "cummin")


def index_output(evidence: Evidence) -> str | None:
    """The name of the output that holds indices which may tie."""
    stem = evidence.op.stem
    if stem in _ONLY_INDICES:
        return "output"
    if stem in (*_VALUES_AND_INDICES, *_DISTINCT_INDICES, *_POOLED_DIMS):
        return None if evidence.arguments.get("stable") else "output[1]"
    return None


def settle_ties(evidence: Evidence, reference: dict[str, Any]) -> dict[str, Any]:
    """The reference's outputs, with the device's choice wherever that is just as right."""
    name = index_output(evidence)
    if name is None or name not in reference or name not in evidence.outputs:
        return reference
    chosen, expected = evidence.outputs[name], reference[name]
    source = evidence.arguments["self"]
    if chosen.shape != expected.shape or chosen.dtype != expected.dtype:
        if evidence.op.stem in _POOLED_DIMS and evidence.device != "cpu":
            # Ascend returns a bit mask in place of a pooling's indices.
            return {key: value for key, value in reference.items() if key != name}
        return reference
    if not source.dim() or torch.equal(chosen, expected):
        return reference

    dim = evidence.op.argument(evidence.arguments, "dim")
    if pooled := _POOLED_DIMS.get(evidence.op.stem):
        source, dim = source.flatten(-pooled), -1
    elif dim is None:
        source, dim = source.flatten(), 0
    rows = source.movedim(dim, -1)

    def as_rows(tensor: torch.Tensor) -> torch.Tensor:
        aligned = tensor.movedim(dim, -1) if tensor.dim() == source.dim() and not pooled else tensor
        return aligned.reshape(*rows.shape[:-1], -1)

    ours, theirs = as_rows(chosen), as_rows(expected)
    right = (ours >= 0) & (ours < rows.shape[-1])
    picked, wanted = rows.gather(-1, ours.clamp(0, rows.shape[-1] - 1)), rows.gather(-1, theirs)
    settled = dict(reference)
    if evidence.arguments.get("sorted") is False:
        # Any order will do: put the reference's values in the device's.
        wanted = wanted.sort(-1).values.gather(-1, picked.argsort(-1).argsort(-1))
        settled["output[0]"] = wanted.movedim(-1, dim).to(reference["output[0]"].dtype)
    right &= (picked == wanted) | (picked.isnan() & wanted.isnan())
    if evidence.op.stem in _DISTINCT_INDICES:
        right &= (ours.sort(-1).values.diff(dim=-1) != 0).all(-1, keepdim=True)
    elif evidence.op.stem.startswith("cum"):
        right &= ours <= torch.arange(ours.shape[-1])
    merged = torch.where(right, ours, theirs)
    aligned = merged.movedim(-1, dim) if expected.dim() == source.dim() and not pooled else merged
    return settled | {name: aligned.reshape(expected.shape)}
