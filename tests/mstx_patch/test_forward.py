"""Watching one root model."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch

from mstx_patch import apply_mstx_patch

from .support import cli, counts, make_model, summary, train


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
        model[2](torch.ones(8))
    assert counts(trace)["forward"] == 3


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
    assert model._compiled_call_impl._torchdynamo_orig_callable == model._call_impl
