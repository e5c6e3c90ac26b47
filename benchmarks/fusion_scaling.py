"""How the compiler's own time grows with a graph's size. Tracing is not counted."""

import argparse
import gc
import sys
import time
from collections.abc import Callable

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from dvm_fusion._entry.pipeline import make_plan
from dvm_fusion._loader import LoadedPlan
from dvm_fusion._options import Options

Block = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

SIZES = 3_000, 30_000

BLOCKS: dict[str, Block] = {
    "chain": lambda x, w: ((x * 0.5 + w).tanh() - w).abs(),
    "diamonds": lambda x, w: x.sin() * x.cos() + x * w,
    "reductions": lambda x, w: (x - x.amax(0, keepdim=True)) * x.sum(1, keepdim=True) + w,
    "around matmul": lambda x, w: (x @ w).relu() * 0.5 + x + w,
    "views": lambda x, w: torch.cat([x[:, 16:], x[:, :16].t().flip(0).t()], 1).view(2, 16, 32).flatten(0, 1),
    "attention": lambda x, w: (x @ w.t() / 4).softmax(-1) @ w + x,
    "convolution": lambda x, w: (
        F.conv2d(x.view(1, 4, 16, 16), w.view(4, 4, 8, 8), padding="same").view(32, 32).relu()
    ),
    "scatters": lambda x, w: x.index_add(0, w.argmax(1), w).cumsum(0),
    "dropout": lambda x, w: torch.native_dropout(x * w, 0.1, True)[0] + x,
    "around ATen": lambda x, w: (x.lgamma() + w).sort().values * x,
}


def repeated(block: Block, nodes: int, *, in_parallel: bool) -> fx.GraphModule:
    """One after another, or each on inputs of its own, which it updates as an optimizer's step does."""
    traced = make_fx(block, tracing_mode="fake")(torch.ones(32, 32), torch.ones(32, 32)).graph
    graph, inputs = fx.Graph(), traced.find_nodes(op="placeholder")
    count, fake_mode = nodes // (len(traced.nodes) - 3 + 3 * in_parallel), inputs[0].meta["val"].fake_mode
    pairs = [[graph.placeholder(f"{name}{n}") for name in "xw"] for n in range(count if in_parallel else 1)]
    for node in graph.nodes:
        node.meta["val"] = fake_mode.from_tensor(torch.ones(32, 32))
    results = [pairs[0][0]]
    for number in range(count):
        given = pairs[number] if in_parallel else (results[-1], pairs[0][1])
        results.append(graph.graph_copy(traced, dict(zip(inputs, given, strict=True))))
    for (x, _), result in zip(pairs, results[1:], strict=True) if in_parallel else ():
        graph.call_function(torch.ops.aten.copy_.default, (x, result))
    graph.output(() if in_parallel else (results[-1],))
    for node in graph.nodes:
        if node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
            with fake_mode:
                node.meta["val"] = node.target(*args, **kwargs)
    return fx.GraphModule({}, graph)


def seconds_to_fuse(module: fx.GraphModule) -> float:
    gc.collect()
    start = time.perf_counter()
    LoadedPlan(make_plan(module, Options(), is_training=False), Options())
    return time.perf_counter() - start


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=float("inf"), help="exit 1 above this ratio")
    limit = parser.parse_args().limit
    print(f"{'':28}{'3,000 nodes':>12}{'30,000 nodes':>14}{'ratio':>8}")
    ratios = []
    for name, in_parallel in [*((name, False) for name in BLOCKS), ("chain", True), ("around matmul", True)]:
        small, large = (seconds_to_fuse(repeated(BLOCKS[name], n, in_parallel=in_parallel)) for n in SIZES)
        ratios.append(large / small)
        print(
            f"{name + ', in parallel' * in_parallel:28}{small:10.2f} s{large:12.2f} s{ratios[-1]:8.1f}",
            flush=True,
        )
    return max(ratios) <= limit


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
