"""Many random programs on both compilers: `make test-programs`, or `python -m tests.harness.fuzz --help`."""

import argparse
import collections
import functools
import gc
import logging
import os
import random
import sys
import tempfile
import traceback
import warnings

from .contraction_programs import check_contraction_program, random_contraction_program
from .programs import check_program, random_program
from .quantized_programs import random_quantized_program

# Each target's backend, its tier if not the default, and its share of the programs: the later ones cost more.
TARGETS = {
    "fuse": ("fuse", "", 0.3),
    "dvm": ("dvm", "", 0.42),
    "vm": ("inductor_npu", "", 0.26),
    "native": ("inductor_npu", "native", 0.02),
}


# Each kind of program, with the functions that make and check one.
KINDS = {
    "fused": (random_program, check_program),
    "unfused": (functools.partial(random_program, unfused=True), check_program),
    "resized": (functools.partial(random_program, unfused=True, resized=True), check_program),
    "contractions": (random_contraction_program, check_contraction_program),
    "quantized": (random_quantized_program, check_contraction_program),
}


def outcome(seed, backend, kind):
    make, check = KINDS[kind]
    # Not by hypothesis, many of whose examples are small changes to an earlier one.
    program = make(random.Random(seed))
    try:
        return check(program, backend)
    except Exception:
        problem = traceback.format_exc(limit=-3)
        print(f"--- WRONG, on {backend}, seed {seed}\n{program}\n{problem[-1500:]}", flush=True)
        return collections.Counter(["WRONG"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="programs in all")
    parser.add_argument(
        "--only", choices=TARGETS, help="give them all to fuse, to dvm, or to one of inductor_npu's tiers"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument(
        "--kind", choices=KINDS, default="fused", help="unfused: with scatters, sorts and matmul"
    )
    options = parser.parse_args()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    os.environ["KINETO_LOG_LEVEL"] = "9"
    shares = {options.only: 1} if options.only else {name: share for name, (_, _, share) in TARGETS.items()}
    seed, wrong = options.seed, 0
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(
            TORCHINDUCTOR_CACHE_DIR=f"{caches}/graphs", INDUCTOR_NPU_CACHE_DIR=f"{caches}/kernels"
        )
        for target, share in shares.items():
            backend, os.environ["INDUCTOR_NPU_TIER"], _ = TARGETS[target]
            counts, total = collections.Counter(), round(share * options.count)
            for number in range(1, total + 1):
                counts += outcome(seed, backend, options.kind)
                seed += 1
                if number == 1:
                    gc.freeze()  # or each collection walks all of torch
                if number % 500 == 0 or number == total:
                    print(f"{target}, {number} programs: {dict(counts)}", flush=True)
            wrong += counts["WRONG"]
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
