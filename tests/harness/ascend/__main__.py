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
    parser.add_argument("--script", metavar="MODULE", help="run this module in place of pytest")
    options, rest = parser.parse_known_args()
    command = [sys.executable, "-m", options.script] if options.script else PYTEST
    if options.device == "npu":
        return subprocess.run([*command, *rest]).returncode
    with tempfile.TemporaryDirectory() as home, ThreadPoolExecutor(os.cpu_count()) as pool:
        cann.build(Path(home))
        chips = options.chip or list(cann.CHIPS)

        def run(chip):
            # What does not depend on the chip runs on the first alone.
            selection = [] if chip == chips[0] or options.script else ["-m", "every_chip"]
            queue = options.queue or QUEUES[chip]
            environment = os.environ | cann.environment(Path(home), chip, queue) | {"PYTHONUNBUFFERED": "1"}
            print(f"{chip}: simulated, with TASK_QUEUE_ENABLE={queue}", flush=True)
            with subprocess.Popen(
                [*command, *selection, *rest], env=environment, stdout=subprocess.PIPE, text=True
            ) as process:
                for line in process.stdout:
                    print(f"{chip}: {line}", end="", flush=True)
            return process.returncode

        return int(any(list(pool.map(run, chips))))


sys.exit(main())
