"""The choices by which a tuner overrules the runtime's cost models."""

import dataclasses
import random

import pytest
import torch

from dvm_fusion._ir.contractions import Convolution, Matmul
from dvm_fusion._ir.plan import Tuning
from dvm_fusion._loader import LoadedPlan
from dvm_fusion._options import Options
from tests.harness.compilers import assert_same_bits, threads

from . import test_attention, test_convolution, test_matmul, test_quantized_kernels, test_winograd
from .contractions import contraction_plan

CHOICES = {
    "layout": ("", "as given", "transposed"),
    "cut": ("", "rows", "columns"),
    "blocks": (0.125, 0.5, 1, 2, 4),
    "tasks": (0.125, 0.25, 1, 2, 4),
    "threads": ("", "one", "all", "all"),
}


def random_tuning(rng, result):
    chosen = {field: rng.choice(values) for field, values in CHOICES.items()}
    return Tuning(result.numel(), torch.get_num_threads(), **chosen)


def run(instruction_set, operation, operands, results, tuning):
    plan = contraction_plan(operation, operands, results)
    plan = dataclasses.replace(plan, steps=(dataclasses.replace(plan.steps[0], tuning=tuning),))
    LoadedPlan(plan, Options(isa=instruction_set))(*operands, *results)
    return results


@pytest.mark.parametrize(
    ("check", "more"),
    [
        (test_matmul.test_random_shapes_and_strides, ()),
        (test_matmul.test_several_products_scaled_or_packed, ()),
        (test_matmul.test_long_k_is_split, ()),
        (test_quantized_kernels.test_random_quantized_weights, ()),
        (test_convolution.test_random_convolutions, ()),
        (test_convolution.test_random_filter_gradients, ()),
        (test_convolution.test_random_folds, ()),
        (test_convolution.test_random_poolings, ()),
        (test_winograd.test_random_shapes, ("high",)),
        (test_attention.test_random_attention, ()),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_any_tuning_gives_the_right_result(check, more, dtype, monkeypatch):
    rng = random.Random(check.__name__)

    def contract(instruction_set, operation, operands, results):
        algorithm = rng.choice(["", "direct", "winograd 2", "winograd 4"])
        tuning = random_tuning(rng, results[0])._replace(algorithm=algorithm)
        return run(instruction_set, operation, operands, results, tuning)

    monkeypatch.setitem(check.__globals__, "contract", contract)
    with threads(3):
        check(Options().isa, dtype, *more)


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        (Matmul(), [(130, 2500), (2500, 300), (130, 300)]),
        (Matmul(), [(2, 700), (700, 900), (2, 900)]),
        (Convolution(test_convolution.PLAIN), [(2, 64, 20, 20), (96, 64, 3, 3), (2, 96, 20, 20)]),
        (Convolution(test_convolution.PLAIN, 64), [(2, 64, 40, 20), (64, 1, 3, 3), (2, 64, 40, 20)]),
    ],
)
def test_no_choice_but_the_algorithm_changes_a_bit(instruction_set, operation, shapes):
    rng = random.Random(0)
    a, b, out = (image(*shape) if len(shape) == 4 else torch.randn(shape) for shape in shapes)
    with threads(3):
        tunings = [None, *(random_tuning(rng, out) for _ in range(12))]
        results = [run(instruction_set, operation, [a, b, None], [out.clone()], each) for each in tunings]
    assert_same_bits(results[1:], results[:1] * 12)


def test_the_algorithm_holds_for_similar_sizes_and_any_number_of_threads():
    x, filters = image(2, 64, 20, 20), image(64, 64, 3, 3)

    def convolved(*tuning):
        operation, chosen = Convolution(test_convolution.PLAIN), Tuning(*tuning) if tuning else None
        return run(Options().isa, operation, [x, filters, None], [x.clone()], chosen)[0]

    usual, direct = convolved(), convolved(x.numel(), torch.get_num_threads(), "direct")
    assert not torch.equal(direct, usual)
    assert torch.equal(convolved(x.numel() // 2, 77, "direct"), direct)
    assert torch.equal(convolved(x.numel() * 3, 77, "direct"), usual)
    assert torch.equal(convolved(x.numel(), 77, "winograd 4"), usual)  # the precision does not allow it


@pytest.mark.parametrize("choice", [{"cut": "diagonal"}, {"blocks": 0}, {"tasks": 1e9}])
def test_a_choice_that_does_not_exist_is_refused(choice):
    x = torch.ones(4, 4)
    with pytest.raises(ValueError, match="invalid plan: a tuning"):
        run(Options().isa, Matmul(), [x, x, None], [x.clone()], Tuning(16, 1, **choice))
