"""Serve a pretrained language model over HTTP on this machine, with int8 weights and streamed replies.

python examples/serve.py
curl -N localhost:8000 -d 'Why is the sea salty?'

The first start exports the model and saves it. Later starts load that file, and need only the tokenizer.
"""

import argparse
import contextlib
import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import dvm_fusion

CONTEXT = 512  # tokens of a prompt and its answer together
LONGEST_REQUEST = 1 << 16  # bytes
_CACHED = "keys", "values", "cumulative_length"


class Int8Linear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.scale = torch.nn.Buffer((linear.weight.detach().abs().amax(1) / 127).clamp(min=1e-30))
        self.codes = torch.nn.Buffer((linear.weight.detach() / self.scale[:, None]).round().to(torch.int8))
        self.bias = linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = torch.nn.functional.linear(x, self.codes.to(x.dtype)) * self.scale
        return y if self.bias is None else y + self.bias


def quantized(model: torch.nn.Module) -> torch.nn.Module:
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, Int8Linear(module))
    return model


class Decoder(torch.nn.Module):
    """Takes the next tokens, and gives the logits after them. Its KV cache is its buffers."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model, self.cache = model, hf.StaticCache(model.config, max_cache_len=context)
        with torch.no_grad():
            model(torch.zeros(1, 1, dtype=torch.long), past_key_values=self.cache)  # this allocates the cache
        self.cache.reset()
        for number, layer in enumerate(self.cache.layers):
            for name in _CACHED:
                self.register_buffer(f"{name}_{number}", getattr(layer, name))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        # The export puts tensors of its own in the buffers' places, and the cache has to update those.
        cache = copy.copy(self.cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        for number, layer in enumerate(cache.layers):
            vars(layer).update({name: self.get_buffer(f"{name}_{number}") for name in _CACHED})
        logits: torch.Tensor = self.model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return logits[:, -1]


def save_decoder(model: Any, path: Path, context: int = CONTEXT) -> None:
    """One program takes both a prompt and a single token."""
    length = {1: torch.export.Dim("length", min=1, max=context - 1)}
    example = torch.zeros(1, 2, dtype=torch.long)
    dvm_fusion.save(torch.export.export(Decoder(model, context), (example,), dynamic_shapes=(length,)), path)


def load_decoder(name: str) -> Any:
    folder = Path.home() / ".cache" / "dvm-fusion-serve"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{hashlib.sha256((name + Path(__file__).read_text()).encode()).hexdigest()[:16]}.dvm"
    if not path.exists():
        print(f"saving {name} as {path}, which happens once", flush=True)
        save_decoder(
            quantized(hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()), path
        )
    return dvm_fusion.load(path)


def answer(
    step: Callable[[torch.Tensor], torch.Tensor], ids: torch.Tensor, most: int, end: int
) -> Iterator[int]:
    for _ in range(min(most, CONTEXT - ids.size(1))):
        if (ids := step(ids).argmax(-1, keepdim=True)).item() == end:
            return
        yield int(ids)


def pieces(tokenizer: Any, tokens: Iterable[int]) -> Iterator[str]:
    """The text as it grows. A character may take several tokens, and is held back until it is whole."""
    seen, text, sent = [], "", 0
    for token in tokens:
        seen.append(token)
        text = tokenizer.decode(seen)
        if len(whole := text.rstrip("\N{REPLACEMENT CHARACTER}")) > sent:
            yield whole[sent:]
            sent = len(whole)
    yield text[sent:] + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    options = parser.parse_args()
    tokenizer, decoder = hf.AutoTokenizer.from_pretrained(options.model), load_decoder(options.model)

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
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            tokens = answer(decoder.new_state(), ids, options.tokens, tokenizer.eos_token_id)
            with contextlib.suppress(ConnectionError):  # the client has left
                for piece in pieces(tokenizer, tokens):
                    self.wfile.write(piece.encode())

    with (
        ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
