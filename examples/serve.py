"""Serve a pretrained language model over HTTP on this machine. Only the first start compiles.

python examples/serve.py
curl localhost:8000 -d 'Why is the sea salty?'
"""

import argparse
import contextlib
import hashlib
import sys
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import dvm_fusion

CONTEXT = 512  # tokens of a prompt and its answer together
LONGEST_REQUEST = 1 << 16  # bytes


def step(model: Any, token: torch.Tensor, cache: hf.StaticCache) -> torch.Tensor:
    return model(token, past_key_values=cache, use_cache=True).logits[:, -1].argmax(-1, keepdim=True)


def prefill(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, hf.StaticCache]:
    """The prompt runs eagerly, since a saved function takes only the sizes that it was compiled for."""
    cache = hf.StaticCache(model.config, max_cache_len=CONTEXT)
    return step(model, ids, cache), cache


def own_file(*settings: str) -> Path:
    """It is a pickle, so it stays in a folder of the user's own.

    A saved function checks the versions and the number of threads, so each combination gets a file.
    """
    folder = Path.home() / ".cache" / "dvm-fusion-serve"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    versions = sys.version, torch.__version__, hf.__version__, dvm_fusion.__version__, torch.get_num_threads()
    return (
        folder / hashlib.sha256(repr((settings, versions, Path(__file__).read_text())).encode()).hexdigest()
    )


@torch.no_grad()
def compiled_step(model: Any, backend: str, saved: Path) -> Callable[..., torch.Tensor]:
    if not saved.exists():
        options = {"guard_filter_fn": dvm_fusion.keep_savable_guards}
        compiled: Any = torch.compile(step, backend=backend, fullgraph=True, options=options)
        example = model, *prefill(model, torch.tensor([[1, 2]]))
        compiled.aot_compile((example, {})).save_compiled_function(str(saved))
    with saved.open("rb") as file:
        return torch.compiler.load_compiled_function(file)


@torch.no_grad()
def answer(model: Any, fast_step: Callable[..., torch.Tensor], ids: torch.Tensor, most: int) -> Iterator[int]:
    token, cache = prefill(model, ids)
    for _ in range(min(most, CONTEXT - ids.size(1))):
        if token.item() == model.config.eos_token_id:
            return
        yield int(token)
        token = fast_step(model, token, cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    parser.add_argument("--backend", choices=("dvm", "inductor_npu"), default="dvm")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    options = parser.parse_args()
    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    fast_step = compiled_step(model, options.backend, own_file(options.model, options.backend))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal() or int(length) > LONGEST_REQUEST:
                self.send_error(HTTPStatus.BAD_REQUEST, f"send a prompt of at most {LONGEST_REQUEST} bytes")
                return
            chat = [{"role": "user", "content": self.rfile.read(int(length)).decode(errors="replace")}]
            ids = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            ).input_ids
            if ids.size(1) >= CONTEXT:
                self.send_error(HTTPStatus.BAD_REQUEST, f"the prompt must have fewer than {CONTEXT} tokens")
                return
            text = tokenizer.decode(list(answer(model, fast_step, ids, options.tokens)))
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

    with (
        ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
