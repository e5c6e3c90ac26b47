"""Random programs, as Python source, for holding a compiler to eager.

A program is grown one line at a time, and each line is run in eager to learn its result. Floats are
multiples of 1/4 and most ops keep them exact, so that a comparison or a cast downstream cannot turn a
rounding difference into a wrong result. A value that is not exact only meets well-conditioned ops.
"""

import collections
import functools
import math
import random
import re
from dataclasses import dataclass

import hypothesis
import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from .compilers import assert_same_call, fused, in_float64, watch, without_dynamo

SETTINGS = hypothesis.settings(
    deadline=None, database=None, derandomize=False, suppress_health_check=list(hypothesis.HealthCheck)
)
FLOATS = ["float32", "float32", "float32", "float64", "float16", "bfloat16"]
DTYPES = [*FLOATS, "int64", "int64", "int32", "int16", "int8", "uint8", "bool"]
SIZES = [1, 2, 2, 3, 3, 4, 6, 7, 12, 35]
SPECIAL = [math.nan, math.inf, -math.inf, -0.0, 0.0]

VIEWS = [
    "{a}.transpose({d}, {e})", "{a}.unsqueeze({d})", "{a}.squeeze({d})", "{a}.flatten()", "{a}[1:]",
    "{a}[..., ::2]", "{a}[..., :-1]", "{a}.select({d}, -1)", "{a}.reshape(2, -1)", "{a}.reshape(-1, 3)",
    "{a}.chunk(2, {d})[-1]", "{a}.unsqueeze(0).expand(3, *{a}.shape)", "{a}.unfold({d}, 2, 1)",
    "{a}.diagonal(0, {d}, {e})",
]  # fmt: skip
MOVES = [
    "{a}.clone()", "{a}.contiguous()", "{a}.flip({d})", "{a}.roll(2, {d})", "torch.cat([{a}, {b}], {d})",
    "torch.cat([{a}, {a}, {b}, {a}], {d})", "torch.stack([{a}, {b}], {d})", "F.pad({a}, (1, 2))",
    "{a}.index_select({d}, torch.arange(3) % {a}.shape[{d}])", "{a}.tril()", "-{a}", "{a}.abs()",
    "{a}.relu()",
]  # fmt: skip
EXACT = [
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} + {n}", "{n} - {a}", "{a} * {n}", "{a} * scalar",
    "{a} + scalar", "torch.add({a}, {b}, alpha=2)", "{a} < {b}", "{a} == {b}", "{a} >= {n}",
    "torch.where({c} > 0, {a}, {b})", "{a}.masked_fill({b} > 0, {n})", "{a} & {b}", "{a} ^ {b}", "~{a}",
    "{a} << 3", "{a} >> 1", "{a}.floor()", "{a}.round()", "{a}.sign()", "{a} // {b}", "{a} % {b}",
    "{a} // 3", "{a} % -3", "{a}.fmod({b})", "{a} ** 2", "{a}.isnan()", "{a}.logical_or({b})", "{a}.bool()",
    "{a}.to(torch.{float})", "{a}.nan_to_num(1, 2, -2)",
    "{a}.nan_to_num(0, 0, 0).clamp(0, 100).to(torch.{dtype})", "{a} + torch.arange({a}.shape[-1])",
    "{a} * {a}.shape[{d}]", "torch.full_like({a}, {n})", "{a}.cumsum({d})", "{a}.sum({d})",
    "{a}.sum({d}, keepdim=True)", "{a}.sum()", "{a}.sum(({d}, {e}))", "{a}.any({d})", "{a}.all()",
    "{a}.argmax({d})", "{a}.argmin()", "{a}.min({d}, keepdim=True).indices",
    "{a} * {b} + {c}", "({a} * {b}).sum({d})", "{a} * {n} - {b} * {c}",
    "{a} - {a}.sum({d}, keepdim=True)", "{a}.gather({d}, {a}.argmax({d}, keepdim=True))",
]  # fmt: skip
# Eager's own choice between 0.0 and -0.0 depends on where in a vector they meet.
EXTREMA = [
    "torch.maximum({a}, {b})",
    "{a}.clamp(-1, 2)",
    "{a}.amax({d}, keepdim=True)",
    "{a}.amin(({d}, {e}))",
    "{a}.max()",
]
ROUNDING = [
    "{a}.tanh()", "{a}.sigmoid()", "{a}.atan()", "{a} / 3", "{a} / {b}", "{a}.abs().sqrt()", "{a}.erf()",
    "{a}.log_softmax({d})", "F.layer_norm({a}, {a}.shape[-1:], eps=1)", "F.silu({a})",
    "{a}.softmax({d})", "{a}.mean({d})", "{a}.var({d}, keepdim=True)", "{a}.clamp(max=4).exp()", "{a}.sin()",
]  # fmt: skip
WELL_CONDITIONED = ["{a}.tanh()", "{a} * 0.5", "{a}.abs().sum({d})", "{a}.abs().sqrt()", "{a}.abs().mean()"]
UPDATES = [
    "{a}.add_({b})",
    "{a}.mul_({n})",
    "{a}.copy_({b})",
    "{a}.neg_()",
    "{a}.masked_fill_({b} > 0, 1)",
    "{a}.zero_()",
]
# Scatters, and ops that stay in ATen, whose results meet the other kernels' in the plan for memory.
_ROWS, _TOP = "(torch.arange(2) % {a}.shape[0],)", "{d}, {a}.argmax({d}, keepdim=True)"
UNFUSED = [
    f"{{a}}.index_put({_ROWS}, {{b}}.flatten()[0].to({{a}}.dtype))", f"{{a}}[{_ROWS}]",
    f"{{a}}.scatter({_TOP}, 1)", "{a}.sort({d}).values.abs()", "{a}.slice_scatter({a}[1:] * 2, 0, 1)",
    "{a}.repeat_interleave(2, {d})", "torch.empty_like({a}).copy_({a})", "{a} @ {a}.mT",
    "{a}.index_fill({d}, torch.tensor([0]), 2)", "{a}.index_add(0, torch.tensor([0]), {a}[-1:])",
]  # fmt: skip
UNFUSED_UPDATES = [
    f"{{a}}.index_put_({_ROWS}, {{b}}.flatten()[0].clone().to({{a}}.dtype))",
    f"{{a}}.index_put_({_ROWS}, {{a}}[-1] * 1, accumulate=True)", f"{{a}}.scatter_({_TOP}, 1)",
    "{a}.index_add_(0, torch.tensor([0]), {a}[-1:].clone())", "{a}.fill_(2)", "{a}.cumsum_({d})",
]  # fmt: skip


