"""online-dispatch and mstx-patch, in one job, give each call of the model the same step number."""

import gc

import pytest
import torch
import transformers as hf

import mstx_patch
import online_dispatch
from tests.mstx_patch.support import contains, ranges

SGD, X = torch.optim.SGD, torch.ones(1, 4)


def gan(model):
    optimizers = [SGD([parameter]) for parameter in model.parameters()]
    for _ in range(3):
        for optimizer in optimizers:
            model(X).sum().backward()
            optimizer.step()
    optimizers[0].step()


def train(model, optimizer, steps):
    for _ in range(steps):
        model(X).sum().backward()
        optimizer.step()


def second_stage(model):
    train(model, SGD(model.parameters()), 2)
    gc.collect()
    train(model, SGD(model.parameters()), 4)


def idle_leader(model):
    first = SGD(model.parameters())
    train(model, first, 1)
    train(model, SGD(model.parameters()), 10)


def nested(model):
    class Wrapper(SGD):
        def step(self):
            inner.step()
            return super().step()

    inner = SGD(model.parameters())
    train(model, Wrapper(model.parameters()), 3)


def inference(model):
    for _ in range(3):
        torch.nn.Softplus()(model(X))


def generate(model):
    for _ in range(2):
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, min_new_tokens=3)


def t5():
    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes)).eval()


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (gan, [0, 1, 1, 2, 2, 3]),
        (second_stage, [0, 1, 2, 2, 3, 4]),
        (idle_leader, [0, *[1] * 8, 2, 3]),
        (nested, [0, 1, 2]),
        (inference, [0, 1, 2]),
        (generate, [0, 1, 2, 3, 4, 5]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_both_tools_number_the_steps_alike(tmp_path, job, expected):
    torch.compiler.reset()  # beside compiled code, mstx-patch leaves a model with hooks alone
    model, checked = t5() if job is generate else torch.nn.Linear(4, 4), []

    def note(*_):
        with mstx_patch.annotate("here"):
            checked.append(run.current_step)

    getattr(model, "lm_head", model).register_forward_hook(note)
    with mstx_patch.apply_mstx_patch(tmp_path / "trace"), online_dispatch.check(tmp_path, quiet=True) as run:
        job(model)
    steps, calls = ranges(tmp_path / "trace", "step"), ranges(tmp_path / "trace", "here")
    traced = [step["args"]["step"] for call in calls for step in steps if contains(step, call)]
    assert checked == traced == expected
