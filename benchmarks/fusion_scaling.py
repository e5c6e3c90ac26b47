"""How the compiler's own time grows with a graph's size. Tracing is not counted."""

import argparse
import gc
import sys
import time
from collections.abc import Callable

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from dvm_fusion._entry.pipeline import make_plan
from dvm_fusion._loader import LoadedPlan
from dvm_fusion._options import Options

Block = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# Five nodes each.
BLOCKS: dict[str, Block] = {
    "chain": lambda x, w: ((x * 0.5 + w).tanh() - w).abs(),
    "diamonds": lambda x, w: x.sin() * x.cos() + x * w,
    "reductions": lambda x, w: (x - x.amax(0, keepdim=True)) * x.sum(1, keepdim=True) + w,
    "around matmul": lambda x, w: (x @ w).relu() * 0.5 + x + w,
}


def seconds_to_fuse(block: Block, nodes: int) -> float:
    def model(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        for _ in range(nodes // 5):
            x = block(x, w)
        return x

    module = make_fx(model, tracing_mode="fake")(torch.ones(8, 8), torch.ones(8, 8))
    times = []
    for _ in range(3):
        gc.collect()
        start = time.perf_counter()
        LoadedPlan(make_plan(module, Options(), is_training=False), Options())
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=float("inf"), help="exit 1 above this ratio")
    limit = parser.parse_args().limit
    print(f"{'':16}{'1,000 nodes':>12}{'10,000 nodes':>14}{'ratio':>8}")
    ratios = []
    for name, block in BLOCKS.items():
        small, large = (seconds_to_fuse(block, nodes) for nodes in (1_000, 10_000))
        ratios.append(large / small)
        print(f"{name:16}{small:10.2f} s{large:12.2f} s{ratios[-1]:8.1f}")
    return max(ratios) <= limit


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
