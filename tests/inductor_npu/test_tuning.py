"""Tuning contractions under max-autotune. No test here depends on what a clock says."""

import itertools
import json
import logging

import pytest
import torch
from torch import nn

import dvm_fusion
from inductor_npu._cli import main
from inductor_npu._inductor import backend
from inductor_npu._library import build
from inductor_npu._tuning import contractions, search
from tests.harness.compilers import assert_same_bits, threads, watch
from tests.harness.contractions import small_cnn
from tests.harness.model_checks import assert_each_close
from tests.harness.models import build_model

pytestmark = pytest.mark.usefixtures("our_contractions", "empty_cache")


@pytest.fixture(autouse=True)
def races(monkeypatch):
    """Each rival runs once, and the last one wins."""
    sizes = []

    def race(launches, args):
        sizes.append(len([launch(*args) for launch in launches]))
        return [1.0 / (number + 1) for number in range(len(launches))]

    for module in (search, contractions):
        monkeypatch.setattr(module, "race", race)
    monkeypatch.setattr(contractions, "_preemptions", lambda: 0)
    with threads(2):
        yield sizes


@pytest.fixture
def tunings(monkeypatch):
    """Of each contraction in the plans that have been tuned."""
    found = []

    def tuned(*args):
        plan = contractions.tuned(*args)
        found.extend(step.tuning for step in plan.all_steps() if hasattr(step, "tuning"))
        return plan

    for module in (backend, build):
        monkeypatch.setattr(module, "tuned", tuned)
    return found


def max_autotune(fn, **settings):
    torch.compiler.reset()
    return torch.compile(fn, backend="inductor_npu", mode="max-autotune", **settings)


def layer(x, weight):
    return (x @ weight).relu() @ weight


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_transformer_keeps_its_bits_and_a_repeated_layer_is_tuned_once(tunings, empty_cache, dynamic):
    model, ids = build_model("llama", layers=4).eval(), torch.randint(100, (2, 24))

    def forward(ids):
        return model(ids, use_cache=False).logits

    want = torch.compile(forward, backend="dvm", dynamic=dynamic)(ids)
    activity = watch(max_autotune(forward, dynamic=dynamic), ids)
    assert_same_bits(activity.result, want)
    assert "dvm::matmul" in activity.contractions
    assert {(each.layout, each.threads) for each in tunings} == {("transposed", "all"), ("", "all")}
    assert len([*empty_cache.glob("v1/*/tuning-*.json")]) <= len(tunings) / 2


def test_training_moves_statistics_once_and_draws_no_number(tunings):
    model = nn.Sequential(
        nn.Conv2d(8, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.Dropout(), nn.Conv2d(16, 8, 3, 2)
    )
    x = torch.randn(2, 8, 12, 12, requires_grad=True)

    def step(forward):
        torch.manual_seed(0), model[1].reset_running_stats()
        result = forward(x)
        gradients = torch.autograd.grad(result.square().sum(), (x, *model.parameters()))
        return result, gradients, model[1].running_mean.clone(), torch.rand(3)

    assert_each_close(step(max_autotune(model)), step(model))
    assert len(tunings) > 4 and all(tunings)
    assert "winograd 2" in {each.algorithm for each in tunings}


@torch.no_grad()
def test_the_algorithm_is_left_alone_if_results_must_be_deterministic(tunings):
    torch.use_deterministic_algorithms(True)
    try:
        max_autotune(nn.Conv2d(16, 16, 3))(torch.randn(1, 16, 9, 9))
    finally:
        torch.use_deterministic_algorithms(False)
    assert [(each.algorithm, each.blocks) for each in tunings] == [("", 2)]


def test_results_are_stored_for_each_number_of_threads_and_a_damaged_one_is_found_again(
    tunings, races, empty_cache
):
    args = torch.randn(40, 64), torch.randn(64, 64)

    def count_races():
        races.clear(), tunings.clear()
        torch.testing.assert_close(max_autotune(layer)(*args), layer(*args), rtol=1e-4, atol=1e-3)
        assert [each.blocks for each in tunings] == [2, 2]
        return len(races)

    first = count_races()
    assert (first > 0, count_races()) == (True, 0)
    one, other = empty_cache.glob("v1/*/tuning-*.json")
    one.write_text("{")
    other.write_text(json.dumps(json.loads(other.read_text()) | {"choices": {"blocks": 1000}}))
    assert count_races() == first
    with threads(1):
        assert 0 < count_races() < first


def test_nothing_is_kept_from_a_busy_machine(tunings, empty_cache, monkeypatch, caplog):
    monkeypatch.setattr(contractions, "_preemptions", itertools.count(step=10**6).__next__)
    args = torch.ones(40, 64), torch.ones(64, 64)
    with caplog.at_level(logging.WARNING, "inductor_npu"):
        assert torch.equal(max_autotune(layer)(*args), layer(*args))
    assert (tunings, [*empty_cache.glob("v1/*/*")]) == ([None, None], [])
    assert "other programs are using the processor" in caplog.text


def test_an_epilogue_that_fails_on_made_up_values_is_not_tuned(tunings):
    def fn(x, divisors):
        return (x @ x).long() // divisors

    args = torch.ones(64, 64), torch.full((64, 64), 3)
    assert torch.equal(max_autotune(fn)(*args), fn(*args))
    assert tunings == [None]


@pytest.mark.parametrize(("flags", "is_tuned"), [((), True), (("--no-tuning",), False)])
def test_a_library_holds_its_tunings(tunings, tmp_path, monkeypatch, flags, is_tuned):
    written = []
    monkeypatch.setattr("inductor_npu._native.compiler.Compiler.build", lambda *_: None)
    stored = build.stored
    monkeypatch.setattr(build, "stored", lambda *args: written.append(stored(*args)) or written[0])
    dvm_fusion.save(
        torch.export.export(small_cnn().eval(), (torch.randn(1, 3, 32, 32),)), tmp_path / "net.dvm"
    )
    assert main(["build", str(tmp_path / "net.dvm"), "-o", str(tmp_path / "out"), *flags]) == 0
    assert (any(tunings), b"measured_threads" in written[0]) == (is_tuned, is_tuned)
