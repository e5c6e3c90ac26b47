import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
import transformers as hf

from tests.harness.processes import REPOSITORY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Why is the sea salty?", "Name three rivers in Europe, and say where each one ends."]


def eager_answers():
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
        tokens = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.size(1) :]
        yield tokenizer.decode(tokens, skip_special_tokens=True) + "\n"


@pytest.mark.slow
def test_server_answers_as_eager_does_and_compiles_once_for_each_number_of_threads(tmp_path):
    expected, saved = list(eager_answers()), []
    models = os.environ.get("HF_HOME", Path.home() / ".cache" / "huggingface")
    env = os.environ | {"HOME": str(tmp_path), "HF_HOME": str(models)}
    command = [sys.executable, REPOSITORY / "examples" / "serve.py", "--port", "0", "--tokens", "12"]
    for threads in "221":
        with subprocess.Popen(
            command, env=env | {"OMP_NUM_THREADS": threads}, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                url = server.stdout.readline().split()[-1]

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
    assert len(saved[0]) == 1 and saved[0] == saved[1] < saved[2]
