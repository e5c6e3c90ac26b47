"""The plan as data, and the runner that takes it."""

import collections
import dataclasses
import itertools
import operator
import random
import weakref

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._sympy import functions

from dvm_fusion import _loader, _vm
from dvm_fusion._entry.pipeline import make_plan
from dvm_fusion._ir.evaluate import evaluated
from dvm_fusion._ir.plan import Binding, Buffer, Call, Contraction, External, Launch, Plan, Ref, View
from dvm_fusion._ir.serialize import VERSION, MissingObject, from_json, to_json
from dvm_fusion._loader import LoadedPlan
from dvm_fusion._options import Options
from tests.harness.compilers import assert_same_bits

OPTIONS = Options(cpu_matmul=True)


def plan_of(fn, *args, dynamic=False):
    module = make_fx(fn, tracing_mode="symbolic" if dynamic else "fake")(*args)
    return make_plan(module, OPTIONS, is_training=False)


def block(x, weight):
    return (F.gelu(x @ weight.t()).renorm(2, 0, 9) * 2).softmax(-1) @ weight


def arguments(rows=6):
    return torch.randn(rows, 40), torch.randn(48, 40)


def test_plan_prints_its_values_lifetimes_and_steps():
    assert str(plan_of(block, *arguments())).splitlines() == [
        "%0: float32[6, 40] by [40, 1], external, steps -1 to 0",
        "%1: float32[48, 40] by [40, 1], external, steps -1 to 3",
        "%2: float32[40, 48] by [1, 40], view of %1 at 0",
        "%3: float32[6, 48] by [48, 1], arena, steps 0 to 1",
        "%4: float32[6, 48] by [48, 1], view of %3 at 0",
        "%5: float32[6, 48] by [48, 1], external, steps 1 to 3",
        "%6: float32[6, 48] by [48, 1], view of %5 at 0",
        "%7: float32[6, 40] by [40, 1], tensor, steps 3 to 4",
        "0. %3 = dvm::matmul(%0, %2), then dvm_gelu(%4)",
        "1. %5 = aten.renorm.default(%4, 2, 0, 9)",
        "2. dvm_mul_softmax(%6)",
        "3. %7 = dvm::matmul(%6, %1)",
        "return %7",
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_plan_survives_json(dynamic):
    plan = plan_of(block, *arguments(), dynamic=dynamic)
    text = to_json(plan)
    restored = from_json(text)
    assert (str(restored), to_json(restored)) == (str(plan), text)
    for rows in (6, 2, 50)[: 1 + 2 * dynamic]:
        args = arguments(rows)
        results = [LoadedPlan(each, OPTIONS)(*args) for each in (plan, restored)]
        assert_same_bits(*results)
        torch.testing.assert_close(results[0], block(*args), rtol=1e-3, atol=1e-3)


def test_json_keeps_every_kind_of_argument():
    n = sympy.Symbol("n", integer=True, positive=True)
    values = [
        None,
        True,
        1,
        -0.0,
        float("inf"),
        'it\'s "mine"\n',
        (1, [2, {"a": 3}]),
        functions.FloorDiv(n, 2),
    ]
    values += [
        torch.bfloat16,
        torch.channels_last,
        torch.strided,
        torch.device("cpu"),
        Ref(3),
        operator.getitem,
    ]
    values += [
        torch.ops.aten.add.Tensor,
        torch.ops.higher_order.cond,
        torch.sym_max,
        torch.tensor([[1.5, -0.0]]),
    ]
    objects = []
    assert repr(from_json(to_json(values, objects))) == repr(values)
    assert not objects


def test_json_refuses_what_it_cannot_read():
    text = to_json([module := torch.nn.ReLU()], objects := [])
    assert from_json(text, objects) == [module]
    with pytest.raises(MissingObject):
        from_json(text)
    with pytest.raises(ValueError, match=f"has format 1, not {VERSION}"):
        from_json("[1,0,[],[]]")
    for item in ('{"function":["os:getpid"]}', '{"Symbol":["1+1"]}', '{"torch":["load"]}'):
        with pytest.raises(ValueError, match="holds the unknown item"):
            from_json(f"[{VERSION},[],{item}]")


def with_step(plan, position, **changes):
    steps = list(plan.steps)
    steps[position] = dataclasses.replace(steps[position], **changes)
    return dataclasses.replace(plan, steps=tuple(steps))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan: dataclasses.replace(plan, steps=plan.steps[1:]), "%4 is read before it is made"),
        (lambda plan: dataclasses.replace(plan, bindings=()), r"s\d+ is used before it is read"),
        (lambda plan: dataclasses.replace(plan, outputs=Ref(4)), "%4 leaves the arena"),
        (lambda plan: with_step(plan, 0, arguments=(0, 99, None)), "there is no %99"),
        (lambda plan: with_step(plan, 2, operands=()), "dvm_mul_softmax lacks operands"),
        (lambda plan: with_step(plan, 1, result=0), "%0 is made twice"),
    ],
)
def test_invalid_plan_is_refused(damage, message):
    plan = plan_of(block, *arguments(), dynamic=True)
    assert [type(step) for step in plan.steps] == [Contraction, Call, Launch, Contraction]
    with pytest.raises(ValueError, match=f"invalid plan: {message}"):
        LoadedPlan(damage(plan), OPTIONS)


