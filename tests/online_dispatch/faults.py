"""Faulty kernels, gross and subtle."""

import torch

from tests.online_dispatch.devices import aten, scaled

F = torch.nn.functional
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def after(change, position=None):
    """A kernel whose result, or one of them, is changed."""

    def kernel(op, *args, **kwargs):
        result = op(*args, **kwargs)
        if position is None:
            return change(result)
        return (*result[:position], change(result[position]), *result[position + 1 :])

    return kernel


def with_argument(position, change):
    return lambda op, *args, **kwargs: op(
        *args[:position], change(args[position]), *args[position + 1 :], **kwargs
    )


def last_element(change):
    def edit(tensor):
        values = tensor.flatten().clone()
        values[-1] = change(values[-1])
        return values.view(tensor.shape)

    return after(edit)


def keep_bits(tensor, bits):
    return (tensor.contiguous().view(torch.int32) & -(1 << 23 - bits)).view(torch.float32)


def flip_a_bit(tensor):
    bits = tensor.flatten().clone().view(torch.int32)
    bits[tensor.abs().argmax()] ^= 1 << 11
    return bits.view(torch.float32).view(tensor.shape)


def accumulate_in_half(op, left, right):
    total = left[:, :1] * right[:1]
    for k in range(1, len(right)):
        total = total + left[:, k : k + 1] * right[k : k + 1]
    return total


def truncating_cast(op, x, **kwargs):
    narrows = x.dtype == torch.float32 and kwargs.get("dtype") == torch.bfloat16
    return op(keep_bits(x, 7) if narrows else x, **kwargs)


def clobbering(op, x, *args):
    result = op(x, *args)
    x.data[(0,) * x.dim()] += 1
    return result


def leaving_statistics(op, x, weight, bias, mean, variance, *options):
    return op(x, weight, bias, mean.clone(), variance.clone(), *options)


def biased_running_variance(op, x, weight, bias, mean, variance, training, momentum, eps):
    updated = variance.lerp(x.var((0, 2, 3), correction=0), momentum)
    result = op(x, weight, bias, mean, variance, training, momentum, eps)
    variance.copy_(updated)
    return result


def overwriting_scatter(op, grad, indices, count, *options):
    return grad.new_zeros(count, grad.shape[-1]).index_put_((indices.flatten(),), grad.flatten(0, -2))


def ignoring_strides(op, left, right):
    return op(left, right.as_strided(right.shape, (right.shape[1], 1)))


def never_causal(op, query, key, value, dropout_p=0.0, is_causal=False, **kwargs):
    return op(query, key, value, dropout_p, False, **kwargs | {"attn_mask": None})


