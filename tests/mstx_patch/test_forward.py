"""Watching one root model."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch

from mstx_patch import apply_mstx_patch, mark

from .support import cli, contains, counts, events, make_model, ranges, summary, train


def test_forward_is_measured_for_the_watched_model_only(trace):
    model = make_model()
    before = dict(vars(model))
    with apply_mstx_patch(trace, model=model):
        train(3, model)
        make_model()(torch.ones(4))
    assert counts(trace)["forward"] == 3
    assert not summary(trace)["phases"]["forward"]["derived"]
    assert "derived" not in cli("summary", trace).out
    assert vars(model) == before


def test_without_a_model_the_summary_derives_forward_and_says_so(trace):
    with apply_mstx_patch(trace):
        train(3)
    assert "forward" not in counts(trace)
    assert summary(trace)["phases"]["forward"]["derived"]
    assert "forward is derived" in cli("summary", trace).out


def test_auto_finds_the_root_that_the_optimizer_updates(trace):
    model, teacher = make_model(), make_model()
    with apply_mstx_patch(trace, model="auto"):
        train(4, model, torch.optim.SGD(model[2].parameters()))
        teacher(torch.ones(4))
    assert counts(trace)["forward"] == 3


@pytest.mark.parametrize(("named", "steps"), [(False, 5), (True, 6)])
def test_parts_are_measured_where_the_root_is_never_called(trace, named, steps):
    model = torch.nn.ModuleDict(
        {"encoder": make_model(), "heads": torch.nn.ModuleList([torch.nn.Linear(1, 1)])}
    )
    with apply_mstx_patch(trace, model=model if named else "auto"):
        train(6, lambda x: model["heads"][0](model["encoder"](x)), torch.optim.SGD(model.parameters()))
    assert counts(trace)["forward"] == 2 * steps
    assert "--forward" not in cli("summary", trace).out


def test_a_larger_model_around_the_watched_one_does_not_hide_it(trace):
    model = make_model()
    whole = torch.nn.Sequential(torch.nn.Linear(4, 4), model)
    whole[0].register_forward_hook(lambda *_: mark("outside"))
    with apply_mstx_patch(trace, model=model):
        train(3, whole)
    outside = [event for event in events(trace) if event["name"] == "outside"]
    assert counts(trace)["forward"] == 3
    assert not any(contains(call, each) for call in ranges(trace, "forward") for each in outside)


def test_the_summary_does_not_advise_what_was_done_already(trace):
    model = make_model()
    with apply_mstx_patch(trace, model="auto"):
        train(3, torch.compile(lambda x: model(x), backend="eager"), torch.optim.SGD(model.parameters()))
    text = " ".join(cli("summary", trace).out.split())
    assert "--forward" not in text and "those inside a compiled function cannot be" in text


def test_auto_says_when_there_is_no_model(trace, faults):
    with apply_mstx_patch(trace, model="auto"):
        torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    assert faults() == ["mstx-patch found no model with the optimizer's parameters: forward is derived."]


def test_a_second_call_can_name_the_model(trace):
    model = make_model()
    with apply_mstx_patch(trace):
        apply_mstx_patch(model=model)
        train(2, model)
    assert counts(trace)["forward"] == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model._replicate_for_data_parallel(),
        torch.jit.script,
    ],
    ids=["deepcopy", "pickle", "replica", "script"],
)
def test_a_copy_of_the_watched_model_is_its_own(trace, duplicate):
    model = make_model()
    with apply_mstx_patch(trace, model=model):
        torch.testing.assert_close(duplicate(model)(torch.ones(4)), make_model()(torch.ones(4)))
    assert counts(trace) == {}


def test_a_shallow_copy_that_keeps_all_attributes_runs_as_itself(trace):
    class Scaled(torch.nn.Linear):
        scale = 1

        def forward(self, inputs):
            return inputs * self.scale

        def __getstate__(self):  # As in Lightning's modules and nn.LSTM.
            return dict(vars(self))

    model = Scaled(1, 1)
    with apply_mstx_patch(trace):
        assert model(3) == 3
        double = copy.copy(model)
        double.scale = 2
        assert (model(3), double(3)) == (3, 6)
        del model
        assert double(3) == 6
    assert double(3) == 6


def test_calling_eval_in_every_step_does_not_keep_the_search_for_models_going(trace):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace):
        for _ in range(100):
            model[0].eval()
            model(torch.ones(4)).backward()
            optimizer.step()
        assert vars(torch.nn.Module)["_compiled_call_impl"] is None
    assert counts(trace)["step"] == 100


def test_a_saved_wrapper_that_keeps_all_its_attributes_does_not_need_us(trace):
    model, file = torch.compile(make_model(), backend="eager"), io.BytesIO()
    with apply_mstx_patch(trace, model=model):
        torch.save(model, file)
        assert copy.deepcopy(model)._compiled_call_impl is None
    assert b"mstx_patch" not in file.getvalue()


def test_watching_does_not_keep_the_model_alive(trace):
    model = make_model()
    with apply_mstx_patch(trace, model=model):
        gc.disable()
        try:
            reference = weakref.ref(model)
            del model
            assert reference() is None
        finally:
            gc.enable()


def test_compiling_in_place_later_is_followed_and_survives_removal(trace):
    model = make_model()
    with apply_mstx_patch(trace, model=model):
        model.compile(backend="eager")
        train(3, model)
    assert counts(trace)["forward"] == 3
    assert inspect.isfunction(model._compiled_call_impl)  # Dynamo's wrapper; ours is an object
    assert inspect.unwrap(model._compiled_call_impl) == model._call_impl
