"""What Ascend's kernels compute, for test_online_dispatch.py: plain formulas, and autograd for each backward.

They share no code with online-dispatch's references.
"""

import concurrent.futures

import numpy as np
import torch
import torch.nn.functional as F
import torch_npu

aten = torch.ops.aten
KERNELS = {}
# Its thread starts now, before any checker, and so is not checked.
POOL = concurrent.futures.ThreadPoolExecutor(1)
POOL.submit(int).result()


def kernel(names):
    return lambda function: KERNELS.update(dict.fromkeys(names.split(), function)) or function


def plain(names, function):
    kernel(names)(lambda real, *args, **kwargs: function(*args, **kwargs))


def vjp(function, inputs, *grads):
    """On another thread, because autograd is off inside a dispatch mode."""

    def work():
        leaves = [x.clone().requires_grad_() for x in inputs]
        results = function(*leaves)
        pairs = zip(results if isinstance(results, tuple) else [results], grads, strict=False)
        total = sum((y * grad.reshape(y.shape)).sum() for y, grad in pairs if grad is not None)
        return torch.autograd.grad(total, leaves, materialize_grads=True)

    return POOL.submit(work).result()


def test_vjp_is_the_gradient():
    assert vjp(lambda x: x * x, [torch.tensor([3.0])], torch.tensor([2.0]))[0].item() == 12


# ATen's ops, with Ascend's saved tensors


def is_950():
    return torch_npu.npu.get_device_name().startswith("Ascend950")


@kernel("native_batch_norm")
def batch_norm(real, x, *args):
    result, mean, invstd = aten.native_batch_norm(x, *args)
    if not args[4]:
        return result, None, None
    return result, mean, invstd if is_950() else invstd**-2 - args[-1]


@kernel("native_batch_norm_backward")
def batch_norm_backward(real, grad, x, weight, mean, variance, saved_mean, saved, train, eps, mask):
    statistics = (None, None) if train else (mean, variance)
    return vjp(lambda x, *wb: F.batch_norm(x, *statistics, *wb, train, eps=eps), [x, weight, weight], grad)


@kernel("matmul_backward")
def matmul_backward(real, grad, a, b, mask):
    def as_large_as(operand, result):
        is_larger = result is not None and result.numel() > operand.numel()
        return operand.expand(result.shape) if is_larger else operand

    return vjp(torch.matmul, [as_large_as(a, real[0]), as_large_as(b, real[1])], grad)


@kernel("native_dropout")
def dropout(real, x, p, train):
    bits = torch.rand(real[1].numel() * 8) > p
    return x * bits[: x.numel()].view(x.shape) / (1 - p), torch.tensor(np.packbits(bits, bitorder="little"))


@kernel("native_dropout_backward")
def dropout_backward(real, grad, mask, scale):
    bits = (mask[:, None] >> torch.arange(8)) & 1
    return grad * bits.flatten()[: grad.numel()].view(grad.shape) * scale


for dims, pool in ((2, F.max_pool2d), (3, F.max_pool3d)):
    kernel(f"max_pool{dims}d_with_indices")(lambda real, *args, pool=pool: (pool(*args), None))

    @kernel(f"max_pool{dims}d_with_indices_backward")
    def max_pool_backward(real, grad, x, size, stride, padding, dilation, ceil_mode, indices, pool=pool):
        # A slope too gentle to reorder anything: of equal maxima, the last wins.
        slope = torch.arange(x.numel()).view(x.shape).double() * 1e-13
        return vjp(lambda x: pool(x + slope, size, stride or size, padding, dilation, ceil_mode), [x], grad)


plain("adaptive_max_pool3d_backward", lambda grad, x, i: aten.adaptive_max_pool3d_backward(grad, x, i.long()))
plain("log_sigmoid_forward", lambda x: (F.logsigmoid(x), None))
plain("log_sigmoid_backward", lambda grad, x, buffer: vjp(F.logsigmoid, [x], grad))
plain("native_layer_norm_backward", lambda *args: aten.native_layer_norm_backward(*args))
for position, name in enumerate(("kl_div_backward", "kl_div_target_backward")):
    plain(
        name,
        lambda grad, x, t, *args, position=position, **kwargs: vjp(
            lambda *both: aten.kl_div(*both, *args, **kwargs), [x, t], grad
        )[position],
    )