MM, SOFTMAX, LAYER_NORM = aten.mm.default, aten._safe_softmax.default, aten.native_layer_norm.default
BATCH_NORM = aten.native_batch_norm.default
# By name: the model, its precision, the op, the kind of finding, and the kernel.
TRAINING_FAULTS = {
    "all zeros": ("gpt2", "float32", SOFTMAX, "mismatch", after(torch.zeros_like)),
    "all zeros in bfloat16": ("gpt2", "bfloat16", SOFTMAX, "mismatch", after(torch.zeros_like)),
    "wrong axis": ("gpt2", "float32", SOFTMAX, "mismatch", with_argument(1, lambda dim: -2)),
    "wrong sign": ("gpt2", "float32", aten.tanh_backward.default, "mismatch", scaled(-1)),
    "scaled by 1.0001": ("gpt2", "float32", aten.addmm.default, "mismatch", scaled(1.0001)),
    "scaled by 1.01 in float16": ("llama", "float16", MM, "mismatch", scaled(1.01)),
    "scaled by 1.05 in bfloat16": ("llama", "bfloat16", MM, "mismatch", scaled(1.05)),
    "offset of 1e-5": ("gpt2", "float32", aten.tanh.default, "mismatch", after(lambda y: y + 1e-5)),
    "one flipped bit": ("gpt2", "float32", aten.bmm.default, "mismatch", after(flip_a_bit)),
    "unwritten tail": ("llama", "float32", aten.silu.default, "mismatch", last_element(lambda y: 0)),
    "one NaN": ("bert", "float32", aten.gelu.default, "non-finite", last_element(lambda y: torch.nan)),
    "one inf": (
        "llama",
        "bfloat16",
        aten.silu_backward.default,
        "non-finite",
        last_element(lambda y: torch.inf),
    ),
    "swapped rows": ("llama", "float32", MM, "mismatch", after(lambda y: y[[1, 0, *range(2, len(y))]])),
    "dropped last term": ("llama", "float32", MM, "mismatch", lambda op, a, b: op(a[:, :-1], b[:-1])),
    "ignored strides": ("llama", "float32", MM, "mismatch", ignoring_strides),
    "TF32 unasked": ("llama", "float32", MM, "mismatch", lambda op, *ab: op(*(keep_bits(x, 10) for x in ab))),
    "accumulating in bfloat16": ("llama", "bfloat16", MM, "mismatch", accumulate_in_half),
    "accumulating in float16": ("llama", "float16", MM, "mismatch", accumulate_in_half),
    "computing in half": (
        "llama",
        "float32",
        aten.rsqrt.default,
        "mismatch",
        after(lambda y: y.half().float()),
    ),
    "truncating cast": ("gpt2", "autocast", aten._to_copy.default, "mismatch", truncating_cast),
    "flushed subnormals": ("bert", "float16", MM, "mismatch", after(lambda y: y * (y.abs() >= 2**-14))),
    "flushed tiny values": (
        "bert",
        "float32",
        aten.sqrt.default,
        "mismatch",
        after(lambda y: y * (y > 1e-9)),
    ),
    "tanh for erf": (
        "bert",
        "float32",
        aten.gelu.default,
        "mismatch",
        lambda op, x: op(x, approximate="tanh"),
    ),
    "wrong epsilon": ("gpt2", "float32", LAYER_NORM, "mismatch", with_argument(4, lambda eps: eps / 10)),
    "wrong saved statistic": ("gpt2", "float32", LAYER_NORM, "mismatch", after(torch.reciprocal, 2)),
    "wrong weight gradient": (
        *("bert", "float32", aten.native_layer_norm_backward.default),
        *("mismatch", after(lambda grad: grad * 1.001, 1)),
    ),
    "mean over n - 1": ("llama", "float32", aten.mean.dim, "mismatch", scaled(64 / 63)),
    "index off by one": (
        "gpt2",
        "float32",
        aten.embedding.default,
        "mismatch",
        with_argument(1, lambda i: i // 2 * 2),
    ),
    "racing scatter": (
        "gpt2",
        "float32",
        aten.embedding_dense_backward.default,
        "mismatch",
        overwriting_scatter,
    ),
    "sum for mean": (
        "bert",
        "float32",
        aten.nll_loss_forward.default,
        "mismatch",
        with_argument(3, lambda _: 2),
    ),
    "no causal mask": ("llama", "bfloat16", ATTENTION, "mismatch", never_causal),
    "wrong key gradient": ("llama", "float16", ATTENTION_BACKWARD, "mismatch", after(lambda dk: dk * 1.1, 1)),
    "ignored scalar": (
        "gpt2",
        "float32",
        aten.addcmul_.default,
        "mismatch",
        lambda op, *args, value: op(*args),
    ),
    "in-place op does nothing": (
        "gpt2",
        "float32",
        aten.addcdiv_.default,
        "mismatch",
        lambda op, x, *_, **__: x,
    ),
    "clobbered input": ("gpt2", "float32", aten.tanh.default, "clobber", clobbering),
    "wrong dropout rate": (
        "bert",
        "float32",
        aten.bernoulli_.float,
        "distribution",
        with_argument(1, lambda p: 1 - p),
    ),
    "flipped kernel": (
        "resnet",
        "float32",
        aten.convolution.default,
        "mismatch",
        with_argument(1, lambda w: w.flip(2)),
    ),
    "wrong image gradient": (
        *("resnet", "bfloat16", aten.convolution_backward.default),
        *("mismatch", after(lambda grad: grad if grad is None else grad.roll(1, 0), 0)),
    ),
    "stale running statistics": ("resnet", "float32", BATCH_NORM, "mismatch", leaving_statistics),
    "biased running variance": ("resnet", "float32", BATCH_NORM, "mismatch", biased_running_variance),
    "wrong pooling indices": (
        *("resnet", "float32", aten.max_pool2d_with_indices.default),
        *("mismatch", after(lambda indices: indices // 2 * 2, 1)),
    ),
    "leaky relu": ("resnet", "float32", aten.relu.default, "mismatch", lambda op, x: F.leaky_relu(x, 1e-6)),
}


def one_pass_variance(op, x, dim, correction=1):
    return (x.square().mean(dim) - x.mean(dim).square()) * (x.shape[1] / (x.shape[1] - correction))


def naive_softmax(op, x, dim, half_to_float):
    return x.exp() / x.exp().sum(dim, keepdim=True)


def masked_logits():
    return torch.randn(16, 64).masked_fill(torch.arange(64) > 20, torch.finfo(torch.float32).min)


def r(*shape):
    return torch.randn(shape or (64, 64))


# By name: the program, the op, the kind of finding, and the kernel.
SMALL_FAULTS = {
    "wrong shape": (lambda: r().sum(1), aten.sum.dim_IntList, "shape", after(lambda y: y[:, None])),
    "narrower dtype": (lambda: r().exp(), aten.exp.default, "dtype", after(torch.Tensor.half)),
    "wider dtype": (lambda: r().half().exp(), aten.exp.default, "dtype", after(torch.Tensor.float)),
    "int32 indices": (lambda: r().argmax(1), aten.argmax.default, "dtype", after(torch.Tensor.int)),
    "integers through float": (
        *(lambda: torch.arange(3) + (2**60 + 1), aten.add.Tensor),
        *("mismatch", after(lambda y: y.double().long())),
    ),
    "truncating division": (
        *(lambda: torch.arange(-5, 5) // 3, aten.floor_divide.default),
        *("mismatch", lambda op, a, b: a.div(b, rounding_mode="trunc")),
    ),
    "strict comparison": (lambda: r().round() >= 0, aten.ge.Scalar, "mismatch", lambda op, a, b: a > b),
    "halves round up": (
        lambda: (torch.arange(8) / 2).round(),
        aten.round.default,
        "mismatch",
        lambda op, x: (x + 0.5).floor(),
    ),
    "one-pass variance": (lambda: (r() + 300).var(1), aten.var.correction, "mismatch", one_pass_variance),
    "unshifted softmax": (lambda: (r() + 100).softmax(1), aten._softmax.default, "non-finite", naive_softmax),
    "small probabilities lost": (
        *(lambda: (r() * 8).softmax(1), aten._softmax.default),
        *("mismatch", after(lambda y: y * (y > 1e-12))),
    ),
    "error beside a mask": (
        *(lambda: masked_logits().log_softmax(1), aten._log_softmax.default),
        *("mismatch", after(lambda y: y + 1e-3)),
    ),
    "error in a tiny row": (
        *(lambda: (r() * torch.logspace(0, -3, 64)[:, None]).bfloat16() @ r().bfloat16(), MM),
        *("mismatch", after(lambda y: torch.cat((y[:-1], y[-1:] * 1.2)))),
    ),
    "all values tiny": (lambda: r() * 1e-30 @ r(), MM, "mismatch", scaled(1.001)),
    "all values huge": (lambda: r() * 1e30 @ r(), MM, "mismatch", scaled(1.001)),
    "float64 in float32": (
        lambda: r().double().sin(),
        aten.sin.default,
        "mismatch",
        after(lambda y: y.float().double()),
    ),
    "swallowed NaN": (lambda: r().log(), aten.log.default, "non-finite", after(torch.nan_to_num)),
    "moved NaN": (lambda: r().log(), aten.log.default, "non-finite", after(lambda y: y.roll(1))),
    "sign of inf": (lambda: r() / 0, aten.div.Tensor, "non-finite", after(torch.abs)),
    "error beside a NaN": (lambda: r().log(), aten.log.default, "mismatch", scaled(1.01)),
    "missing conjugate": (
        lambda: r().cfloat().mul(1j).exp(),
        aten.exp.default,
        "mismatch",
        after(torch.conj_physical),
    ),
    "wrong out=": (lambda: torch.add(r(), r(), out=r()), aten.add.out, "mismatch", lambda op, a, b, out: out),
    "foreach skips one": (
        *(lambda: torch._foreach_mul_([r(), r(), r()], 2.0), aten._foreach_mul_.Scalar),
        *("mismatch", with_argument(0, lambda tensors: tensors[:-1])),
    ),
    "wrong argmax": (lambda: r().argmax(1), aten.argmax.default, "mismatch", with_argument(0, torch.abs)),
    "repeated top index": (
        *(lambda: torch.ones(4, 8).topk(2), aten.topk.default),
        *("mismatch", after(torch.zeros_like, 1)),
    ),
    "index out of range": (lambda: torch.ones(4).max(0), aten.max.dim, "mismatch", after(lambda i: i + 4, 1)),
    "unstable sort": (
        *(lambda: torch.ones(8).sort(stable=True), aten.sort.stable),
        *("mismatch", after(lambda indices: indices.flip(0), 1)),
    ),
    "wide normal": (
        lambda: torch.empty(50_000).normal_(),
        aten.normal_.default,
        "distribution",
        lambda op, x: op(x, 0, 1.3),
    ),
    "constant random": (
        lambda: torch.rand(500),
        aten.rand.default,
        "distribution",
        after(lambda y: y.fill_(0.5)),
    ),
    "random past its bound": (
        lambda: torch.randint(9, [500]),
        aten.randint.default,
        "distribution",
        last_element(lambda y: 9),
    ),
    "not a permutation": (
        lambda: torch.randperm(50),
        aten.randperm.default,
        "distribution",
        after(lambda y: y // 2 * 2),
    ),
    "unscaled dropout": (
        *(lambda: torch.native_dropout(r(), 0.1, True), aten.native_dropout.default),
        *("mismatch", after(lambda y: y * 0.9, 0)),
    ),
    "dropout drops too much": (
        *(lambda: torch.native_dropout(r(), 0.1, True), aten.native_dropout.default, "distribution"),
        lambda op, x, p, train: (x * (mask := torch.rand(x.shape) > 0.3) / (1 - p), mask),
    ),
    "wrong item": (lambda: r(1).item(), aten._local_scalar_dense.default, "mismatch", scaled(2)),
}
