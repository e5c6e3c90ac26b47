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

# Each target's backend, its tier if not the default, and its share of the programs: the later ones cost more.
TARGETS = {
    "dvm": ("dvm", "", 0.6),
    "auto": ("inductor_npu", "", 0.38),
    "native": ("inductor_npu", "native", 0.02),
}


def failure(program, backend):
    """What was checked if it passes, and else the error with its first cause's type and first line."""
    try:
        return check_program(program, backend), None, ""
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        return None, (type(cause), str(cause).partition("\n")[0]), traceback.format_exc(limit=-3)


def outcome(seed, backend, unfused):
    # Not by hypothesis, many of whose examples are small changes to an earlier one.
    program = random_program(random.Random(seed), unfused)
    counts, ours, problem = failure(program, backend)
    if counts:
        return counts
    verdict = "excused: aot_eager fails alike" if failure(program, "aot_eager")[1] == ours else "WRONG"
    print(f"--- {verdict}, on {backend}, seed {seed}\n{program}\n{problem[-1500:]}", flush=True)
    return collections.Counter([verdict])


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
                counts += outcome(seed, backend, options.unfused)
                seed += 1
                if number == 1:
                    gc.freeze()  # or each collection walks all of torch
                if number % 500 == 0 or number == total:
                    print(f"{target}, {number} programs: {dict(counts)}", flush=True)
            wrong += counts["WRONG"]
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
