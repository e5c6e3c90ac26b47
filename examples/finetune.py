"""Fine-tune a language model on several ranks: checked, then compiled, and traced throughout.

GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 examples/finetune.py --backend dvm
"""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, RandomSampler

import mstx_patch
import online_dispatch

BATCH, LENGTH = 4, 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["dvm", "inductor_npu", "eager"], default="dvm")
    parser.add_argument("--model", help="a pretrained model's name or folder (default: a seeded GPT-2)")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--fsdp", action="store_true", help="shard with FSDP2 instead of using DDP")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations in backward")
    parser.add_argument("--out", type=Path, default=Path("finetune-out"))
    args = parser.parse_args()
    if args.steps < 3:
        parser.error("--steps must be at least 3: one to check, one to compile and one to profile")
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if "RANK" not in os.environ:
        parser.error("start it with torchrun --nproc-per-node 2")
    return args


def load(name: str | None, text: str) -> tuple[transformers.PreTrainedModel, list[int]]:
    """The model, and the text as its tokens. The seeded model reads bytes."""
    if name is None:
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            n_layer=2, n_embd=128, n_head=4, vocab_size=256, bos_token_id=0, eos_token_id=0
        )
        return transformers.GPT2LMHeadModel(config), list(text.encode())
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, use_safetensors=True)
        return model, transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {name!r} as a causal language model: {error}")


def batches(tokens: list[int], steps: int) -> DataLoader:
    if len(tokens) < LENGTH:
        sys.exit(f"the text has {len(tokens)} tokens, and needs at least {LENGTH}")
    windows = torch.tensor(tokens).unfold(0, LENGTH, 1)
    return DataLoader(windows, BATCH, sampler=RandomSampler(windows, num_samples=steps * BATCH))


def distribute(model: transformers.PreTrainedModel, fsdp: bool) -> tuple[torch.nn.Module, list]:
    """The model to call, and the modules to compile."""
    if not fsdp:
        replicated = DistributedDataParallel(model)
        return replicated, [replicated]
    # FSDP2 gathers weights in hooks that are not compiled, so each block is a graph of its own.
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model, blocks


def count_kernels(work: Callable[[], None]) -> Counter[str]:
    with torch.profiler.profile() as profile:
        work()
    names = (event.name for event in profile.events())
    return Counter(name for name in names if name.startswith(("dvm_", "inductor_npu_")))


def exact_loss(logits: torch.Tensor, labels: torch.Tensor, **_: object) -> torch.Tensor:
    """Eager's float32 softmax over a real vocabulary is off by 1e-5, and Adam magnifies that."""
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).double(), labels[:, 1:].flatten())


def finetune(args: argparse.Namespace, rank: int) -> dict[str, object]:
    model, tokens = load(args.model, args.text.read_text())
    model.train()
    model.loss_type = "ForCausalLM"  # GPT-2 leaves it unset, and the warning about that breaks the graph
    if args.backend == "eager":
        model.loss_function = exact_loss
    if args.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model, to_compile = distribute(model, args.fsdp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5 if args.model else 1e-3)
    torch.manual_seed(1 + rank)  # each rank draws its own batches and dropout masks
    loader = iter(batches(tokens, args.steps))
    losses, norms = [], []

    def step() -> None:
        ids = next(loader)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        norms.append((norm.full_tensor() if isinstance(norm, DTensor) else norm).item())
        if rank == 0:
            print(f"step {len(losses) - 1:3}  loss {losses[-1]:.4f}  gradient norm {norms[-1]:.4f}")

    # Before compiling, so that each op is checked by itself and not as a part of a graph.
    with online_dispatch.check(args.out / "check", stop_on_failure=True):
        step()
    if args.backend != "eager":
        for module in to_compile:
            module.compile(backend=args.backend)
    for _ in range(args.steps - 2):
        step()
    kernels = count_kernels(step)
    if rank == 0:
        print(f"the last step launched {kernels.total()} fused kernels")
    return {"losses": losses, "gradient_norms": norms, "kernels": kernels}


def main() -> None:
    args = parse_arguments()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    with mstx_patch.apply_mstx_patch(args.out / "trace"):
        result = finetune(args, rank)
    (args.out / f"rank{rank}.json").write_text(json.dumps(result, indent=2))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