def test_view_outside_its_base_is_refused():
    plan = plan_of(block, *arguments())
    values = (*plan.values[:4], View(plan.values[4].layout, 3, offset=1), *plan.values[5:])
    with pytest.raises(ValueError, match="value 4 reaches outside its base"):
        LoadedPlan(dataclasses.replace(plan, values=values), OPTIONS)(*arguments())


def test_wrong_inputs_are_refused_and_the_runner_goes_on():
    loaded, (x, weight) = LoadedPlan(plan_of(block, *arguments()), OPTIONS), arguments()
    expected = loaded(x, weight)
    for args, error, message in [
        ((x,), TypeError, "a plan takes 2 inputs, but got 1"),
        ((x, weight[1:]), ValueError, r"has shape \[47, 40\], but was traced with \[48, 40\]"),
        ((x.double(), weight), TypeError, "tensor 0 has dtype torch.float64"),
        ((x, None), TypeError, "expected a tensor"),
    ]:
        with pytest.raises(error, match=message):
            loaded(*args)
        assert_same_bits(loaded(x, weight), expected)
    assert_same_bits(loaded(x, weight.t().contiguous().t()), expected)


def test_damaged_description_raises_or_runs_within_its_memory(monkeypatch):
    descriptions, runner = [], _vm.Runner
    monkeypatch.setattr(_vm, "Runner", descriptions.append)
    LoadedPlan(plan_of(block, *arguments(), dynamic=True), OPTIONS)
    rng, outcomes = random.Random(0), collections.Counter()

    def damaged(part):
        if type(part) not in (tuple, list, dict) or not part or rng.random() < 0.05:
            return rng.choice([-1, 0, 1, 2, 3, 4, 5, 6, 7, 99, None, ()])
        if type(part) is dict:
            key = rng.choice(list(part))
            return part | {key: damaged(part[key])}
        place = rng.randrange(len(part))
        return type(part)([*part[:place], damaged(part[place]), *part[place + 1 :]])

    for _ in range(1500):
        try:
            runner(damaged(descriptions[0])).run(*arguments())
            outcomes["ran"] += 1
        except (TypeError, ValueError, IndexError, RuntimeError, AttributeError):
            outcomes["refused"] += 1
    assert min(outcomes["ran"], outcomes["refused"]) > 50


@pytest.mark.parametrize(
    ("fn", "buffers"),
    [
        (lambda y: y.sin(), 1),
        (lambda y: y.view(2, 3, 6).softmax(-1), 1),
        (lambda y: y + y.t(), 2),  # it reads other places than it writes
        (lambda y: y - y[0], 2),
        (lambda y: y.double(), 2),
        (lambda y: (y.sin(), y), 2),  # it is needed later
        (lambda y: (z := y.sin(), z.t()), 2),
    ],
)
def test_operand_is_overwritten_only_where_that_is_safe(fn, buffers):
    x = torch.randint(-2, 3, (6, 6)) / 2  # so that the matmul is exact
    plan = plan_of(lambda x: fn(x @ x), x)
    assert sum(isinstance(value, Buffer) for value in plan.values) == buffers
    torch.testing.assert_close(LoadedPlan(plan, OPTIONS)(x), fn(x @ x), check_stride=True)


