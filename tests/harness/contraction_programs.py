"""Random programs that put pads, casts, views and quantized weights before and after each contraction.

The planner rewrites each of those into its contraction, and the native core then picks a fast path, so they
have to be tested together. Values are small whole numbers, which makes every order of summation give the same
result.
"""

import collections
import functools
import re
from dataclasses import dataclass, field

import torch
from torch import nn

from .compilers import (
    against_a_wall,
    assert_same_values,
    copied,
    in_float64,
    significant_strides,
    speed_up,
    watch,
)

DTYPES = [torch.float32] * 4 + [torch.bfloat16, torch.float16]
SIZES = [1, 1, 2, 3, 5, 8, 16, 33, 40, 70]
AFTER = [
    "y",
    "y",
    "y.relu()",
    "y * 2 + 1",
    "y.float()",
    "y.mT",
    "F.pad(y, (0, 2))",
    "y.sum(-1)",
    "y[..., 1:] + 1",
]


@dataclass
class ContractionProgram:
    lines: list = field(default_factory=list)
    inputs: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    is_frozen: bool = False
    is_dynamic: bool = False
    has_gradients: bool = False
    is_at_end: bool = True  # where the tensors touch a guard page

    @property
    def source(self):
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"def program({', '.join(['model', *self.inputs])}):\n{body}"

    def __repr__(self):
        tensors = {n: (x.dtype, tuple(x.shape), x.stride()) for n, x in (self.inputs | self.weights).items()}
        flags = {name: value for name, value in vars(self).items() if isinstance(value, bool)}
        return f"{self.source}{tensors}\n{flags}"


