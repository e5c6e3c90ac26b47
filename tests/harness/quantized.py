"""Linear layers with quantized weights, in the layouts that people use. Their codes are random."""

import functools

import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.nn import functional as F


def _integers(dtype, *shape):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def _scales(*shape):
    return torch.rand(shape) / 64 + 1 / 256


def _by_groups(codes, m):
    """`codes` has a row for each output."""
    return (codes.unflatten(1, (m.scales.size(1), -1)) * m.scales[..., None]).flatten(1)


def _nibbles(n, k, group=32):
    return {"codes": _integers(torch.uint8, n, k // 2), "scales": _scales(n, k // group)}


def _bytes(n, k):
    return {
        "codes": _integers(torch.int8, n, k),
        "scales": _scales(n, k // 32),
        "zeros": _integers(torch.int8, n, k // 32),
    }


def _float8(dtype):
    return lambda n, k: {"codes": (torch.randn(n, k) * 9).to(dtype), "scales": _scales(n, 1)}


def _halves(m, dtype, span=32):
    blocks = m.codes.unflatten(1, (-1, span // 2))
    return _by_groups(torch.cat([blocks & 15, blocks >> 4], 2).flatten(1).to(dtype) - 8, m)


def _side_by_side(m, dtype, order=1):
    return _by_groups(torch.stack([m.codes & 15, m.codes >> 4][::order], 2).flatten(1).to(dtype) - 8, m)


def _signed(m, dtype):
    codes = m.codes.view(torch.int8) if m.codes.dtype != torch.int8 else m.codes
    return _by_groups(torch.stack([codes << 4 >> 4, codes >> 4], -1).flatten(1).to(dtype), m)


def _words_along_k(m, dtype):
    codes = torch.stack([m.codes >> 4 * n & 15 for n in range(8)], 2).flatten(1)
    return (codes - 8).to(dtype) * m.scales.repeat_interleave(64, 1)


def _with_minimum(m, dtype):
    codes = torch.stack([m.codes & 15, m.codes >> 4], 2).view(*m.scales.shape, 32)
    return (m.scales[..., None] * codes.to(dtype) - m.least[..., None]).flatten(1)


def _with_zero_points(m, dtype):
    return _by_groups(m.codes.to(dtype) - m.zeros.repeat_interleave(32, 1).to(dtype), m)


def _checkpoint(words):
    """GPTQ packs eight values of K into a word, and AWQ eight outputs."""
    return lambda n, k: {
        "codes": _integers(torch.int32, *words(n, k)),
        "zeros": _integers(torch.int32, k // 64, n // 8),
        "scales": _scales(k // 64, n),
        "shifts": torch.arange(0, 32, 4, dtype=torch.int32),
        "groups": (torch.randperm(k) // 64).int(),
    }


def _gptq(m, dtype, *, has_groups=False):
    zeros = torch.bitwise_right_shift(m.zeros[..., None].expand(-1, -1, 8), m.shifts).to(torch.int8)
    zeros = (torch.bitwise_and(zeros, 15) + 1).reshape(m.scales.shape)
    codes = torch.bitwise_right_shift(m.codes[:, None].expand(-1, 8, -1), m.shifts[:, None]).to(torch.int8)
    codes = torch.bitwise_and(codes, 15).flatten(0, 1)
    if has_groups:
        return (m.scales[m.groups.long()] * (codes - zeros[m.groups.long()])).t()
    return (m.scales[:, None] * (codes.unflatten(0, (-1, 64)) - zeros[:, None])).flatten(0, 1).t()


def _awq(m, dtype):
    order = torch.arange(m.scales.size(1)).view(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]].flatten()
    codes, zeros = (
        (words[..., None] >> torch.arange(0, 32, 4)).to(torch.int8).flatten(1)[:, order] & 15
        for words in (m.codes, m.zeros)
    )
    return ((codes - zeros.repeat_interleave(64, 0)) * m.scales.repeat_interleave(64, 0)).t()


_GPTQ, _AWQ = _checkpoint(lambda n, k: (k // 8, n)), _checkpoint(lambda n, k: (k, n // 8))
_INT4 = "int4 weights with a scale for each"
_REPACKED = "int4 weights with a scale and a zero point for each 64, repacked once"

# For each, its buffers, its weights with a row for each output, and how `explain` names it.
FORMATS = {
    "int8": (_bytes, lambda m, dtype: m.codes.to(dtype), "int8 weights"),
    "int8 by row": (
        _bytes,
        lambda m, dtype: m.codes * m.scales[:, :1],
        "int8 weights with a scale for each output",
    ),
    "int8 by one number": (
        _bytes,
        lambda m, dtype: 0.25 * m.codes.to(dtype),
        "int8 weights with a scale for each output",
    ),
    "int8 with zero points": (
        _bytes,
        _with_zero_points,
        "int8 weights with a scale and a zero point for each 32",
    ),
    "uint8": (
        lambda n, k: _bytes(n, k) | {"codes": _integers(torch.uint8, n, k)},
        lambda m, dtype: _by_groups(m.codes.to(dtype) - 128, m),
        "int8 weights with a scale for each 32",
    ),
    "e4m3": (
        _float8(torch.float8_e4m3fn),
        lambda m, dtype: (m.codes.float() * m.scales.float()).to(dtype),
        "float8_e4m3fn weights with a scale for each output",
    ),
    "e5m2": (
        _float8(torch.float8_e5m2),
        lambda m, dtype: m.codes.to(dtype) * m.scales,
        "float8_e5m2 weights with a scale for each output",
    ),
    "halves": (_nibbles, _halves, f"{_INT4} 32"),
    "halves of 128": (
        lambda n, k: _nibbles(n, k, 128),
        lambda m, dtype: _halves(m, dtype, 128),
        f"{_INT4} 128",
    ),
    "halves of a row": (
        _nibbles,
        lambda m, dtype: _halves(m, dtype, 2 * m.codes.size(1)),
        f"{_INT4} 32, repacked once",
    ),
    "side by side": (_nibbles, _side_by_side, f"{_INT4} 32"),
    "high nibble first": (_nibbles, lambda m, dtype: _side_by_side(m, dtype, -1), f"{_INT4} 32"),
    "signed": (
        lambda n, k: _nibbles(n, k) | {"codes": _integers(torch.int8, n, k // 2)},
        _signed,
        f"{_INT4} 32",
    ),
    "words along K": (
        lambda n, k: _nibbles(n, k, 64) | {"codes": _integers(torch.int32, n, k // 8)},
        _words_along_k,
        f"{_INT4} 64",
    ),
    "with a minimum": (
        lambda n, k: _nibbles(n, k) | {"least": _scales(n, k // 32) * 8},
        _with_minimum,
        "int4 weights with a scale and an offset for each 32",
    ),
    "GPTQ": (_GPTQ, _gptq, _REPACKED),
    "GPTQ in activation order": (_GPTQ, lambda m, dtype: _gptq(m, dtype, has_groups=True), _REPACKED),
    "AWQ": (_AWQ, _awq, _REPACKED),
}


class QuantizedLinear(nn.Module):
    def __init__(self, name, k, n, dtype=torch.float32):
        super().__init__()
        buffers, self.weights, self.description = FORMATS[name]
        for key, tensor in (buffers(n, k) | {"bias": torch.randn(n)}).items():
            self.register_buffer(key, tensor.to(dtype) if tensor.dtype == torch.float32 else tensor)

    def forward(self, x):
        return F.linear(x, self.weights(self, x.dtype), self.bias)


class PackedLinear(nn.Module):
    """It calls torch's own operator for weights of so many bits."""

    def __init__(self, bits, k, n, dtype=torch.float32):
        super().__init__()
        self.bits, nibbles = bits, torch.randint(16, (n, k), dtype=torch.int32)
        codes = (
            torch._convert_weight_to_int4pack_for_cpu(nibbles, 1)
            if bits == 4
            else _integers(torch.int8, n, k)
        )
        self.register_buffer("codes", codes)
        self.register_buffer("factors", (_scales(k // 64, n, 2) if bits == 4 else _scales(n) / 16).to(dtype))

    def forward(self, x):
        if self.bits == 8:
            return torch._weight_int8pack_mm(x, self.codes, self.factors)
        return torch._weight_int4pack_mm_for_cpu(x, self.codes, 64, self.factors)


class DynamicLinear(nn.Module):
    """int8 weights, and activations that are quantized with a scale for each row."""

    def __init__(self, k, n):
        super().__init__()
        self.register_buffer("codes", _integers(torch.int8, n, k))
        self.register_buffer("scales", _scales(n))

    def forward(self, x):
        rows = x.flatten(0, -2)
        scale = rows.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
        sums = torch._int_mm((rows / scale).round().to(torch.int8), self.codes.t())
        return (sums * scale * self.scales).unflatten(0, x.shape[:-1])


def requantized(x, scale, zero_point, dtype=torch.uint8):
    """What PT2E puts between two layers."""
    settings = scale, zero_point, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    ops = torch.ops.quantized_decomposed
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *settings), *settings)


class StaticLayer(nn.Module):
    """A layer as PT2E converts it. Its scales are powers of two, so eager's float32 sums are exact too."""

    def __init__(self, function, *shape, is_symmetric=True, **settings):
        super().__init__()
        self.function, self.settings = function, settings
        self.register_buffer("codes", torch.randint(-30, 31, shape, dtype=torch.int8))
        self.register_buffer("scales", 2.0 ** torch.randint(-9, -6, shape[:1]))
        self.register_buffer("zero_points", torch.randint(-9, 10, shape[:1]) * (not is_symmetric))
        self.register_buffer("bias", torch.randint(-9, 10, shape[:1]) / 8)

    def forward(self, x):
        factors = self.scales, self.zero_points, 0, -128, 127, torch.int8
        weights = torch.ops.quantized_decomposed.dequantize_per_channel(self.codes, *factors)
        return self.function(x, weights, self.bias, **self.settings)


class StaticNet(nn.Module):
    def __init__(self, dtype=torch.uint8, is_symmetric=True):
        super().__init__()
        self.dtype, layer = dtype, functools.partial(StaticLayer, is_symmetric=is_symmetric)
        self.stem, self.dense = layer(F.conv2d, 24, 3, 3, 3), layer(F.conv2d, 24, 24, 3, 3, padding=1)
        self.depthwise, self.wide = (
            layer(F.conv2d, 24, 1, 3, 3, padding=1, groups=24),
            layer(F.conv2d, 64, 24, 1, 1),
        )
        self.head = layer(F.linear, 10, 64)

    def forward(self, x):
        def q(x, zero_point):
            return requantized(x, 1 / 16, zero_point + torch.iinfo(self.dtype).min, self.dtype)

        x = q(F.max_pool2d(q(self.stem(q(x, 120)).relu(), 0), 2), 9)
        x = q(self.depthwise(q((self.dense(x) + x).relu(), 3)), 128)
        x = q(F.avg_pool2d(q(self.wide(x), 100), 4), 100)
        return self.head(x.flatten(2).transpose(1, 2).contiguous())


# A model of each kind, and an input for it.
MODELS = {
    "static": lambda: (StaticNet(is_symmetric=False), torch.randn(2, 3, 34, 34)),
    "dynamic": lambda: (DynamicLinear(96, 40), torch.randn(30, 96)),
    "side by side": lambda: (QuantizedLinear("side by side", 128, 40), torch.randn(3, 128)),
    "e4m3": lambda: (QuantizedLinear("e4m3", 128, 40), torch.randn(3, 128)),
    "GPTQ": lambda: (QuantizedLinear("GPTQ", 128, 40), torch.randn(30, 128)),
    "int4pack": lambda: (PackedLinear(4, 128, 48), torch.randn(3, 128)),
    "int8pack": lambda: (PackedLinear(8, 128, 48), torch.randn(3, 128)),
}
