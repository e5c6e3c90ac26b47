"""torch_npu's ops for mixtures of experts: choosing experts, moving tokens to them, and their matmuls."""

import itertools

import torch
from torch import Tensor

from ..._ops.arguments import Arguments
from ..._ops.evidence import Evidence
from .table import at_least_float32, by_name, devices_own, like_the_op, refuse_others, refuse_unless

_TIE = 2.0**-21
_SPLIT_ROWS, _SPLIT_DEPTH = 0, 2


def _top_k(scores: Tensor, k: int, evidence: Evidence) -> Tensor:
    """The best experts for each token: the device's choice, wherever that differs only among ties."""
    best, ours = scores.topk(k)
    theirs = devices_own(evidence, "output[1]", ours).clamp(0, scores.shape[-1] - 1)
    is_as_good = torch.isclose(scores.gather(-1, theirs), best, rtol=_TIE, atol=0).all(-1, keepdim=True)
    is_distinct = (theirs.sort().values.diff() != 0).all(-1, keepdim=True)
    return torch.where(is_as_good & is_distinct, theirs, ours)


@by_name("npu_moe_gating_top_k_softmax npu_moe_gating_top_k_softmax_v2")
def gating_top_k_softmax(given: Arguments, evidence: Evidence) -> tuple[Tensor | None, ...]:
    x, k, logits = given["x"], given["k"], at_least_float32(given["x"])
    chosen = _top_k(logits, k, evidence)
    everyones = logits.softmax(-1)
    weights = logits.gather(-1, chosen).softmax(-1) if given.get("renorm") else everyones.gather(-1, chosen)
    if given["finished"] is not None:
        chosen = chosen.masked_fill(given["finished"][..., None], x.shape[-1])
    if "output_softmax" in given:
        extra = everyones if given["output_softmax"] and not given["renorm"] else None
    else:
        extra = torch.arange(chosen.numel(), dtype=torch.int32).view(k, -1).T.reshape(chosen.shape)
    return weights.to(x.dtype), chosen.int(), extra


