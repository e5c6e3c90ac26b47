"""The manual's recipe for Hugging Face's Trainer."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.harness.compilers import watch
from tests.harness.models import build_model, make_batch


def train(folder, backend=None):
    model = build_model("gpt2", layers=1, width=32)
    if backend:
        model.compile(backend=backend)
    settings = {"max_steps": 3, "save_steps": 3, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row} for row in make_batch("gpt2", batch=24)["input_ids"]]
    loss = (
        hf.Trainer(model, hf.TrainingArguments(folder, **settings), train_dataset=data).train().training_loss
    )
    return loss, load_file(folder / "checkpoint-3" / "model.safetensors")


@pytest.mark.parametrize("backend", ["dvm", pytest.param("inductor_npu", marks=pytest.mark.slow)])
def test_model_that_is_compiled_in_place_trains_and_saves_as_in_eager(backend, tmp_path):
    torch.compiler.reset()
    activity = watch(train, tmp_path / "compiled", backend)
    torch.testing.assert_close(activity.result, train(tmp_path / "eager"), rtol=1e-5, atol=1e-5)
    assert activity.kernels
