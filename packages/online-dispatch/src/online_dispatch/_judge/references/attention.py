"""torch_npu's fused attention, for training and for inference. One head at a time, to bound the memory."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._ops.arguments import Arguments
from ..._ops.evidence import Evidence, Uncheckable
from .table import at_least_float32, by_name, devices_own, refuse_others, refuse_unless

_LEFT_UP_CAUSAL, _RIGHT_DOWN_CAUSAL, _BAND, _COMPRESSED_PREFIX = 2, 3, 4, 6
_ZEROES_EMPTY_ROWS = 2
_TRAINING_OPTIONS = """query key value head_num input_layout pse atten_mask keep_prob pre_tockens next_tockens
    inner_precise prefix actual_seq_qlen actual_seq_kvlen sparse_mode gen_mask_parallel sync softmax_layout
    seed offset pse_type"""
_INFERENCE_OPTIONS = """query key value pse_shift atten_mask actual_seq_lengths actual_seq_lengths_kv
    block_table num_heads scale pre_tokens next_tokens input_layout num_key_value_heads sparse_mode
    inner_precise block_size softmax_lse_flag"""
# What the ops that end in `_v2` call the options of the others.
_TRAINING_NAMES = {"pre_tokens": "pre_tockens", "next_tokens": "next_tockens"}
_INFERENCE_NAMES = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "return_softmax_lse": "softmax_lse_flag",
}


def _renamed(given: Arguments, names: dict[str, str]) -> Arguments:
    return {names.get(name, name): value for name, value in given.items()}


def _numbers(lengths: Tensor | Sequence[int] | None) -> list[int]:
    return lengths.tolist() if isinstance(lengths, Tensor) else list(lengths or ())


def _sequences(x: Tensor, layout: str, heads: int, lengths: Sequence[int]) -> list[Tensor]:
    """A view of each sequence, as [heads, tokens, features]. In TND the lengths are cumulative."""
    if layout == "TND":
        return [x[start:end].transpose(0, 1) for start, end in itertools.pairwise([0, *lengths])]
    refuse_unless(layout in ("BSH", "SBH", "BSND", "BNSD"), f"the layout {layout}")
    x = x.unflatten(-1, (heads, -1)) if "H" in layout else x
    axes = layout.replace("H", "ND")
    batch = x.permute([axes.index(axis) for axis in "BNSD"])
    lengths = list(lengths or [batch.shape[2]])
    lengths *= len(batch) if len(lengths) == 1 else 1
    return [item[:, :length] for item, length in zip(batch, lengths, strict=False)]


def _of_head(x: Tensor, item: int, head: int, rows: int, columns: int) -> Tensor:
    """From a mask or a bias whose batch and head axes may be missing or broadcast."""
    x = x[:, None] if x.dim() == 3 else x[None, None] if x.dim() == 2 else x
    return x[item % x.shape[0], head % x.shape[1], :rows, :columns]


@dataclass
class _Scores:
    """How a head's queries and keys become its probabilities."""

    scale: float
    bias: Tensor | None
    mask: Tensor | None
    sparse_mode: int
    before: int
    after: int
    prefix: Sequence[int] = ()

    def _hidden(self, item: int, head: int, rows: int, columns: int) -> Tensor:
        if self.mask is None:
            return torch.zeros(rows, columns, dtype=torch.bool)
        refuse_unless(self.sparse_mode <= _COMPRESSED_PREFIX, f"sparse_mode={self.sparse_mode}")
        # In these modes the mask is a fixed triangle, from which the kernel cuts what the mode describes.
        if self.sparse_mode not in (_LEFT_UP_CAUSAL, _RIGHT_DOWN_CAUSAL, _BAND, _COMPRESSED_PREFIX):
            return _of_head(self.mask, item, head, rows, columns).bool().expand(rows, columns)
        ahead = torch.arange(columns) - torch.arange(rows)[:, None]
        if self.sparse_mode != _LEFT_UP_CAUSAL:
            ahead -= columns - rows
        if self.sparse_mode == _BAND:
            return (ahead > self.after) | (ahead < -self.before)
        seen_by_all = self.prefix[item] if self.sparse_mode == _COMPRESSED_PREFIX else 0
        return (ahead > 0) & (torch.arange(columns) >= seen_by_all)

    def probabilities(self, item: int, head: int, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """And which rows see no key at all. Theirs are zero."""
        scores = at_least_float32(query) @ at_least_float32(key).T * self.scale
        if self.bias is not None:
            scores += _of_head(self.bias, item, head, *scores.shape)
        hidden = self._hidden(item, head, *scores.shape)
        is_empty = hidden.all(-1, keepdim=True)
        return scores.masked_fill_(hidden, -torch.inf).softmax(-1).masked_fill_(is_empty, 0), is_empty


def _heads(queries: list[Tensor], keys: list[Tensor]) -> Iterator[tuple[int, int, int]]:
    """Each sequence and query head, with the head of keys and values that it shares."""
    for item, (query, key) in enumerate(zip(queries, keys, strict=True)):
        yield from ((item, head, head // (len(query) // len(key))) for head in range(len(query)))


def _attend(scores: _Scores, *sides: list[Tensor]) -> None:
    queries, keys, values, results = sides
    for item, head, shared in _heads(queries, keys):
        weights, is_empty = scores.probabilities(item, head, queries[item][head], keys[item][shared])
        result = results[item][head]
        # What a row that sees no key holds is up to the kernel.
        result.copy_(torch.where(is_empty, result, weights @ values[item][shared].to(weights.dtype)))


def _result_like(evidence: Evidence, query: Tensor, features: int) -> Tensor:
    return devices_own(evidence, "output[0]", query.new_empty(*query.shape[:-1], features))


class _Training:
    def __init__(self, given: Arguments, scale: float) -> None:
        if given["keep_prob"] != 1:
            raise Uncheckable("mixes random numbers into its arithmetic")
        self._layout, self._heads = given["input_layout"].upper(), given["head_num"]
        self._lengths = [_numbers(given.get(name)) for name in ("actual_seq_qlen", "actual_seq_kvlen")]
        refuse_unless(self._layout == "TND" or not any(self._lengths), "lengths outside the layout TND")
        self.key_heads = self._heads * given["key"].shape[-1] // given["query"].shape[-1]
        bias, bias_kind = given["pse"], given.get("pse_type", 1)
        refuse_unless(bias is None or bias_kind in (0, 1), "a `pse` that the kernel generates")
        refuse_unless(bias is None or self._layout != "TND", "`pse` in the layout TND")
        self.scores = _Scores(
            *(
                scale,
                bias * scale if bias is not None and bias_kind else bias,
                given["atten_mask"],
                given["sparse_mode"],
            ),
            *(given["pre_tockens"], given["next_tockens"], _numbers(given["prefix"])),
        )

    def like_queries(self, *tensors: Tensor) -> list[list[Tensor]]:
        return [_sequences(x, self._layout, self._heads, self._lengths[0]) for x in tensors]

    def like_keys(self, *tensors: Tensor) -> list[list[Tensor]]:
        return [_sequences(x, self._layout, self.key_heads, self._lengths[1]) for x in tensors]


@by_name("npu_fusion_attention npu_fusion_attention_v2 npu_fusion_attention_v3")
def fusion_attention(given: Arguments, evidence: Evidence) -> tuple[Tensor]:
    given = _renamed(given, _TRAINING_NAMES)
    call = _Training(given, given["scale"])
    refuse_others(given, evidence, f"scale {_TRAINING_OPTIONS}")
    query, key, value = given["query"], given["key"], given["value"]
    result = _result_like(evidence, query, query.shape[-1] * value.shape[-1] // key.shape[-1])
    queries, results = call.like_queries(query, result)
    _attend(call.scores, queries, *call.like_keys(key, value), results)
    return (result,)


@by_name("npu_fusion_attention_grad npu_fusion_attention_grad_v2 npu_fusion_attention_grad_v3")
def fusion_attention_grad(given: Arguments, evidence: Evidence) -> tuple[Tensor, ...]:
    given = _renamed(given, _TRAINING_NAMES)
    call = _Training(given, given["scale_value"])
    saved = "dy scale_value softmax_max softmax_sum softmax_in attention_in numels"
    refuse_others(given, evidence, f"{saved} {_TRAINING_OPTIONS}")
    query, key, value, grad, result = (
        at_least_float32(given[name]) for name in ("query", "key", "value", "dy", "attention_in")
    )
    found = [x.new_zeros(x.shape) for x in (query, key, value)]
    queries, grads, results, query_grads = call.like_queries(query, grad, result, found[0])
    keys, values, key_grads, value_grads = call.like_keys(key, value, *found[1:])
    for item, head, shared in _heads(queries, keys):
        q, k, v, dy = queries[item][head], keys[item][shared], values[item][shared], grads[item][head]
        weights, is_empty = call.scores.probabilities(item, head, q, k)
        if given["inner_precise"] != _ZEROES_EMPTY_ROWS and (is_empty & (dy != 0)).any():
            raise Uncheckable("has a gradient for a row that its mask hides whole")
        slopes = weights * (dy @ v.T - (dy * results[item][head]).sum(-1, keepdim=True)) * call.scores.scale
        query_grads[item][head] = slopes @ k
        key_grads[item][shared] += slopes.T @ q
        value_grads[item][shared] += weights.T @ dy
    return tuple(x.to(given["query"].dtype) for x in found)


def _paged(cache: Tensor, table: Tensor, heads: int, lengths: list[int]) -> list[Tensor]:
    refuse_unless(cache.dim() in (3, 4), "a cache in a private format")
    blocks = cache.unflatten(-1, (heads, -1)) if cache.dim() == 3 else cache.transpose(1, 2)
    size = blocks.shape[1]
    return [
        blocks[row[: -(-length // size)].long()].flatten(0, 1)[:length].transpose(0, 1)
        for row, length in zip(table, lengths * (len(table) if len(lengths) == 1 else 1), strict=False)
    ]


@by_name("npu_fused_infer_attention_score npu_fused_infer_attention_score_v2")
def fused_infer_attention_score(given: Arguments, evidence: Evidence) -> tuple[Tensor]:
    given = _renamed(given, _INFERENCE_NAMES)
    refuse_others(given, evidence, _INFERENCE_OPTIONS)
    query, mask, table = given["query"], given["atten_mask"], given["block_table"]
    refuse_unless(query.is_floating_point() and given["key"].is_floating_point(), "quantised tensors")
    layout, _, result_layout = given["input_layout"].partition("_")
    heads, key_heads = given["num_heads"], given["num_key_value_heads"] or given["num_heads"]
    lengths, key_lengths = _numbers(given["actual_seq_lengths"]), _numbers(given["actual_seq_lengths_kv"])
    sparse_mode = given["sparse_mode"]
    if layout != "TND" and _sequences(query, layout, heads, ())[0].shape[1] == 1:
        # With one token to decode, the mask is a row for each sequence, and the other options are ignored.
        lengths, sparse_mode = [], 0
        mask = None if mask is None else mask.reshape(len(mask), -1, 1, mask.shape[-1])
    keys, values = (
        _sequences(x, layout, key_heads, key_lengths)
        if table is None
        else _paged(x, table, key_heads, key_lengths)
        for x in (given["key"], given["value"])
    )
    refuse_unless(not result_layout or given["input_layout"] == "BNSD_BSND", "that layout of the result")
    shaped = query.transpose(1, 2) if result_layout else query
    result = _result_like(evidence, shaped, values[0].shape[-1] * (heads if "H" in layout else 1))
    scores = _Scores(
        given["scale"], given["pse_shift"], mask, sparse_mode, given["pre_tokens"], given["next_tokens"]
    )
    results = _sequences(result, result_layout or layout, heads, lengths)
    _attend(scores, _sequences(query, layout, heads, lengths), keys, values, results)
    return (result,)
