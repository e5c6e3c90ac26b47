#!/usr/bin/env python3
"""A 1024 x 1024 x 1024 float32 matmul, as a share of what the processor's FMA units can do at all."""

import argparse
import ctypes
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from timing import EAGER, compiled, seconds, speedup

SIDE, PEAK = 1024, "peak"
# Twelve independent sums of the widest vectors, which never leave their registers.
SOURCE = """
#ifdef __AVX512F__
typedef float Vector __attribute__((vector_size(64)));
#elif defined __AVX__
typedef float Vector __attribute__((vector_size(32)));
#else
typedef float Vector __attribute__((vector_size(16)));
#endif
volatile Vector source, sink;

extern "C" void multiply_and_add(long count, int threads) {
#pragma omp parallel num_threads(threads)
  {
    Vector sums[12], a = source, b = source;
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = source;
    for (long n = count / threads / (12 * sizeof a / 4); n > 0; --n)
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = sum * a + b;
#pragma GCC unroll 12
    for (Vector& sum : sums) sink = sum;
  }
}
"""


def bare_loop():
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O2 -march=native -ffp-contract=fast -fopenmp -shared -fPIC -x c++".split()
        subprocess.run(["c++", *flags, "-", "-o", f"{folder}/loop.so"], input=SOURCE, text=True, check=True)
        loop = ctypes.CDLL(f"{folder}/loop.so").multiply_and_add
    return lambda *_: loop(ctypes.c_long(SIDE**3), torch.get_num_threads())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the times here too")
    options = parser.parse_args()
    a, b = torch.randn(2, SIDE, SIDE)
    contenders = {PEAK: bare_loop(), EAGER: torch.mm}
    contenders |= {backend: compiled(torch.mm, backend) for backend in ("dvm", "inductor_npu")}
    for fn in list(contenders.values())[2:]:
        torch.testing.assert_close(fn(a, b), a @ b, rtol=1e-4, atol=1e-3)
    rounds = [{name: seconds(fn, (a, b), 3) for name, fn in contenders.items()} for _ in range(40)]
    times = {name: [each[name] for each in rounds] for name in contenders}
    for name, took in times.items():
        rate, share = 2e-9 * SIDE**3 / statistics.median(took), speedup(times, name, PEAK)
        print(f"{name:14}{rate:6.0f} GFLOP/s{share:6.0%}")
    if options.json:
        options.json.write_text(json.dumps(times))


if __name__ == "__main__":
    main()
