"""Weights, read in place or frozen."""

import copy
import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from dvm_fusion._targets.host.constants import Constants
from tests.harness.compilers import threads, watch
from tests.harness.contractions import small_cnn, steps_of

pytestmark = pytest.mark.usefixtures("our_contractions")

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
    assert any("batch_norm" in name for name in activity.kernels) is (dtype != torch.float32)


@torch.no_grad()
def test_norm_is_not_folded_into_filters_that_would_underflow(backend):
    model = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)).eval().half()
    model[0].weight.fill_(1e-3), model[1].weight.fill_(1e-5)
    activity = watch(
        torch.compile(model, backend=backend, options=FROZEN), torch.full((1, 8, 4, 4), 1e3).half()
    )
    torch.testing.assert_close(activity.result, torch.full((1, 8, 4, 4), 8e-5).half(), rtol=2e-3, atol=0)
    assert activity.contractions


def test_frozen_model_sees_new_weights(backend):
    model, other, x = small_cnn(), small_cnn(), torch.randn(1, 3, 27, 27)
    compiled = torch.compile(lambda net: net(x), backend=backend, options=FROZEN)
    torch.testing.assert_close([compiled(model), compiled(other)], [model(x), other(x)])
    with torch.compiler.set_stance("fail_on_recompile"):
        model.load_state_dict(other.state_dict())
        torch.testing.assert_close(compiled(model), other(x))
        model[-1].weight.data = torch.randn_like(model[-1].weight) / 20
        torch.testing.assert_close(compiled(model), model(x))


def fused_step(model, x):
    with torch.enable_grad():
        model.requires_grad_(True)(x).sum().backward()
    torch.optim.AdamW(model.parameters(), 0.01, fused=True).step()
    model.requires_grad_(False)


def update_in_inference_mode(model, x):
    with torch.inference_mode():
        model[-1].weight.data.mul_(2)


def through_numpy(model, x):
    model[-1].weight.detach().numpy()[3, 5] += 1


CHANGES = {
    "fused optimizer": fused_step,
    "running statistics": lambda model, x: (model.train()(x), model.eval()),
    "data": lambda model, x: model[0].weight.data[1, 1].add_(1),
    "inference mode": update_in_inference_mode,
    "numpy": through_numpy,
}


@torch.no_grad()
@pytest.mark.parametrize("change", CHANGES)
def test_frozen_model_sees_every_write(backend, change):
    model, x = small_cnn(), torch.randn(5, 3, 27, 27)
    # The second graph must see a write that the first has already noticed.
    graphs = [(torch.compile(model, backend=backend, options=FROZEN, dynamic=False), x[n:]) for n in (0, 3)]
    for _ in range(3):
        for compiled, images in graphs:
            torch.testing.assert_close(compiled(images), model(images))
            assert not watch(compiled, images).aten, "it has computed its constants again"
        before = model(x)
        CHANGES[change](model, x)
        assert not torch.allclose(model(x), before, atol=1e-4)


def test_model_that_was_made_in_inference_mode_is_watched(backend):
    with torch.inference_mode():
        model, x = nn.Linear(50, 70), torch.randn(9, 50)
        compiled = torch.compile(model, backend=backend, options=FROZEN)
        for _ in range(2):
            torch.testing.assert_close(compiled(x), model(x))
            assert not watch(compiled, x).aten
            model.weight.mul_(2)


@torch.no_grad()
@pytest.mark.parametrize("when", ["before", "after", "from the start"])
def test_weight_that_numpy_holds_is_not_frozen(backend, when):
    model, x = nn.Linear(50, 70), torch.randn(9, 50)
    compiled = torch.compile(model, backend=backend, options=FROZEN)
    if when == "after":
        compiled(x)
    array = model.weight.detach().numpy()
    if when == "from the start":
        model.weight.data = torch.from_numpy(array := array.copy())
    for _ in range(3):
        torch.testing.assert_close(compiled(x), model(x))
        array += 0.01
    assert when == "after" or not watch(compiled, x).aten


@torch.no_grad()
def test_weights_from_a_safetensors_file_are_frozen_and_watched(backend, tmp_path):
    model, x, path = nn.Linear(50, 70), torch.randn(9, 50), tmp_path / "model.safetensors"
    save_file(model.state_dict(), path)
    model.load_state_dict(load_file(path), assign=True)
    compiled, known = torch.compile(model, backend=backend, options=FROZEN), remembered()
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x))
        assert not watch(compiled, x).aten
        assert len({*map(id, remembered())} - {*map(id, known)}) == 1
        model.weight.data[3, 5] += 1


@torch.no_grad()
def test_weight_that_is_replaced_by_its_transpose(backend):
    model, x = nn.Linear(64, 64), torch.randn(9, 64)
    compiled = torch.compile(model, backend=backend, options=FROZEN)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x))
        model.weight.data = model.weight.data.t()
    assert steps_of(compiled, x)["matmul"] == 1


@torch.no_grad()
def test_compiled_update_of_a_frozen_weight_is_seen(backend):
    def halve(weights):
        for weight in weights:
            weight.mul_(weight.sum(0).sigmoid())

    model, x = nn.Sequential(*(nn.Linear(700, 700) for _ in range(5))), torch.randn(9, 700)
    compiled, update = (
        torch.compile(model, backend=backend, options=FROZEN),
        torch.compile(halve, backend=backend),
    )
    with threads(2):
        for _ in range(3):  # from the second time on, the update's threads stay together
            torch.testing.assert_close(compiled(x), model(x))
            update([layer.weight for layer in model])
    assert steps_of(compiled, x)["matmul"] == 5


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
