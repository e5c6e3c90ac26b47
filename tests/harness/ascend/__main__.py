"""Run tests/ascend on each simulated chip; or with `--device npu`, on a real card."""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cann

PYTEST = [sys.executable, "-m", "pytest", "tests/ascend"]
QUEUES = {"A2": 1, "A3": 0, "A5": 2}  # 1 is torch_npu's default


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--device", choices=("simulated", "npu"), default="simulated")
    parser.add_argument("--chip", choices=cann.CHIPS, action="append", help="default: all")
    parser.add_argument("--queue", choices="012", help="TASK_QUEUE_ENABLE; default: another on each chip")
    options, rest = parser.parse_known_args()
    if options.device == "npu":
        return subprocess.run([*PYTEST, *rest]).returncode
    with tempfile.TemporaryDirectory() as home, ThreadPoolExecutor(os.cpu_count()) as pool:
        cann.build(Path(home))
        chips = options.chip or list(cann.CHIPS)

        def run(chip):
            # What does not depend on the chip runs on the first alone.
            selection = [] if chip == chips[0] else ["-m", "every_chip"]
            queue = options.queue or QUEUES[chip]
            environment = os.environ | cann.environment(Path(home), chip, queue)
            done = subprocess.run(
                [*PYTEST, *selection, *rest], env=environment, stdout=subprocess.PIPE, text=True
            )
            print(f"Simulated {chip}, TASK_QUEUE_ENABLE={queue}\n{done.stdout}", flush=True)
            return done.returncode

        return int(any(list(pool.map(run, chips))))


sys.exit(main())