@dataclass
class Input:
    dims: list  # positions among the program's sizes, or None for a dimension of size 1
    dtype: torch.dtype
    layout: str
    seed: int

    def make(self, sizes, *, finite=False):
        rng, generator = random.Random(self.seed), torch.Generator().manual_seed(self.seed)
        shape = [1 if dim is None else sizes[dim] for dim in self.dims]
        stored = {"transposed": shape[::-1], "gaps": [*shape, 2], "expanded": [1, *shape[1:]][: len(shape)]}
        x = torch.randint(-8, 9, stored.get(self.layout, shape), generator=generator)
        x = (x / 4 if self.dtype.is_floating_point else x.where(x != 0, rng.choice([0, 1, 1]))).to(self.dtype)
        if x.numel() and self.dtype != torch.bool and not finite and rng.random() < 0.3:
            pool = (
                SPECIAL
                if self.dtype.is_floating_point
                else [torch.iinfo(self.dtype).max, torch.iinfo(self.dtype).min + 1]
            )
            for _ in range(3):
                x.view(-1)[rng.randrange(x.numel())] = rng.choice(pool)
        if self.layout == "transposed":
            return x.permute(*reversed(range(len(shape)))) if shape else x
        return x[..., 1] if self.layout == "gaps" else x.expand(shape) if self.layout == "expanded" else x


@dataclass
class Program:
    source: str
    inputs: list
    calls: list  # the sizes and the scalar of each
    has_exact_zeros: bool
    route: str = "direct"  # or through Dynamo: "dynamo", or "dynamic" with symbolic sizes from the start
    has_gradients: bool = False

    def function(self):
        namespace = {"torch": torch, "F": torch.nn.functional}
        exec(self.source, namespace)
        return namespace["program"]

    def arguments(self, call, *, finite=False):
        sizes, scalar = call
        return *(each.make(sizes, finite=finite) for each in self.inputs), scalar

    def __repr__(self):
        return f"{self.source}\n{self.inputs}\n{self.calls}, {self.route}, gradients: {self.has_gradients}"


def _is_exact(value):
    """Whether sums and products of such values round nowhere. Integers may overflow as they like."""
    if not value.is_floating_point():
        return True
    finite = value[value.isfinite()].double()
    limit = 4 if value.dtype in (torch.float16, torch.bfloat16) else 64
    return bool((finite.abs() <= limit).all() and (finite * 4 == (finite * 4).round()).all())