plain("l1_loss_backward", lambda grad, x, t, how: vjp(lambda x: aten.l1_loss(x, t, how), [x], grad))
plain(
    "npu_binary_cross_entropy_with_logits_backward",
    lambda grad, x, *rest: vjp(lambda x: aten.binary_cross_entropy_with_logits(x, *rest), [x], grad),
)
plain(
    "repeat_interleave_backward_int repeat_interleave_backward_tensor",
    lambda grad, x, *rest: vjp(lambda x: x.repeat_interleave(*rest), [x], grad),
)
plain("npu_dtype_cast npu_dtype_cast_backward _npu_dtype_cast _npu_dtype_cast_backward", lambda x, *_: x)
plain("npu_format_cast _npu_format_cast", lambda x, *_, **__: x)

# RNNs


def rnn(function, x, states, params, options, batch_first=False, batch_sizes=None):
    return function(x, states, params, *options, batch_first)


plain("_lstm_npu", lambda x, hx, params, *options, **more: rnn(torch.lstm, x, hx, params, options, **more))
plain("_gru_npu", lambda x, hx, params, *options, **more: rnn(torch.gru, x, hx, params, options, **more))


@kernel("_lstm_npu_backward")
def lstm_backward(real, dy, dh, dc, x, hx, params, *rest, **more):
    function = lambda x, h, c, *params: rnn(torch.lstm, x, [h, c], params, rest[7:], **more)  # noqa: E731
    return vjp(function, [x, *hx, *params], dy, dh, dc)


@kernel("_gru_npu_backward")
def gru_backward(real, dy, dh, x, hx, params, *rest, **more):
    return vjp(lambda x, h, *params: rnn(torch.gru, x, h, params, rest[5:], **more), [x, hx, *params], dy, dh)


def dynamic_rnn(x, weight, bias, h, c):
    states = [(h[0], c[0])]
    for step in x:
        states.append(
            torch.lstm_cell(step, states[-1], weight[: x.shape[-1]].T, weight[x.shape[-1] :].T, bias)
        )
    hs, cs = map(torch.stack, zip(*states[1:], strict=True))
    return hs, hs, cs


plain("npu_lstm", lambda x, weight, bias, mask, h, c, *_: dynamic_rnn(x, weight, bias, h, c))
plain("npu_lstm_backward", lambda dy, dh, dc, *rest: vjp(dynamic_rnn, rest[:5], dy, dh, dc))

# Attention


def named(name, args, kwargs):
    schema = getattr(torch.ops.npu, name).default._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def attend(q, k, v, mask, mode, scale, bias=None, before=0, after=0):
    """On [..., heads, tokens, features]."""
    rows, columns = q.shape[-2], k.shape[-2]
    seen, offset = torch.ones(rows, columns, dtype=torch.bool), columns - rows
    if mask is not None:
        by_mode = {2: seen.tril(), 3: seen.tril(offset), 4: seen.tril(offset + after).triu(offset - before)}
        seen = by_mode.get(mode, ~mask)
    additive = torch.where(seen, 0.0, -torch.inf) + (0 if bias is None else bias)
    return F.scaled_dot_product_attention(q, k, v, additive, scale=scale, enable_gqa=True)


def in_layout(layout, size, function, q, k, v, q_ends, k_ends):
    if layout == "TND":
        parts = (x.tensor_split(list(ends)[:-1]) for x, ends in ((q, q_ends), (k, k_ends), (v, k_ends)))
        each = (function(*(x.transpose(0, 1) for x in three)) for three in zip(*parts, strict=True))
        return torch.cat([x.transpose(0, 1) for x in each])
    order = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}[layout]
    result = function(*(x.view(*x.shape[:2], -1, size).permute(order) for x in (q, k, v)))
    return result.permute(*np.argsort(order)).reshape(q.shape)


def training_attention(a, q, k, v):
    scale, layout = a.get("scale") or a["scale_value"], a["input_layout"]
    options = (
        a["atten_mask"],
        a["sparse_mode"],
        scale,
        None if a["pse"] is None else a["pse"] * scale ** a.get("pse_type", 1),
    )
    band = [a.get(f"{side}_tokens", a.get(f"{side}_tockens")) for side in ("pre", "next")]
    size = q.shape[-1] // (a["head_num"] if "H" in layout else 1)
    function = lambda *qkv: attend(*qkv, *options, *band)  # noqa: E731
    return in_layout(layout, size, function, q, k, v, a["actual_seq_qlen"], a["actual_seq_kvlen"])


