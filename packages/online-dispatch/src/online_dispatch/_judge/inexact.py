"""The ops that are inexact by design, each with its bound. docs/online-dispatch-verdicts.md lists them.

Such an op may be about as far off as PyTorch's CPU kernel is in the same dtype, but never beyond its bound,
since that kernel may be the one under test. No other op is excused in this way.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from .._ops.arguments import map_tensors, with_tensors
from .._ops.evidence import Evidence, Uncheckable
from .._ops.kinds import names
from .._ops.tensors import Array, as_tensor, flat_values, is_inexact
from .expectation import Expectation
from .metrics import format_of

_PEER_FACTOR = 4
_EXPONENTIAL = names("""
    soft_margin_loss soft_margin_loss_backward softplus softplus_backward mish mish_backward sinh cosh tan
    elu_backward i0 special_i1 prod cumprod
""")


class _Case(NamedTuple):
    expected: Expectation
    name: str
    magnitude: Array
    """Of the reference."""
    error: Array
    eps: float
    """That of the call's coarsest dtype."""

    @property
    def largest(self) -> float:
        return float(self.magnitude.max())

    def argument(self, name: str) -> Any:
        return self.expected.op.argument(self.expected.evidence.arguments, name)


def _running_sum(case: _Case, count: Any) -> Any:
    """Each addition may lose half an eps of the sum so far."""
    *_, terms = case.expected.sensitivity.estimates(case.name)
    return np.minimum(case.eps * np.maximum(count - 1, 0) / 2, 1) * (case.magnitude + 2 * terms)


def _scattered(case: _Case) -> Any:
    """With ones for values, each result is the number of its terms."""
    evidence = case.expected.evidence
    ones = map_tensors(evidence.tensors, lambda _, x: torch.ones_like(x) if is_inexact(x.dtype) else x)
    counting = dataclasses.replace(evidence, arguments=with_tensors(evidence.arguments, ones), tensors=ones)
    return _running_sum(case, np.abs(flat_values(as_tensor(case.expected.rerun(counting)[case.name]))))


def _spread(case: _Case) -> Any:
    """Each element of the first argument goes to the corners of a cell."""
    grad = next(iter(case.expected.evidence.tensors.values()))
    corners = (4 if "cubic" in case.expected.op.stem else 2) ** max(grad.dim() - 2, 1)
    return _running_sum(case, corners * max(grad.numel() / case.magnitude.size, 1)) + _few_eps(case)


def _over_the_batch(case: _Case) -> Any:
    """The gradients of a weight and a bias. That of a convolution's input sums over the filter's pixels."""
    grad = next(iter(case.expected.evidence.tensors.values()))
    if case.name == "output[0]":
        pixels = case.argument("weight")[0, 0].numel() if case.expected.op.is_convolution else 0
        return _running_sum(case, 2 * math.sqrt(pixels))
    channels = grad.shape[1] if case.expected.op.is_convolution else case.magnitude.size
    return _running_sum(case, grad.numel() / channels)


def _few_eps(case: _Case) -> Any:
    return 4 * case.eps * case.largest


def _sampled(case: _Case) -> Any:
    """A coordinate is rounded to the dtype, and may then fall in the next cell."""
    shift = 8 * case.eps * max(case.argument("input").shape[2:])
    smooth = min(shift, 2) * case.largest
    has_few_jumps = np.count_nonzero(case.error > smooth) <= 8 + shift * case.error.size
    return np.inf if has_few_jumps and case.error.size > 16 else smooth


def _has_subnormal_terms(case: _Case) -> Any:
    """Where the kernel's first product keeps only a few bits."""
    terms = case.argument("tensor1")
    if not isinstance(terms, torch.Tensor) or terms.numel() != case.magnitude.size:
        return 0.0
    return np.abs(flat_values(terms)) < format_of(terms.dtype).smallest_normal


def _lone_value(case: _Case) -> Any:
    """The kernel subtracts the scaled mean from the scaled value, and no nudge parts those two."""
    if math.prod(case.argument("normalized_shape")) > 1:
        return 0.0
    return 2.0**-16 * np.abs(flat_values(case.argument("input"))).max() / math.sqrt(case.argument("eps") or 1)


