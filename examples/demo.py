"""Time a Hugging Face language model in eager PyTorch, under `fuse` and under `torch.compile`."""

import argparse
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable

import torch
import transformers

import dvm_fusion


def load(name: str | None) -> torch.nn.Module:
    torch.manual_seed(0)
    if name is None:
        config = transformers.GPT2Config(
            n_layer=4, n_embd=256, n_head=4, vocab_size=1000, bos_token_id=0, eos_token_id=0
        )
        return transformers.GPT2LMHeadModel(config).eval()
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(name, use_safetensors=True)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {name!r} as a causal language model: {error}")


def timed(fn: Callable[[], object]) -> float:
    start = time.perf_counter()
    fn()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a pretrained model's name or folder (default: a seeded GPT-2)")
    name = parser.parse_args().model or None
    print(
        "Loading the model, compiling it and timing it. For the default one, that takes about 15 seconds.",
        flush=True,
    )
    model = load(name).requires_grad_(False)
    ids = torch.randint(model.config.vocab_size, (2, 64))

    def eager() -> torch.Tensor:
        return model(input_ids=ids, use_cache=False).logits

    expected = eager()
    ways = {
        "eager": eager,
        "fuse": dvm_fusion.fuse(eager),
        "torch.compile": torch.compile(eager, backend="dvm"),
    }
    first = {way: timed(fn) for way, fn in ways.items()}
    error = max((fn() - expected).abs().max() for fn in ways.values())
    rounds = [{way: timed(fn) for way, fn in ways.items()} for _ in range(30)]
    later = {way: statistics.median(times[way] for times in rounds) for way in ways}
    report = dvm_fusion.explain(ways["fuse"])

    print(f"{name or 'GPT-2, 4 layers, seeded weights'}; batch 2 x 64, {torch.get_num_threads()} threads\n")
    print(str(report).splitlines()[0])
    for kernel, count in Counter(kernel.name for kernel in report.kernels).most_common():
        print(f"{count:5}x {kernel}")
    for (op, reason), count in Counter((each.op, each.reason) for each in report.fallbacks).most_common():
        print(f"{count:5}x {op}: {reason}")
    print(f"\nlargest error  {error:.1e}, in logits of up to {expected.abs().max():.1f}")
    print(f"\n{'':14}first call   later calls")
    for way in ways:
        print(f"{way:14}{first[way]:8.2f} s{later[way] * 1e3:11.1f} ms  {later['eager'] / later[way]:.2f}x")


if __name__ == "__main__":
    main()
