"""Telling evaluation from training, in loops as people write them."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, random_split

from mstx_patch import apply_mstx_patch
from mstx_patch._record import writer

from .support import cli, contains, counts, make_loader, make_model, ranges, summary, train, wait_until


class Validation(torch.utils.data.Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.ones(4)


def usual(model):
    model.eval()
    with torch.no_grad():
        for inputs in DataLoader(Validation()):
            model(inputs)
    model.train()


def without_eval(model):
    with torch.inference_mode():
        for inputs in DataLoader(Validation()):
            model(inputs)


def without_no_grad(model):
    model.train(False)
    for inputs in DataLoader(Validation()):
        model(inputs)
    model.train()


def never_back_to_train(model):
    model.eval()
    for inputs in DataLoader(Validation()):
        with torch.no_grad():
            model(inputs)


def of_a_copy(model):
    average = copy.deepcopy(model)
    for inputs in DataLoader(Validation()):
        with torch.no_grad():
            average(inputs)


def without_a_loader(model):
    with torch.no_grad():
        for _ in range(5):
            model(torch.ones(4))


def in_one_call(model):
    model.eval()
    with torch.no_grad():
        model(torch.ones(5, 4))
    model.train()


def count_of(trace, *names):
    phases = summary(trace)["phases"]
    return [phases.get(name, {"count": 0})["count"] for name in names]


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize(
    ("evaluate", "batches", "calls"),
    [
        (usual, 7, 5),
        (without_eval, 7, 5),
        (without_no_grad, 7, 5),
        (never_back_to_train, 7, 5),
        (of_a_copy, 7, 5),
        (without_a_loader, 0, 5),
        (in_one_call, 0, 1),
    ],
)
def test_its_loader_and_forward_passes_are_kept_apart(trace, evaluate, batches, calls, measured):
    model, loader = make_model(), make_loader(4)
    optimizer = torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace, model=model if measured else None):
        for _ in range(3):
            for (inputs,) in loader:
                model(inputs).sum().backward()
                optimizer.step()
            evaluate(model)
    assert count_of(trace, "step", "dataloader", "forward", "backward") == [12, 18, 12, 12]
    parts = ["evaluation", "dataloader (evaluation)", "forward (evaluation)"]
    assert count_of(trace, *parts) == [3, 3 * batches, 3 * calls]
    assert summary(trace)["phases"]["forward"]["derived"] != measured
    assert not any(
        contains(each, back) for each in ranges(trace, "evaluation") for back in ranges(trace, "backward")
    )


def test_in_the_middle_of_an_epoch_and_on_a_part_of_the_same_dataset(trace):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    training, validation = (DataLoader(part) for part in random_split(make_loader(10).dataset, [18, 2]))
    with apply_mstx_patch(trace):
        for index, (inputs,) in enumerate(training):
            model(inputs).sum().backward()
            optimizer.step()
            if index % 6 == 5:
                with torch.no_grad():
                    [model(inputs) for (inputs,) in validation]
    assert count_of(trace, "dataloader", "evaluation", "dataloader (evaluation)") == [20, 3, 12]
    assert {each["args"]["dataset"] for each in ranges(trace, "dataloader")} == {"TensorDataset"}


def distil(model, inputs, others):
    with torch.no_grad():
        target = sum(others["teacher"](inputs) for _ in range(2))
    return (model(inputs) - target).sum()


def frozen_backbone(model, inputs, _):
    model[0].eval()
    with torch.no_grad():
        features = model[0](inputs)
    return model[2](features).sum()


def own_targets(model, inputs, _):
    with torch.no_grad():
        target = model(inputs + 1)
    return (model(inputs) - target).sum()


def in_eval_mode(model, inputs, _):
    model.eval()
    return (model(inputs) - model(inputs + 1)).sum()


def recomputed(model, inputs, _):
    return checkpoint(model, inputs.requires_grad_(), use_reentrant=True).sum()


@pytest.mark.parametrize("loss", [distil, frozen_backbone, own_targets, in_eval_mode, recomputed])
def test_training_that_looks_like_it_is_none(trace, loss):
    model, others = make_model(), {"teacher": make_model().eval()}
    with apply_mstx_patch(trace):
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            for (inputs,) in make_loader(6):
                loss(model, inputs, others).backward()
                optimizer.step()
                optimizer.zero_grad()
    assert counts(trace) == {"step": 12, "dataloader": 16, "backward": 12, "optimizer": 12}


@pytest.mark.parametrize("optimizer_exists", [False, True])
def test_one_before_training_does_not_shift_the_steps(trace, optimizer_exists):
    model = make_model()
    with apply_mstx_patch(trace):
        optimizer = torch.optim.SGD(model.parameters()) if optimizer_exists else None
        usual(model)
        train(3, model, optimizer)
    assert [step["args"] for step in ranges(trace, "step")][-3:] == [{"step": index} for index in range(3)]
    assert count_of(trace, "step", "evaluation", "forward (evaluation)", "forward") == [3, 1, 5, 3]


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, inputs):
        return self.module(inputs)


@pytest.mark.parametrize("wrap", [Wrapper, lambda model: torch.compile(Wrapper(model), backend="eager")])
def test_of_the_bare_model_when_a_wrapper_trains(trace, wrap):
    model = make_model()
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace):
        train(9, wrapped, optimizer)
        in_one_call(model)
        train(1, wrapped, optimizer)
    assert count_of(trace, "evaluation", "forward (evaluation)", "forward") == [1, 1, 10]


def test_in_a_compiled_function_it_is_known_by_its_loader(trace):
    model = make_model()
    optimizer, forward = (
        torch.optim.SGD(model.parameters()),
        torch.compile(lambda x: model(x), backend="eager"),
    )
    with apply_mstx_patch(trace):
        for _ in range(2):
            train(3, forward, optimizer)
            model.eval()
            for inputs in DataLoader(Validation()):
                with torch.no_grad():
                    forward(inputs)
            model.train()
    assert count_of(trace, "evaluation", "dataloader (evaluation)", "dataloader") == [2, 14, 10]


def test_one_that_is_under_way_is_not_taken_for_training(trace, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0.01)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace):
        train(2, model, optimizer)
        usual(model)
        wait_until(
            lambda: cli("summary", trace).status == 0 and count_of(trace, "forward (evaluation)") == [5]
        )
        assert summary(trace)["notes"][-1] == "Still open at the end on rank 0: evaluation."
        assert count_of(trace, "forward", "evaluation") == [2, 0]


def test_one_that_raises_is_recorded_up_to_there(trace):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace), contextlib.suppress(RuntimeError):
        train(2, model, optimizer)
        with torch.no_grad():
            model.eval()(torch.ones(3))
    assert count_of(trace, "evaluation", "forward (evaluation)") == [1, 1]