for suffix in ("", "_v2", "_v3"):

    @kernel(f"npu_fusion_attention{suffix}")
    def fusion_attention(real, *args, name=f"npu_fusion_attention{suffix}", **kwargs):
        return training_attention(named(name, args, kwargs), *args[:3])

    @kernel(f"npu_fusion_attention_grad{suffix}")
    def fusion_attention_grad(real, *args, name=f"npu_fusion_attention_grad{suffix}", **kwargs):
        return vjp(lambda *qkv: training_attention(named(name, args, kwargs), *qkv), args[:3], args[3])


@kernel("npu_fused_infer_attention_score")
def infer_attention(real, q, k, v, **kwargs):
    a = named("npu_fused_infer_attention_score", (), kwargs)
    layout, mask, lengths = a["input_layout"], a["atten_mask"], a["actual_seq_lengths_kv"]
    if a["block_table"] is not None:
        k, v = (x[a["block_table"]].flatten(1, 2) for x in (k, v))
    if lengths and layout != "TND":
        mask = (torch.arange(k.shape[layout.index("S")]) >= torch.tensor(lengths)[:, None])[:, None, None]
    size = q.shape[-1] // (a["num_heads"] if "H" in layout else 1)
    function = lambda *qkv: attend(*qkv, mask, a["sparse_mode"], a["scale"], a["pse_shift"])  # noqa: E731
    return in_layout(layout, size, function, q, k, v, a["actual_seq_lengths"], lengths)


@kernel("npu_fused_infer_attention_score_v2")
def infer_attention_v2(real, q, k, v, num_query_heads, softmax_scale, actual_seq_kvlen=None, **kwargs):
    return infer_attention(
        real,
        q,
        k,
        v,
        num_heads=num_query_heads,
        scale=softmax_scale,
        actual_seq_lengths_kv=actual_seq_kvlen,
        **kwargs,
    )


# Other fused ops


def rotary(x, cos, sin):
    turned = torch.complex(*x.chunk(2, -1)) * 1j
    return x * cos + torch.cat((turned.real, turned.imag), -1) * sin


def rms_norm(x, gamma, epsilon=1e-6):
    return F.rms_norm(x, gamma.shape, gamma, epsilon), (x.norm(dim=-1) ** 2 / x.shape[-1] + epsilon) ** -0.5


def add_layer_norm(x1, x2, gamma, beta, epsilon=1e-5, wants_sum=False):
    return *torch.native_layer_norm(
        x1 + x2, gamma.shape, gamma, beta, epsilon
    ), x1 + x2 if wants_sum else None


@kernel("npu_add_layer_norm_backward")
def add_layer_norm_backward(real, dy, x1, x2, rstd, mean, gamma, dsum):
    return vjp(lambda *args: add_layer_norm(*args, wants_sum=True)[::3], [x1, x2, gamma, gamma], dy, dsum)