@torch.library.custom_op("dvm_tests::count_living", mutates_args=())
def count_living(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(sum(ref() is not None for ref in WATCHED))


count_living.register_fake(lambda x: x.new_empty((), dtype=torch.int64))
WATCHED = []


@pytest.mark.usefixtures("cumsum_in_aten")
def test_input_is_freed_after_its_last_use():
    plan = plan_of(lambda a, b: (count_living(a.cumsum(0)), b.cumsum(0)), torch.ones(3), torch.ones(3))
    inputs = [torch.ones(3), torch.ones(3)]
    WATCHED[:] = map(weakref.ref, inputs)
    assert LoadedPlan(plan, OPTIONS).boxed()(inputs)[0] == 1
    assert (inputs, count_living(torch.ones(1))) == ([], 0)


def test_expressions_have_pythons_meaning():
    a, b = sympy.symbols("a b", integer=True)
    forms = {
        -functions.PythonMod(a, b): lambda a, b: -(a % b),
        functions.FloorDiv(a, b) * a**2: lambda a, b: a // b * a**2,
        functions.Max(a, b, 1) - functions.Min(a, b): lambda a, b: max(a, b, 1) - min(a, b),
        functions.TruncToInt(functions.ToFloat(a) * 1.5): lambda a, b: int(a * 1.5),
        functions.RoundToInt(functions.IntTrueDiv(a, b)): lambda a, b: round(a / b),
        sympy.Abs(a): lambda a, b: abs(a),
        sympy.Eq(a, b): operator.eq,
    }
    for pair in [(x, y) for x in range(-7, 8) for y in (-3, -1, 2, 4)]:
        got = evaluated(tuple(forms), dict(zip((a, b), pair, strict=True)))
        assert repr(got) == repr(tuple(python(*pair) for python in forms.values()))


def test_runtime_evaluates_sizes_as_python_does_and_without_it(monkeypatch):
    a, b = sympy.symbols("a b", integer=True)
    x = sympy.Symbol("x", real=True)
    native = (
        functions.PythonMod(a, b) - functions.FloorDiv(a, b) * a**2,
        functions.Max(a, b, 1) - functions.Min(a, b),
        functions.TruncToInt(functions.ToFloat(a) * 1.5) + functions.CeilToInt(x) * functions.FloorToInt(x),
        functions.IntTrueDiv(a, b) + x,
        functions.FloatPow(x * x + 1, functions.ToFloat(b)),
    )
    others = sympy.Abs(a), sympy.Eq(a, b), functions.PythonMod(a**40, 1000 + b)
    asked, evaluate = [], _loader._evaluate
    monkeypatch.setattr(_loader, "_evaluate", lambda *args: asked.append(args[0]) or evaluate(*args))
    bindings = tuple(map(Binding, (a, b, x), range(3)))
    run = LoadedPlan(Plan(3, (External(),) * 3, bindings, (), (*native, *others)), OPTIONS)
    for values in itertools.product(range(-7, 8), (-3, -1, 2, 4), (-2.5, -0.0, 0.0, 1.25)):
        assert repr(run(*values)) == repr(
            evaluated((*native, *others), dict(zip((a, b, x), values, strict=True)))
        )
    assert set(asked) == set(others)
    with pytest.raises(ZeroDivisionError):
        run(1, 0, 1.0)


@pytest.mark.parametrize(
    ("after", "is_epilogue"),
    [
        (lambda y: y.sin(), True),
        (lambda y: y.flatten().sin(), True),
        (lambda y: y.softmax(-1), True),
        (lambda y: y.softmax(0), False),  # it needs whole columns
        (lambda y: y.view(6, 4, 12).softmax(-1), False),
        (lambda y: y.t().contiguous().sin(), False),
        (lambda y: y + y.flip(1), False),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_plan_says_whether_a_kernel_is_an_epilogue(after, is_epilogue, dynamic):
    def fn(x, weight):
        return after(x @ weight.t())

    plan = plan_of(fn, *(args := arguments()), dynamic=dynamic)
    assert [bool(step.epilogue) for step in plan.steps if isinstance(step, Contraction)] == [is_epilogue]
    torch.testing.assert_close(LoadedPlan(plan, OPTIONS)(*args), fn(*args), rtol=1e-4, atol=1e-4)