@by_name("npu_moe_gating_top_k")
def gating_top_k(given: Arguments, evidence: Evidence) -> tuple[Tensor | None, ...]:
    options = "x k bias k_group group_count group_select_mode renorm norm_type out_flag"
    refuse_others(given, evidence, f"{options} routed_scaling_factor eps")
    refuse_unless(given["norm_type"] in (0, 1), "a norm_type other than softmax and sigmoid")
    logits, is_sigmoid = at_least_float32(given["x"]), given["norm_type"] == 1
    norm = logits.sigmoid() if is_sigmoid else logits.softmax(-1)
    scores = norm if given["bias"] is None else norm + given["bias"]
    groups = scores.unflatten(-1, (given["group_count"], -1))
    ranking = groups.topk(1 + given["group_select_mode"]).values.sum(-1)
    # Of groups that tie, those that the device chose from come first.
    theirs = devices_own(evidence, "output[1]", scores.new_empty(len(scores), given["k"], dtype=torch.int64))
    used = (theirs // groups.shape[-1]).clamp(0, groups.shape[-2] - 1)
    ranking = ranking + torch.zeros_like(ranking).scatter(-1, used, _TIE) * ranking.abs()
    kept = ranking.topk(given["k_group"]).indices
    is_left_out = torch.ones_like(ranking, dtype=torch.bool).scatter(-1, kept, False)
    chosen = _top_k(groups.masked_fill(is_left_out[..., None], -torch.inf).flatten(-2), given["k"], evidence)
    weights = norm.gather(-1, chosen)
    if is_sigmoid or given["renorm"]:
        weights = weights / (weights.sum(-1, keepdim=True) + given["eps"])
    weights = weights * given["routed_scaling_factor"]
    return weights.to(given["x"].dtype), chosen.int(), norm if given["out_flag"] else None


@like_the_op("npu_moe_compute_expert_tokens")
def compute_expert_tokens(sorted_experts: Tensor, num_expert: int) -> Tensor:
    return (sorted_experts <= torch.arange(num_expert)[:, None]).sum(-1, dtype=sorted_experts.dtype)


@like_the_op("npu_moe_init_routing")
def init_routing(x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int) -> tuple[Tensor, ...]:
    experts, order = expert_idx.flatten().sort(stable=True)
    rows = row_idx.flatten()[order].long()
    active = min(active_num, len(x)) * expert_idx.shape[-1]
    return x[rows[:active] % len(x)], rows.argsort().int(), experts


@by_name("npu_moe_init_routing_v2")
def init_routing_v2(given: Arguments, evidence: Evidence) -> tuple[Tensor | None, ...]:
    options = """x expert_idx active_num expert_capacity expert_num expert_tokens_num_type
        expert_tokens_num_flag active_expert_range row_idx_type"""
    refuse_others(given, evidence, options)
    x, experts, kind = given["x"], given["expert_idx"].flatten(), given["expert_tokens_num_type"]
    refuse_unless(not 0 < given["active_num"] < len(experts), "an active_num that drops tokens")
    first, end = given["active_expert_range"] or (0, given["expert_num"])
    is_active = (experts >= first) & (experts < end)
    order = experts.masked_fill(~is_active, end).argsort(stable=True)
    active = order[: int(is_active.sum())]
    expanded = devices_own(evidence, "output[0]", x.new_empty(len(experts), x.shape[-1]))
    expanded[: len(active)] = x[active // given["expert_idx"].shape[-1]]
    rows = order.argsort().masked_fill(~is_active, -1)
    if given["row_idx_type"]:
        rows = devices_own(evidence, "output[1]", order)
        rows[: len(active)] = active
    counts = (experts == torch.arange(first, end)[:, None]).sum(-1)
    has_counts = given["expert_tokens_num_flag"] and kind in (0, 1)
    return expanded, rows.int(), (counts if kind else counts.cumsum(0)) if has_counts else None


@by_name("npu_moe_finalize_routing")
def finalize_routing(given: Arguments, evidence: Evidence) -> Tensor:
    mode, scales, rows = given["drop_pad_mode"] or 0, given["scales"], given["expanded_permuted_rows"]
    refuse_unless(mode in (0, 2), "a drop_pad_mode that drops tokens")
    k = given.get("k") or 1 if scales is None else scales.shape[-1]
    places = given["expanded_src_to_dst_row"].long()
    places = places.view(-1, k) if mode else places.view(k, -1).T
    terms = at_least_float32(rows)[places]
    if given["bias"] is not None:
        terms += given["bias"][given["export_for_source_row"].long()]
    terms = terms.masked_fill(places[..., None] < 0, 0)
    total = (terms if scales is None else terms * scales[..., None]).sum(1)
    skips = (given[name] for name in ("skip1", "skip2") if given[name] is not None)
    return total.add_(sum(skips)).to(rows.dtype)


@by_name("npu_moe_token_permute")
def token_permute(given: Arguments, evidence: Evidence) -> tuple[Tensor, Tensor]:
    refuse_others(given, evidence, "tokens indices num_out_tokens")
    tokens, order = given["tokens"], given["indices"].flatten().argsort(stable=True)
    kept = order[: given["num_out_tokens"] or None]
    return tokens[kept // max(len(order) // max(len(tokens), 1), 1)], order.argsort().int()


def _gathered(rows: Tensor, places: Tensor, k: int) -> Tensor:
    """As [tokens, k, features]. A token that was dropped has a place beyond the last row, and is zero."""
    padded = torch.cat((at_least_float32(rows), rows.new_zeros(1, rows.shape[-1])))
    return padded[places.long().clamp(max=len(rows))].view(-1, k, rows.shape[-1])


@by_name("npu_moe_token_permute_grad npu_moe_token_permute_grad_v2")
def token_permute_grad(given: Arguments, evidence: Evidence) -> Tensor:
    refuse_unless(not given["padded_mode"], "padded_mode")
    grad, places = given["grad_permuted_tokens"], given["sorted_indices"]
    k = given.get("num_topK") or len(places) // len(given["tokens"])
    return _gathered(grad, places, k).sum(1).to(grad.dtype)


@by_name("npu_moe_token_unpermute _npu_moe_token_unpermute")
def token_unpermute(given: Arguments, evidence: Evidence) -> Tensor | tuple[Tensor]:
    refuse_others(given, evidence, "permuted_tokens sorted_indices probs")
    rows, probs = given["permuted_tokens"], given["probs"]
    terms = _gathered(rows, given["sorted_indices"], 1 if probs is None else probs.shape[-1])
    total = (terms if probs is None else terms * probs[..., None]).sum(1).to(rows.dtype)
    return (total,) if evidence.op.bare_name.startswith("_") else total


@by_name("npu_moe_token_unpermute_grad npu_moe_token_unpermute_grad_v2")
def token_unpermute_grad(given: Arguments, evidence: Evidence) -> tuple[Tensor, Tensor | None]:
    refuse_unless(not given["padded_mode"], "padded_mode")
    grad, places, probs = given["grad_unpermuted_tokens"], given["sorted_indices"].long(), given["probs"]
    count = given.get("permuted_tokens_size_0") or len(given["permuted_tokens"])
    spread = grad if probs is None else (grad[:, None] * probs[..., None]).flatten(0, 1)
    grad_rows = grad.new_zeros(count, grad.shape[-1])
    grad_rows[places[places < count]] = spread[places < count].to(grad.dtype)
    if probs is None:
        return grad_rows, None
    terms = _gathered(given["permuted_tokens"], places, probs.shape[-1])
    return grad_rows, (terms * grad[:, None]).sum(-1).to(probs.dtype)


@by_name("npu_grouped_matmul")
def grouped_matmul(given: Arguments, evidence: Evidence) -> list[Tensor]:
    options = "x weight bias group_list split_item group_type group_list_type tuning_config"
    refuse_others(given, evidence, options)
    xs, weights, groups = given["x"], given["weight"], given["group_list"]
    refuse_unless(all(side.is_floating_point() for side in (*xs, *weights)), "quantised tensors")
    refuse_unless(given["group_list_type"] in (None, 0, 1), "a sparse group_list")
    sizes = groups.tolist() if isinstance(groups, Tensor) else groups or []
    spans = list(
        itertools.pairwise([0, *(itertools.accumulate(sizes) if given["group_list_type"] else sizes)])
    )
    if given["group_type"] == _SPLIT_DEPTH:
        refuse_unless(len(xs) == len(weights) == 1 and not given["bias"], "several tensors split in depth")
        return [torch.stack([xs[0][:, start:end] @ weights[0][start:end] for start, end in spans])]
    weights = weights[0] if weights[0].dim() == 3 else weights
    biases = given["bias"] or [None] * len(weights)
    biases = biases[0] if len(biases) == 1 and given["bias"] and biases[0].dim() == 2 else biases
    is_one_input = len(xs) == 1 and bool(spans)
    products = [
        (x @ weight if bias is None else at_least_float32(x) @ at_least_float32(weight) + bias).to(x.dtype)
        for x, weight, bias in zip(
            [xs[0][start:end] for start, end in spans] if is_one_input else xs, weights, biases, strict=True
        )
    ]
    if given["split_item"] not in (2, 3):
        return products
    # Rows beyond the last group are not computed.
    joined = torch.cat(products)
    result = devices_own(evidence, "output[0]", joined.new_empty(sum(map(len, xs)), joined.shape[-1]))
    result[: len(joined)] = joined
    return [result]