def _overlaps(value):
    return any(stride == 0 and size > 1 for size, stride in zip(value.shape, value.stride(), strict=True))


def random_program(rng, unfused=False, resized=False):
    def chance(percent):
        return rng.randrange(100) >= 100 - percent

    sizes = [rng.choice(SIZES) for _ in range(3)]
    if chance(25):
        sizes[rng.randrange(3)] = rng.choice([0, 32, 64, 96, 600, 1100])
    calls = [(sizes, rng.choice([2, 0.5, -1.25]))]
    if resized:  # a relation between the sizes of the first calls need not hold for the later ones
        for number in range(4):
            step = [rng.randrange(4) for _ in sizes] if number > 1 else [number + 1] * 3
            calls.append(
                (
                    [size + 6 * more for size, more in zip(sizes, step, strict=True)],
                    calls[0][1] * (number + 3),
                )
            )
    elif chance(10):
        calls += [([size + 6 * more for size in sizes], type(calls[0][1])(-more * 1.5)) for more in (1, 2)]
    main_dtype, inputs = rng.choice(DTYPES), []
    for _ in range(rng.randint(1, 3)):
        dims = [None if chance(15) else dim for dim in range(3)][rng.choice([0, 0, 0, 1, 1, 2, 3]) :]
        dtype = getattr(torch, rng.choice(DTYPES) if chance(30) else main_dtype)
        layout = rng.choice(["dense"] * 4 + ["transposed", "gaps", "expanded"])
        inputs.append(Input(dims, dtype, layout, rng.randrange(2**31)))
    program = Program("", inputs, calls, True)
    names = [f"x{n}" for n in range(len(inputs))]
    lines, inexact, unwritable = [], set(), set()

    def after_lines(some_lines, before=None):
        """Each call's variables. Without `before`, the lines run on new inputs."""
        parameters = [*names[: len(inputs)], "scalar"]
        before = before or [zip(parameters, program.arguments(call), strict=True) for call in calls]
        states = list(map(dict, before))
        for state in states:
            exec("\n".join(some_lines), {"torch": torch, "F": torch.nn.functional}, state)
        return states

    states, normalized, has_kink = after_lines([]), set(), False
    for _ in range(rng.randint(3, 16)):
        a = rng.choice(names if chance(40) else names[-3:])
        exact_names = [name for name in names if name not in inexact]
        kinds = [VIEWS, MOVES, EXTREMA, ROUNDING, UPDATES, *[EXACT] * 5]
        kinds += [UNFUSED, UNFUSED_UPDATES] * 3 * unfused
        if a in inexact:
            kinds = [VIEWS, MOVES, WELL_CONDITIONED]
        kind, rank = rng.choice(kinds), max(states[0][a].dim(), 1)
        expression = rng.choice(kind).format(
            a=a, b=rng.choice(exact_names), c=rng.choice(exact_names), d=rng.randrange(-rank, rank),
            e=rng.randrange(rank), n=rng.choice([0, 1, 2, -1, 3, 0.5]),
            float=rng.choice(FLOATS), dtype=rng.choice(DTYPES),
        )  # fmt: skip
        name, updates = f"v{len(lines)}", kind in (UPDATES, UNFUSED_UPDATES)
        if updates and (a in unwritable or any(_overlaps(state[a]) for state in states)):
            continue
        try:
            # An update that is rejected below must leave no trace.
            line = f"{name} = {expression}"
            after = after_lines([*lines, line]) if updates else after_lines([line], states)
        except (RuntimeError, IndexError, TypeError, NotImplementedError):
            continue
        values = [state[name] for state in after]
        if ("<<" in expression or ">>" in expression) and (
            after[0][a].dtype == torch.bool or values[0].is_floating_point()
        ):
            continue  # eager allows it, but tracing does not
        if "softmax" in expression and not after[0][a].is_floating_point():
            continue  # the same, for an empty tensor
        is_exact = kind is not ROUNDING and a not in inexact and all(map(_is_exact, values))
        huge_integers = any(
            value.is_floating_point()
            and not state[used].is_floating_point()
            and not _is_exact(state[used].double())
            for state, value in zip(after, values, strict=True)
            for used in names
            if used in expression
        )
        if max(value.numel() for value in values) > 200_000 or huge_integers or (updates and not is_exact):
            continue
        if kind is VIEWS and (
            a in unwritable or any(_overlaps(state[a]) for state in states) or "unfold" in expression
        ):
            unwritable.add(name)
        inexact.update([name] * (not is_exact))
        # Where a norm is exactly 0, eager gives rounding noise, and its sign decides the gradient of these.
        has_kink |= a in normalized and ("abs" in expression or "relu" in expression)
        normalized.update([name] * (a in normalized or "layer_norm" in expression))
        program.has_exact_zeros &= kind is not EXTREMA and is_exact
        lines.append(line)
        names.append(name)
        states = after
    results = [names[-1], *rng.sample(names, min(len(names), rng.randint(0, 3)))]
    body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(results)},"])
    program.source = f"def program({', '.join(names[: len(inputs)])}, scalar):\n{body}"
    program.route = "dynamic" if chance(20) else "dynamo" if len(calls) > 1 or chance(15) else "direct"
    program.has_gradients = any(each.dtype.is_floating_point for each in inputs) and chance(50)
    program.has_gradients &= not has_kink
    return program


