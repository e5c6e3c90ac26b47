import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
import transformers as hf

import dvm_fusion
from tests.harness.compilers import watch
from tests.harness.model_checks import assert_each_close
from tests.harness.models import VOCABULARY, build_model
from tests.harness.processes import REPOSITORY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Why is the sea salty?", "Name three rivers in Europe, and say where each one ends."]


def example():
    return runpy.run_path(REPOSITORY / "examples" / "serve.py")


@torch.no_grad()
def test_a_saved_decoder_takes_a_prompt_and_then_tokens(tmp_path, our_contractions):
    serve, ids = example(), torch.randint(VOCABULARY, (1, 12))
    model = serve["quantized"](build_model("llama", layers=1).eval())
    serve["save_decoder"](model, tmp_path / "model.dvm", 16)
    state = dvm_fusion.load(tmp_path / "model.dvm").new_state()
    steps = [watch(state, part) for part in ids.split([7, 1, 1, 3], 1)]
    assert_each_close(torch.stack([step.result for step in steps], 1), model(ids).logits[:, [6, 7, 8, 11]])
    assert all("dvm::attention" in step.contractions and not step.aten for step in steps)


def test_a_character_is_not_streamed_in_halves():
    tokenizer = SimpleNamespace(decode=lambda tokens: bytes(tokens).decode(errors="replace"))
    assert list(example()["pieces"](tokenizer, "a海b".encode())) == ["a", "海", "b", "\n"]


def eager_answers():
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    model = example()["quantized"](hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
        tokens = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.size(1) :]
        yield tokenizer.decode(tokens, skip_special_tokens=True) + "\n"


@pytest.mark.slow
def test_server_answers_as_eager_does_and_saves_its_model_once(tmp_path):
    expected, saved = list(eager_answers()), []
    models = os.environ.get("HF_HOME", Path.home() / ".cache" / "huggingface")
    env = os.environ | {"HOME": str(tmp_path), "HF_HOME": str(models)}
    command = [sys.executable, REPOSITORY / "examples" / "serve.py", "--port", "0", "--tokens", "12"]
    for threads in "21":
        with subprocess.Popen(
            command, env=env | {"OMP_NUM_THREADS": threads}, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                url = next(line for line in server.stdout if "listening" in line).split()[-1]

                def ask(prompt, url=url):
                    return (
                        build_opener(ProxyHandler({})).open(url, prompt.encode(), timeout=120).read().decode()
                    )

                assert list(ThreadPoolExecutor(2).map(ask, PROMPTS)) == expected
                with pytest.raises(HTTPError, match="fewer than 512 tokens"):
                    ask("sea " * 600)
            finally:
                server.terminate()
        saved.append(
            {file.stat().st_mtime_ns for file in (tmp_path / ".cache" / "dvm-fusion-serve").iterdir()}
        )
    assert len(saved[0]) == 1 and saved[0] == saved[1]
