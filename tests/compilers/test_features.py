"""Each row of docs/features.md, against eager."""

import functools
import re
from unittest import mock

import pytest
import torch

from dvm_fusion._loader import LoadedPlan
from tests.harness.compilers import watch
from tests.harness.features import FEATURES, ON_RANKS
from tests.harness.model_checks import assert_each_close
from tests.harness.processes import REPOSITORY, run_python

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

_ROWS = re.findall(
    r"^\| (.+?) \| (fused|ATen|refused) \|(.*?)\|", (REPOSITORY / "docs/features.md").read_text(), re.M
)
TABLE = {feature: (status, set(re.findall("`(.+?)`", left))) for feature, status, left in _ROWS}
REFUSALS = "does not support backward on CPU|not supported on CPU|does not currently support double backward"


def compiled_step(program, backend, dynamic):
    torch.compiler.reset()
    return program(functools.partial(torch.compile, backend=backend, fullgraph=True, dynamic=dynamic))


def check_program(program, backend, dynamic):
    """Returns the kernels of its last step, and the operators that its plans leave to ATen."""
    sizes, eager = (33, 45)[: 1 + dynamic], program(lambda fn, **_: fn)
    expected = [eager(rows) for rows in sizes]
    with mock.patch.object(LoadedPlan, "__init__", autospec=True, side_effect=LoadedPlan.__init__) as load:
        step = compiled_step(program, backend, dynamic)
        for rows, want in zip(sizes, expected, strict=True):
            assert_each_close(step(rows), want)
    ops = (origin.ops[0] for call in load.call_args_list for origin, _ in call.args[1].fallbacks())
    return watch(step, rows).kernels, {op.split(".")[1] if "." in op else op for op in ops}


def check_feature(feature, programs, backend, dynamic):
    (status, listed), left = TABLE[feature], set()
    for program in programs:
        if status == "refused":
            for each in (backend, "aot_eager"):
                with pytest.raises(Exception, match=REFUSALS):
                    compiled_step(program, each, dynamic)(33)
            continue
        kernels, ops = check_program(program, backend, dynamic)
        assert bool(kernels) == (status == "fused"), program
        left |= ops
    assert left == listed, (feature, left)


def test_table_has_a_row_for_each_feature():
    assert [feature for feature, *_ in _ROWS] == [*FEATURES, *ON_RANKS]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: FEATURES[feature][0].__name__)
def test_feature(backend, feature, dynamic):
    check_feature(feature, FEATURES[feature], backend, dynamic)


@pytest.mark.slow
def test_features_on_two_ranks(backend):
    done = run_python(
        "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", __name__, backend
    )
    assert done.stdout.count("matches") == 2 * 2 * len(ON_RANKS)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_repeated_region_is_planned_once(backend, requires_grad):
    @torch.compiler.nested_compile_region
    def layer(x, w):
        return (x * w).sin()

    def model(x, weights):
        return functools.reduce(layer, weights, x.cos() * weights[0])

    x, *weights = (torch.randn(9, requires_grad=requires_grad) for _ in range(7))
    with mock.patch.object(LoadedPlan, "__init__", autospec=True, side_effect=LoadedPlan.__init__) as load:
        result = torch.compile(model, backend=backend, fullgraph=True)(x, weights)
        if requires_grad:
            assert_each_close(*(torch.autograd.grad(y.sum(), weights) for y in (result, model(x, weights))))
    torch.testing.assert_close(result, model(x, weights))
    assert load.call_count == 2 * (1 + requires_grad)


@pytest.mark.parametrize("dynamic", [False, True])
def test_region_runs_without_torchs_dispatcher(backend, dynamic):
    layer = torch.compiler.nested_compile_region(lambda x, w: (x @ w).sin())

    def step(model):
        result = model(x, weights)
        return result, *torch.autograd.grad(result.sum(), weights)

    def model(x, weights):
        return functools.reduce(layer, weights, x)

    x, weights = torch.randn(5, 4), [torch.randn(4, 4, requires_grad=True) for _ in range(3)]
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    step(compiled)
    with mock.patch.object(torch.ops.higher_order.invoke_subgraph, "dispatch", side_effect=AssertionError):
        activity = watch(step, compiled)
    assert activity.kernels
    assert_each_close(activity.result, step(model))


@pytest.mark.parametrize("caught", [IndexError, RuntimeError])
def test_handlers_for_either_error_catch_an_index_out_of_range(backend, caught):
    compiled = torch.compile(lambda x, index: x.gather(0, index) * 2, backend=backend)
    with pytest.raises(caught, match="_gather_mul: index 3 is out of range"):
        compiled(torch.ones(3), torch.tensor([0, 3]))


if __name__ == "__main__":
    import sys

    torch.distributed.init_process_group("gloo")
    for feature, programs in ON_RANKS.items():
        for dynamic in (False, True):
            check_feature(feature, programs, sys.argv[1], dynamic)
            print(f"{feature} matches", flush=True)
    torch.distributed.destroy_process_group()
