#!/usr/bin/env python3
"""Time building a kernel of 20 ops from its tensor graph, and launching it with a new shape."""

import statistics
import time

import sympy
import torch

from dvm_fusion._ir import tensor as ir
from dvm_fusion._loader import load_tensor_graph
from dvm_fusion._options import Options


def twenty_ops(rows, columns):
    x, y = (ir.placeholder(n, (rows, columns), torch.float32) for n in range(2))
    weight = ir.placeholder(2, (columns,), torch.float32)
    h = x
    for _ in range(3):
        h = ir.apply("tanh", h * weight + y) * 0.5 - x
    centred = h - ir.reduce("sum", h, [1]) / 64
    result = ir.apply("exp", centred) * weight
    symbols = tuple(size for size in (rows, columns) if isinstance(size, sympy.Symbol))
    return ir.Graph((x, y, weight), symbols, (ir.Output(result, (columns, 1)),))


def median_seconds(work, calls):
    times = []
    for call in range(calls):
        start = time.perf_counter()
        work(call)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def build_seconds(graphs):
    return median_seconds(lambda call: load_tensor_graph(graphs[call], Options()), len(graphs))


def measure():
    """Milliseconds to build with static and symbolic sizes, and microseconds for a new shape."""
    symbols = sympy.symbols("s0 s1", integer=True, positive=True)
    static = build_seconds([twenty_ops(2 + n, 64) for n in range(300)])
    symbolic = build_seconds([twenty_ops(*symbols) for _ in range(300)])
    program = load_tensor_graph(twenty_ops(*symbols), Options()).runner
    shapes = [(2 + n % 3, 2 + n // 3) for n in range(30)]  # more than a plan remembers
    calls = [(torch.ones(shape), torch.ones(shape), torch.ones(shape[1]), *shape) for shape in shapes]
    new_shape = median_seconds(lambda call: program.run(*calls[call % 30]), 3000)
    return static * 1e3, symbolic * 1e3, new_shape * 1e6


if __name__ == "__main__":
    print(
        "build {:.2f} ms, with symbolic sizes {:.2f} ms; a whole launch with a new shape {:.1f} us".format(
            *measure()
        )
    )