class _Writer:
    """Each method gives the source of an expression of the shape that it is asked for."""

    def __init__(self, rng):
        self.rng, self.program, self.dtype = rng, ContractionProgram(), rng.choice(DTYPES)
        self.generator = torch.Generator().manual_seed(rng.randrange(2**31))

    def chance(self, percent):
        return self.rng.randrange(100) < percent

    def size(self):
        return 0 if self.chance(2) else self.rng.choice(SIZES)

    def stored(self, shape, dtype, is_weight, low=-2, high=3):
        order = list(range(len(shape)))
        if self.chance(40):
            order = (
                [0, *order[2:], 1]
                if len(shape) > 2 and self.chance(70)
                else self.rng.sample(order, len(order))
            )
        x = torch.randint(low, high, [shape[dim] for dim in order], generator=self.generator).to(dtype)
        tensors, prefix = (self.program.weights, "w") if is_weight else (self.program.inputs, "x")
        tensors[name := f"{prefix}{len(tensors)}"] = x.permute(
            [order.index(dim) for dim in range(len(shape))]
        )
        return f"model.{name}" if is_weight else name

    def padded(self, shape, make, dims):
        widths, inner = [], list(shape)
        for dim in range(-1, -1 - self.rng.randint(1, dims), -1):
            sides = [self.rng.choice([0, 0, 0, 1, 2, 3, -1 if self.chance(30) else 0]) for _ in range(2)]
            sides = sides if sum(max(side, 0) for side in sides) < shape[dim] else [0, 0]
            widths += sides
            inner[dim] -= sum(sides)
        return f"F.pad({make(inner)}, {widths}, value={self.rng.choice([0, 0, 0, 0, 1])})"

    def operand(self, shape, is_weight=False, steps=2):
        def inner(shape):
            return self.operand(shape, is_weight, steps - 1)

        kinds = ["plain", "plain", "pad", "pad", "cast", "slice", "step", "transpose", "expand", "scale"]
        kind, dim = self.rng.choice(kinds) if steps else "plain", self.rng.randrange(len(shape))
        before, after, skipped = shape[:dim], shape[dim + 1 :], ":, " * dim
        if kind == "pad":
            return self.padded(shape, inner, min(len(shape), self.rng.choice([1, 2, 2, 2, 3])))
        if kind == "cast":
            other = self.rng.choice([*DTYPES, torch.int8, torch.int8, torch.float64])
            return f"{self.stored(shape, other, is_weight)}.to({self.dtype})"
        if kind == "slice":
            start = self.rng.randrange(3)
            return f"{inner([*before, shape[dim] + 2, *after])}[{skipped}{start}:{start + shape[dim]}]"
        if kind == "step" and shape[dim]:
            return f"{inner([*before, 2 * shape[dim] - 1, *after])}[{skipped}::2]"
        if kind == "transpose" and len(shape) > 1:
            return f"{inner([*shape[:-2], shape[-1], shape[-2]])}.mT"
        if kind == "expand":
            return f"{inner([*before, 1, *after])}.expand({shape})"
        return f"(-{inner(shape)})" if kind == "scale" else self.stored(shape, self.dtype, is_weight)

    def weight(self, shape):
        kind = self.rng.choice(["float"] * 3 + ["int8", "int8", "rows", "groups", "int4"])
        if kind == "float" or (kind in ("groups", "int4") and (shape[-1] % 2 or 0 in shape)):
            return self.operand(shape, is_weight=True)
        halves = [*shape[:-1], shape[-1] // 2]
        if kind == "int4":
            packed = self.stored(halves, torch.uint8, True, 0, 256)
            return f"(torch.stack([{packed} & 3, {packed} >> 6], -1).flatten(-2).to({self.dtype}) - 2)"
        codes = f"{self.stored(shape, torch.int8, True)}.to({self.dtype})"
        if kind == "groups":
            scales = self.stored([*shape[:-1], 2, 1], self.dtype, True, -1, 2)
            return f"({codes}.unflatten(-1, (2, -1)) * {scales}).flatten(-2)"
        rows = [shape[0], *[1] * (len(shape) - 1)]
        return codes if kind == "int8" else f"({codes} * {self.stored(rows, self.dtype, True, -1, 2)})"

    def bias(self, count):
        return self.operand([count], is_weight=True) if self.chance(50) else "None"

    def linear(self):
        rows, depth, columns = self.size(), self.size(), self.size()
        x = self.operand([*[2] * self.chance(30), rows, depth])
        return f"F.linear({x}, {self.weight([columns, depth])}, {self.bias(columns)})"

    def matmul(self):
        rows, depth, columns, batch = self.size(), self.size(), self.size(), [3] * self.chance(50)
        a, b = self.operand([*batch, rows, depth]), self.weight([*batch, depth, columns])
        if self.chance(50):
            return f"{a} @ {b}"
        bias = self.operand([rows, columns][self.chance(50) :])
        return (
            f"torch.{'baddbmm' if batch else 'addmm'}({bias}, {a}, {b}, beta={self.rng.choice([1, 1, 0, 2])})"
        )

    def image(self, channels, reaches):
        sizes = [reach + self.rng.choice([0, 0, 1, 2, 5, 11]) for reach in reaches]
        shape = [0 if self.chance(2) else self.rng.choice([1, 1, 2]), channels, *sizes]
        return self.padded(shape, self.operand, len(sizes)) if self.chance(40) else self.operand(shape)

    def convolution(self):
        rank, groups = self.rng.choice([1, 1, 2, 2, 2, 2, 3]), self.rng.choice([1, 1, 1, 1, 2, 8, 19])
        inputs, outputs = (
            self.rng.choice([1, 1, 2, 4] if groups > 2 else [1, 3, 8, 16, 35]) for _ in range(2)
        )
        taps, stride, padding, dilation = (
            [self.rng.choice(choices) for _ in range(rank)]
            for choices in (
                [1] if self.chance(35) else [1, 2, 3, 3, 5],
                [1, 1, 2, 3],
                [0, 0, 0, 1, 2],
                [1, 1, 2],
            )
        )
        if self.chance(15):  # for Winograd's algorithm
            taps, stride, dilation = [3] * rank, [1] * rank, [1] * rank
        x = self.image(groups * inputs, [(n - 1) * gap + 1 for n, gap in zip(taps, dilation, strict=True)])
        bias = self.bias(groups * outputs)
        if self.chance(25):
            filters = self.weight([groups * inputs, outputs, *taps])
            extra = [self.rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
            settings = f"{stride}, {padding}, {extra}, {groups}, {dilation}"
            y = f"F.conv_transpose{rank}d({x}, {filters}, {bias}, {settings})"
        else:
            filters = self.weight([groups * outputs, inputs, *taps])
            y = f"F.conv{rank}d({x}, {filters}, {bias}, {stride}, {padding}, {dilation}, {groups})"
        if self.chance(75):
            return y
        mean, scale = (self.stored([groups * outputs], self.dtype, True) for _ in range(2))
        variance = self.stored([groups * outputs], self.dtype, True, 3, 4)
        self.program.has_gradients = False  # the statistics take none
        return f"F.batch_norm({y}, {mean}, {variance}, {scale}, eps=1.0)"

    def pooling(self):
        rank = self.rng.choice([1, 2, 2])
        taps, stride = ([self.rng.choice([1, 2, 3]) for _ in range(rank)] for _ in range(2))
        x, padding = self.image(self.rng.choice(SIZES), taps), [self.rng.randint(0, n // 2) for n in taps]
        kind = self.rng.choice(["max", "avg"])
        return f"F.{kind}_pool{rank}d({x}, {taps}, {stride}, {padding}, ceil_mode={self.chance(30)})"

    def attention(self):
        queries, keys, head = (self.rng.choice(SIZES) for _ in range(3))
        q, k, v = (self.operand([2, 2, length, head]) for length in (queries, keys, keys))
        bias = self.operand([queries, keys])
        self.program.has_gradients = False  # they are not exact
        if self.chance(40) and self.dtype == torch.float32:
            return f"({q} @ {k}.mT * 0.125 + {bias}).softmax(-1) @ {v}"
        mask = self.rng.choice([bias, "is_causal=True", "None"])
        return f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask}, scale=0.125)"


def random_contraction_program(rng):
    writer = _Writer(rng)
    program = writer.program
    program.is_frozen, program.is_dynamic, program.is_at_end = map(writer.chance, (40, 15, 70))
    program.has_gradients = not program.is_frozen and writer.dtype == torch.float32 and writer.chance(30)
    kinds = [writer.linear, writer.matmul, *[writer.convolution] * 3, writer.pooling, writer.attention]
    program.lines = [f"y = {rng.choice(kinds)()}", f"return {rng.choice(AFTER)}"]
    return program


def _function(source):
    namespace = {"torch": torch, "F": nn.functional}
    exec(source, namespace)
    return namespace["program"]


def _model(weights, *, requires_grad=False):
    model = nn.Module()
    for name, weight in weights.items():
        model.register_parameter(name, nn.Parameter(weight, requires_grad and weight.is_floating_point()))
    return model


def _gradients(fn, program, prepare):
    model = _model(
        dict(zip(program.weights, prepare(program.weights.values()), strict=True)), requires_grad=True
    )
    inputs = [x.requires_grad_(x.is_floating_point()) for x in prepare(program.inputs.values())]
    if not (y := fn(model, *inputs)).requires_grad:
        return ()
    (grad,) = prepare([(torch.arange(y.numel()) % 3 - 1).to(y.dtype).view(y.shape)])
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    return torch.autograd.grad(y, leaves, grad, materialize_grads=True)


def check_contraction_program(program, backend):
    """Counts what was checked, and whether one of our contractions ran."""
    fn = _function(program.source)

    def walled(tensors):
        return against_a_wall(tensors, at_end=program.is_at_end)

    # Only memory of torch's own can be frozen.
    weights = [*program.weights.values()] if program.is_frozen else walled(program.weights.values())
    model = _model(dict(zip(program.weights, weights, strict=True)))
    try:
        want = fn(model, *program.inputs.values())
    except RuntimeError:
        return collections.Counter(["refused by eager"])
    torch.compiler.reset()
    options = {"freezing": program.is_frozen, "cpu_matmul": True}
    compiled = speed_up(fn, backend, fullgraph=True, dynamic=program.is_dynamic, options=options)

    wide = _function(re.sub(r"torch.b?float\d+", "torch.float64", program.source).replace(".float()", ""))

    def exact_gradient(at):
        """Eager's own is wrong for some transposed convolutions in groups."""
        return _gradients(wide, program, lambda ts: [x.contiguous() for x in in_float64([*ts])])[at]

    def exact():
        return wide(_model(in_float64(program.weights)), *in_float64([*program.inputs.values()]))

    for _ in range(2):  # the second call finds the frozen weights, and a prepared runtime
        got = compiled(model, *walled(program.inputs.values()))
        assert_same_values(got, want, exact)
        assert not want.numel() or significant_strides(got) == significant_strides(want), got.stride()
    counts = collections.Counter(right=1, frozen=int(program.is_frozen))
    counts["with contractions"] += bool(watch(compiled, model, *walled(program.inputs.values())).contractions)
    if program.has_gradients:
        got, want = _gradients(compiled, program, walled), _gradients(fn, program, lambda ts: copied([*ts]))
        for at, (ours, theirs) in enumerate(zip(got, want, strict=True)):
            assert_same_values(ours, theirs, functools.partial(exact_gradient, at))
        counts["with gradients"] += bool(want)
    return counts
