"""Many random programs on both compilers: `make test-programs`, or `python -m tests.harness.fuzz --help`."""

import argparse
import collections
import gc
import logging
import os
import random
import sys
import tempfile
import traceback
import warnings

from .programs import check_program, random_program

# Each target's backend, its tier, and its share of the programs: the later ones cost more.
TARGETS = {
    "dvm": ("dvm", "", 0.9),
    "vm": ("inductor_npu", "vm", 0.09),
    "native": ("inductor_npu", "native", 0.01),
}


def outcome(seed, backend, unfused):
    # Not by hypothesis, many of whose examples are small changes to an earlier one.
    program = random_program(random.Random(seed), unfused)
    try:
        launches = check_program(program, backend, hurried=True)
        return "right, with kernels" if launches else "right, with no kernel to run"
    except Exception:
        problem = traceback.format_exc(limit=-3)
    try:
        check_program(program, "aot_eager")
    except Exception:
        verdict = "fails under aot_eager too"
    else:
        verdict = "WRONG"
    print(f"--- {verdict}, on {backend}, seed {seed}\n{program}\n{problem[-1500:]}", flush=True)
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="programs in all")
    parser.add_argument(
        "--only", choices=TARGETS, help="give them all to dvm, or to one of inductor_npu's tiers"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--unfused", action="store_true", help="mix in scatters, sorts and matmul")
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
                counts[outcome(seed, backend, options.unfused)] += 1
                seed += 1
                if number == 1:
                    gc.freeze()  # or each collection walks all of torch
                if number % 500 == 0 or number == total:
                    print(f"{target}, {number} programs: {dict(counts)}", flush=True)
            wrong += counts["WRONG"]
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