def swiglu(x, dim=-1):
    return F.glu(x.roll(x.shape[dim] // 2, dim), dim) * x.chunk(2, dim)[0]


def geglu(x, dim=-1, approximate=1, activate_left=False):
    halves = x.chunk(2, dim)
    gelu = F.gelu(halves[not activate_left], approximate="tanh" if approximate else "none")
    return halves[activate_left] * gelu, gelu


def cross_entropy(x, target, weight=None, reduction="mean", ignore_index=-100, smoothing=0.0):
    options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": smoothing}
    return F.cross_entropy(x, target, weight, **options), x.log_softmax(-1)


def as_the_kernel_gets(*numbers):
    return np.array(numbers, np.float32).tolist()


@kernel("_fused_adamw_")
def fused_adamw(real, *lists, beta1, beta2, **options):
    beta1, beta2 = as_the_kernel_gets(beta1, beta2)
    torch._fused_adamw_(*lists, beta1=beta1, beta2=beta2, **options)
    return lists[0]


@kernel("npu_apply_adam")
def adam(real, power1, power2, lr, beta1, beta2, eps, grad, locking, nesterov, out=None, **state):
    (weight, m, v), (beta1, beta2) = out or state.values(), as_the_kernel_gets(beta1, beta2)
    m += (1 - beta1) * (grad - m)
    v += (1 - beta2) * (grad**2 - v)
    weight -= (
        lr
        * (1 - power2) ** 0.5
        / (1 - power1)
        * (beta1 * m + (1 - beta1) * grad if nesterov else m)
        / (eps + v**0.5)
    )
    return weight, m, v


def fast_gelu(x):
    return x / (1 + (-1.702 * x.abs()).exp()) * (0.851 * (x - x.abs())).exp()


def confusion(x, order, shape, transpose_first):
    values = x.numpy()
    values = (
        values.transpose(order).reshape(shape) if transpose_first else values.reshape(shape).transpose(order)
    )
    return torch.tensor(values.copy())


@kernel("npu_confusion_transpose_backward")
def confusion_backward(real, grad, order, shape, transpose_first):
    places = torch.arange(grad.numel()).view(shape)
    return grad.flatten()[
        confusion(
            places,
            order,
            grad.shape if not transpose_first else [grad.shape[order.index(i)] for i in range(grad.dim())],
            not transpose_first,
        )
        .flatten()
        .argsort()
    ]


@kernel("npu_group_norm_silu")
def group_norm_silu(real, x, weight, bias, groups, eps=1e-5):
    y, mean, rstd = torch.native_group_norm(x, weight, bias, *x.shape[:2], x[0, 0].numel(), groups, eps)
    return y * y.sigmoid(), mean, rstd


plain("npu_fast_gelu fast_gelu", fast_gelu)
plain("npu_fast_gelu_backward", lambda grad, x: vjp(fast_gelu, [x], grad))
plain("npu_mish", lambda x: x * x.exp().log1p().tanh())
plain("npu_mish_backward", lambda grad, x: vjp(F.mish, [x], grad))
plain(
    "npu_linear",
    lambda x, weight, bias=None: torch.einsum("ik,jk->ij", x, weight) + (0 if bias is None else bias),
)
plain("npu_linear_backward", lambda grad, x, weight: vjp(F.linear, [x, weight], grad))
plain("npu_confusion_transpose", confusion)
plain(
    "npu_layer_norm_eval",
    lambda x, shape, weight, bias, eps=1e-5: torch.native_layer_norm(x, shape, weight, bias, eps)[0],
)
plain("npu_sort_v2", lambda x, dim=-1, descending=False: x.topk(x.shape[dim], dim, descending).values)


@kernel("npu_apply_adam_w")
def adam_w(real, power1, power2, lr, decay, beta1, beta2, eps, grad, peak, amsgrad, maximize, out):
    step = torch.tensor(round(np.log(power1) / np.log(beta1)) + 1.0)
    beta1, beta2 = as_the_kernel_gets(beta1, beta2)
    options = {"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": decay, "eps": eps}
    torch._fused_adamw_(
        out[:1], [grad], out[1:2], out[2:], [], [step], amsgrad=False, maximize=maximize, **options
    )
    return out


kernel("npu_rotary_mul")(lambda real, x, *tables: rotary(x, *(t.to(real.dtype).float() for t in tables)))
kernel("npu_rotary_mul_backward")(
    lambda real, grad, x, *tables: vjp(rotary, [x, *(t.to(real[0].dtype).float() for t in tables)], grad)
)
plain("npu_apply_rotary_pos_emb", lambda q, k, *tables: [x.copy_(rotary(x, *tables)) for x in (q, k)])
plain("npu_rms_norm", rms_norm)
plain("npu_rms_norm_backward", lambda grad, x, gamma, rstd: vjp(rms_norm, [x, gamma], grad))
plain("npu_add_rms_norm", lambda x1, x2, *rest: (*rms_norm(x1 + x2, *rest), x1 + x2))
plain("npu_add_layer_norm", add_layer_norm)
plain("npu_swiglu", swiglu)
plain("npu_swiglu_backward", lambda grad, x, *dim: vjp(lambda x: swiglu(x, *dim), [x], grad))
plain("npu_gelu", F.gelu)
plain("npu_gelu_backward", lambda grad, x, **how: vjp(lambda x: F.gelu(x, **how), [x], grad))
plain("npu_geglu", geglu)
plain("npu_geglu_grad", lambda grad, x, gelu, *how: vjp(lambda x: geglu(x, *how), [x], grad))
plain("npu_scaled_masked_softmax", lambda x, mask, scale: (x * scale - 1e9 * mask).softmax(-1))
plain(
    "npu_scaled_masked_softmax_backward",
    lambda grad, y, mask, scale, _: torch._softmax_backward_data(grad, y, -1, y.dtype) * scale,
)
plain("npu_cross_entropy_loss", cross_entropy)
plain(
    "npu_cross_entropy_loss_backward",
    lambda grad, log_prob, target, weight=None, _=None, __=None, *options: vjp(
        lambda x: cross_entropy(x, target, weight, *options), [log_prob], grad
    ),
)

# Mixtures of experts, token by token


def best(scores, k):
    """Of equal scores, the last comes first."""
    return torch.tensor([sorted(range(len(row)), key=lambda i: (-row[i], -i))[:k] for row in scores.tolist()])


@kernel("npu_moe_gating_top_k_softmax")
def gating_softmax(real, x, finished, k):
    chosen = best(x, k)
    return x.softmax(-1).gather(1, chosen), chosen, torch.arange(len(x))[:, None] + len(x) * torch.arange(k)


@kernel("npu_moe_gating_top_k_softmax_v2")
def gating_softmax_v2(real, x, k, renorm):
    weights = x.softmax(-1).gather(1, best(x, k))
    return weights / weights.sum(1, True), best(x, k)


@kernel("npu_moe_gating_top_k")
def gating(real, x, k, bias=None, k_group=1, group_count=1, routed_scaling_factor=1, norm_type=0, **others):
    if not norm_type:
        return x.softmax(-1).gather(1, best(x, k)), best(x, k)
    scores = (x.sigmoid() + bias).view(len(x), group_count, -1)
    bonus = torch.zeros(len(x), group_count).scatter(
        1, best(scores.sort().values[..., -2:].sum(-1), k_group), 99
    )
    chosen = best((scores.double() + bonus[..., None]).flatten(1), k)
    return F.normalize(x.sigmoid().gather(1, chosen), p=1) * routed_scaling_factor, chosen


def routed(experts):
    """The (token, choice) pairs in the order of their experts, and where each pair went."""
    pairs = sorted(np.ndindex(experts.shape), key=lambda pair: experts[pair].item())
    places = torch.tensor([pairs.index(pair) for pair in np.ndindex(experts.shape)]).view(experts.shape)
    return [token for token, _ in pairs], places


@kernel("npu_moe_init_routing")
def init_routing(real, x, rows, experts, active):
    tokens, places = routed(experts)
    return x[tokens], places.T, experts.flatten().sort().values


@kernel("npu_moe_init_routing_v2")
def init_routing_v2(real, x, experts, expert_num, **others):
    tokens, places = routed(experts)
    return x[tokens], places, experts.flatten().bincount(minlength=expert_num)


@kernel("npu_moe_finalize_routing")
def finalize_routing(real, rows, skip1, skip2, bias, scales, places, experts):
    for token, choice in np.ndindex(scales.shape):
        row = rows[places[token + choice * len(scales)]] + bias[experts[token, choice]]
        skip1 = skip1.index_add(0, torch.tensor(token), (scales[token, choice] * row)[None])
    return skip1


def unpermute(rows, places, probs):
    return torch.einsum("tk,tkf->tf", probs, rows[places.view(probs.shape)])


plain("npu_moe_compute_expert_tokens", lambda experts, count: experts.bincount(minlength=count).cumsum(0))
plain("npu_moe_token_permute", lambda x, experts: (x[routed(experts)[0]], routed(experts)[1]))
plain(
    "npu_moe_token_permute_grad_v2",
    lambda grad, places, tokens, dtype, k: unpermute(grad, places, torch.ones(tokens, k)),
)
plain(
    "npu_moe_token_permute_grad", lambda x, grad, experts, places: unpermute(grad, places, 1.0 + 0 * experts)
)
plain("npu_moe_token_unpermute _npu_moe_token_unpermute", unpermute)
plain(
    "npu_moe_token_unpermute_grad",
    lambda rows, grad, places, probs: vjp(lambda r, p: unpermute(r, places, p), [rows, probs], grad),
)
kernel("npu_moe_token_unpermute_grad_v2")(
    lambda real, grad, places, count, dtype, probs, *rest: KERNELS["npu_moe_token_unpermute_grad"](
        real, rest[-1], grad, places, probs
    )
)


@kernel("npu_grouped_matmul")
def grouped_matmul(real, xs, weights, group_list=None, group_list_type=0, bias=None, **others):
    if group_list is None:
        return [x @ weight for x, weight in zip(xs, weights, strict=True)]
    counts = group_list if group_list_type else group_list.diff(prepend=torch.zeros(1).long())
    experts = torch.repeat_interleave(counts)
    return torch.einsum("tk,tkn->tn", xs[0], weights[0][experts]) + (bias[0][experts] if bias else 0)
