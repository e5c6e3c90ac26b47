"""Decompositions of the two ops that torch's transformer modules call in eval mode.

Each is a whole layer in one call, which would leave us nothing to fuse.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

_KEY_PADDING = 1  # the `mask_type` of a mask by batch and key


def multi_head_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _embed_dim: int,
    heads: int,
    qkv_weight: torch.Tensor,
    qkv_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if not query.is_cpu or query.is_nested or 0 in query.shape:
        return NotImplemented
    projections = map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in projections)
    scores = q @ k.mT * q.size(-1) ** -0.5
    if mask is not None:
        # The op hides a key wherever the mask is not zero, even if the mask holds floats.
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING and mask.dim() == 2 else mask
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    return result, weights.mean(1) if average_attn_weights else weights


def encoder_layer(
    x: torch.Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: torch.Tensor,
    qkv_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: torch.Tensor,
    norm_bias_1: torch.Tensor,
    norm_weight_2: torch.Tensor,
    norm_bias_2: torch.Tensor,
    up_weight: torch.Tensor,
    up_bias: torch.Tensor,
    down_weight: torch.Tensor,
    down_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    mask_type: int | None = None,
) -> Any:
    if not x.is_cpu or x.is_nested or 0 in x.shape:
        return NotImplemented

    def attend(x: torch.Tensor) -> Any:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, embed_dim, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        return F.linear(
            (F.gelu if use_gelu else F.relu)(F.linear(x, up_weight, up_bias)), down_weight, down_bias
        )

    for block, weight, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = block(F.layer_norm(x, [embed_dim], weight, bias, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, [embed_dim], weight, bias, eps)
    return x


WHOLE_LAYERS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._native_multi_head_attention.default: multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: encoder_layer,
}