def _quotient(case: _Case) -> Any:
    return float(case.expected.op.stem == "floor_divide" or bool(case.argument("rounding_mode")))


SUMMING_IN_THE_DTYPE: dict[str, Callable[[_Case], Any]] = {
    **dict.fromkeys(
        names("""
            index_put _index_put_impl index_add put scatter scatter_add scatter_reduce
            embedding_dense_backward unfold_backward col2im
            max_pool2d_with_indices_backward max_pool3d_with_indices_backward
        """),
        _scattered,
    ),
    **dict.fromkeys(
        names("""
            upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
            upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward
            upsample_trilinear3d_backward avg_pool2d_backward avg_pool3d_backward replication_pad1d_backward
            replication_pad2d_backward replication_pad3d_backward _adaptive_avg_pool3d
            _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
        """),
        _spread,
    ),
    **dict.fromkeys(
        names("_embedding_bag _embedding_bag_forward_only _embedding_bag_backward"),
        lambda case: _running_sum(case, case.argument("indices").numel()),
    ),
    **dict.fromkeys(names("native_layer_norm_backward convolution_backward"), _over_the_batch),
}
BOUNDS: dict[str, Callable[[_Case], Any]] = {
    **SUMMING_IN_THE_DTYPE,
    **dict.fromkeys(
        names("""
            linspace upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
            soft_margin_loss soft_margin_loss_backward
        """),
        _few_eps,
    ),
    **dict.fromkeys(names("_log_softmax logit binary_cross_entropy"), lambda case: 2 * case.eps),
    **dict.fromkeys(
        names("grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward"), _sampled
    ),
    **dict.fromkeys(names("div floor_divide"), _quotient),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda case: case.eps * case.largest,
    "native_layer_norm": _lone_value,
    "binary_cross_entropy_with_logits": lambda case: 2 * case.eps * float(case.argument("self").abs().max()),
    "polygamma": lambda case: 32 * case.eps * case.magnitude,
    "erf": lambda case: 2.0**-21,
    "addcdiv": lambda case: case.magnitude * _has_subnormal_terms(case),
    "round": lambda case: 10.0 ** -case.argument("decimals") if case.argument("decimals") else 0.0,
    "histc": lambda case: 2 + 4 * case.eps * case.argument("self").numel(),
    "_ctc_loss_backward": lambda case: 2**14 * case.eps * case.largest,
    "hardsigmoid_backward": lambda case: 2.0**-23 * case.magnitude,
}


def excused_error(
    expected: Expectation, name: str, actual: torch.Tensor, best: Array, error: Array
) -> Array | None:
    """What each element may be off by beyond its tolerance, if the op is one of these."""
    bound = BOUNDS.get(expected.op.stem)
    peer = expected.peer_values(name, actual) if bound else None
    if bound is None or peer is None:
        return None
    dtypes = {actual.dtype, *(tensor.dtype for tensor in expected.evidence.tensors.values())}
    eps = max(format_of(dtype).eps for dtype in dtypes if is_inexact(dtype))
    # Another order of summation puts the same errors in other places.
    peers_error = _PEER_FACTOR * np.nan_to_num(np.abs(peer - best), posinf=0.0).max()
    try:
        excused: Array = np.minimum(bound(_Case(expected, name, np.abs(best), error, eps)), peers_error)
    except Uncheckable:
        return None
    return excused


def may_overflow_midway(evidence: Evidence) -> bool:
    """Whether the inputs are so large, or so small, that a square or an exponential leaves their range."""
    for tensor in evidence.tensors.values():
        if is_inexact(tensor.dtype) and tensor.numel():
            # Most kernels compute half precision in float32.
            is_widened = tensor.dtype is torch.float16 and not evidence.op.stem.startswith("soft_margin")
            form, values = format_of(torch.float32 if is_widened else tensor.dtype), flat_values(tensor)
            # The lowest number is a mask, which no kernel squares.
            sizes = np.abs(values[np.isfinite(values) & (values != 0) & (values > -form.largest / 2)])
            if sizes.size:
                high, low = float(sizes.max()), float(sizes.min())
                is_exponent = evidence.op.stem in _EXPONENTIAL and high > math.log(form.largest) / 2
                if is_exponent or high * high * sizes.size > form.largest or low * low < form.smallest_normal:
                    return True
    return False