def programs(unfused=False):
    """Every choice is hypothesis's, so a program that fails shrinks to a few lines."""
    return st.randoms(use_true_random=False).map(lambda rng: random_program(rng, unfused))


def _compiled(program, fn, backend):
    if backend == "fuse":
        return fused(fn)
    # The backends correct these ops' strides or gradients from Dynamo's graph, which the direct route lacks.
    needs_dynamo = re.search(
        r"scatter|index_fill|(masked_fill|cumsum|index_add)_|//|logical_|pad|unfold", program.source
    )
    if program.route == "direct" and not needs_dynamo:
        return without_dynamo(fn, backend)
    torch.compiler.reset()
    return torch.compile(fn, backend=backend, dynamic=program.route == "dynamic" or None)


def _gradients(fn, args):
    """Of a weighted sum of the results. The weights are exact in every dtype."""
    args = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), args)
    results = [result for result in fn(*args) if result.requires_grad]
    weights = [(torch.arange(r.numel()) % 5 / 2 - 0.5).to(r.dtype).view(r.shape) for r in results]
    inputs = [x for x in args[:-1] if x.requires_grad]
    return torch.autograd.grad(results, inputs, weights, materialize_grads=True) if results else ()


def _check_gradients(program, backend):
    """Returns whether it has any. Autograd refuses updates of leaves, so those work on copies."""
    body, updates = program.function(), "_(" in program.source

    def fn(*args):
        return body(*(x.clone() if updates else x for x in args[:-1]), args[-1])

    compiled = _compiled(program, fn, backend)
    dtypes = [each.dtype for each in program.inputs if each.dtype.is_floating_point]
    dtypes += [getattr(torch, name) for name in re.findall(r"torch\.(b?float\d+)", program.source)]
    # Gradients are rounded at each cast, so the coarsest dtype on their way sets their precision.
    precision = max(max(2 * torch.finfo(dtype).eps, 1e-5) for dtype in dtypes)
    for call in program.calls:
        arguments = functools.partial(program.arguments, call, finite=True)
        try:
            wanted = _gradients(fn, arguments())
        except (RuntimeError, NotImplementedError):  # no derivative, or an update spoils a saved tensor
            return False
        for number, (got, want) in enumerate(zip(_gradients(compiled, arguments()), wanted, strict=True)):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            scale = max(
                [0.5, *want.nan_to_num(0, 0, 0).abs().flatten().topk(min(want.numel(), 1)).values.tolist()]
            )
            close = functools.partial(
                torch.isclose, got.double(), rtol=0, atol=precision * scale, equal_nan=True
            )
            if not (right := close(want.double())).all():
                right |= close(_gradients(fn, in_float64(arguments()))[number].to(got.dtype).double())
            assert right.all(), f"gradient {number} is {got[~right][:4]}, not {want[~right][:4]}"
    return bool(wanted)


def check_program(program, backend):
    """Counts what was checked, and whether any of our kernels ran."""
    eager, compiled = program.function(), _compiled(program, program.function(), backend)
    for call in program.calls:
        arguments = functools.partial(program.arguments, call)
        assert_same_call(compiled, eager, arguments, zeros=program.has_exact_zeros)
    counts = collections.Counter({"right": 1, program.route: 1})
    counts["with kernels"] += bool(watch(compiled, *arguments()).kernels)
    counts["with gradients"] += program.has_gradients and _check_gradients(program, backend)
    return counts
