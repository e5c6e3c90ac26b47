"""Weights, read in place or frozen. A test module imports all, and defines `backend`."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from dvm_fusion._targets.host.constants import Constants

from .compilers import watch
from .contraction_suite import our_contractions, small_cnn, steps_of  # noqa: F401

FROZEN = {"freezing": True}


def remembered():
    return [entry for constants in Constants._by_plan.values() for entry in constants._entries.values()]


def test_weights_are_read_in_place(backend):
    model, x = small_cnn(), torch.randn(1, 3, 27, 27)
    compiled = torch.compile(model, backend=backend)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x))
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data += tensor.data // 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_freezing_folds_the_norms_and_packs_once(backend, dtype):
    exact, x = small_cnn().to(dtype).double(), torch.randn(2, 3, 27, 27).to(dtype)
    model = copy.deepcopy(exact).to(dtype)
    compiled = torch.compile(model, backend=backend, options=FROZEN)
    errors = [(each(x) - exact(x.double())).norm() for each in (compiled, model)]
    assert errors[0] < 2 * errors[1]
    activity = watch(compiled, x)
    assert activity.kernels and not activity.aten
    assert not any("batch_norm" in name for name in activity.kernels)


def test_frozen_model_sees_the_updates_that_torch_counts(backend):
    model, other, x = small_cnn(), small_cnn(), torch.randn(1, 3, 27, 27)
    compiled = torch.compile(lambda net: net(x), backend=backend, options=FROZEN)
    torch.testing.assert_close([compiled(model), compiled(other)], [model(x), other(x)])
    with torch.compiler.set_stance("fail_on_recompile"):
        model.load_state_dict(other.state_dict())
        torch.testing.assert_close(compiled(model), other(x))
        model[-1].weight.data = torch.randn_like(model[-1].weight) / 20
        torch.testing.assert_close(compiled(model), model(x))
        before = compiled(other)
        other[0].weight.data.zero_()  # what the manual warns of
        assert torch.equal(compiled(other), before)


def test_packed_weights_are_shared_between_shapes_and_go_with_the_model(backend):
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(50, 70), nn.ReLU(), nn.Linear(70, 33))
        compiled = torch.compile(lambda net, x: net(x), backend=backend, options=FROZEN)
        known = [*map(id, before := remembered())]
        for rows in (5, 1, 90):
            torch.testing.assert_close(compiled(model, x := torch.randn(rows, 50)), model(x))
    (packed,) = (weakref.ref(entry.results[0]) for entry in remembered() if id(entry) not in known)
    del model, before
    gc.collect()
    assert packed() is None


@pytest.mark.parametrize(("rows", "copies"), [(3, 0), (4, 1)])
def test_freezing_makes_no_copy_of_the_weights_for_a_few_vectors(backend, rows, copies):
    model, x = nn.Linear(50, 70).requires_grad_(False), torch.randn(rows, 50)
    compiled = torch.compile(lambda net: net(x), backend=backend, options=FROZEN)
    before = remembered()
    torch.testing.assert_close(compiled(model), model(x))
    assert len({*map(id, remembered())} - {*map(id, before)}) == copies
    assert steps_of(compiled, model)["matmul"] == 1


def test_freezing_leaves_alone_what_changes_or_is_returned(backend):
    class Counting(nn.Linear):
        def forward(self, x):
            self.bias.add_(1)
            return super().forward(x) + self.bias.exp(), (self.weight * 2)[0]

    model, x = Counting(40, 48).requires_grad_(False), torch.randn(8, 40)
    compiled = torch.compile(copy.deepcopy(model), backend=backend, options=FROZEN)
    for _ in range(3):
        torch.testing.assert_close(results := compiled(x), model(x))
        results[1].zero_()
    assert steps_of(compiled, x)["matmul"] == 1


def test_freezing_does_not_touch_training(backend):
    model, x = nn.Linear(40, 48), torch.randn(33, 40)
    compiled = torch.compile(model, backend=backend, options=FROZEN)
    for _ in range(2):
        ours, eager = (
            torch.autograd.grad(each(x).square().sum(), model.weight) for each in (compiled, model)
        )
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
        model.weight.data *= 2
