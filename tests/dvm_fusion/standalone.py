"""Running plans in runner.cpp, a program with the native runtime and no Python."""

import io
import runpy
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

from dvm_fusion import _vm
from dvm_fusion._ir.primitives import dtype_name
from dvm_fusion._ir.reference import memory_of
from dvm_fusion._options import Microkernel, Options
from dvm_fusion._stored import counted, listed, stored, words
from tests.harness.processes import REPOSITORY

BUILD = runpy.run_path(str(REPOSITORY / "packages" / "dvm-fusion" / "build_native.py"))
UNCHECKED = ["-O0", "-w", "-fno-sanitize=all"]
RUNNER = Path(__file__).with_name("runner.cpp")
AVX2 = ["avx2", "fma3", "f16c"]
FEATURES = {
    "avx2": AVX2,
    "avx512": [*AVX2, "avx512_f", "avx512_dq", "avx512_bw", "avx512_vl"],
    "neon": ["dot", "bf16"],
}


def as_bytes(tensor):
    return b"" if tensor is None else memory_of(tensor).view(torch.uint8).numpy().tobytes()


def encoded_tensor(tensor):
    if tensor is None:
        return struct.pack("4q", -1, 0, 0, 0)
    dtype = struct.pack("q", _vm.DTYPES.index(dtype_name(tensor.dtype)))
    return dtype + words(tensor.shape) + words(tensor.stride()) + counted(as_bytes(tensor))


class Standalone(NamedTuple):
    command: list
    isa: str
    threads: int = 1

    def answer(self, *jobs):
        features = listed(counted(name.encode()) for name in FEATURES.get(self.isa, ()))
        request = b"".join([struct.pack("q", self.threads), features, *jobs])
        done = subprocess.run(self.command, input=request, capture_output=True)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        return done.stdout

    def microkernels(self):
        rows = map(str.split, self.answer().decode().splitlines())
        return tuple(
            Microkernel(name, getattr(torch, dtype), int(nr), int(kr)) for name, dtype, nr, kr in rows
        )

    def run(self, jobs):
        """A job is a plan and its inputs. Returns each job's inputs' memory afterwards.

        Plans take their micro-kernels from those of this process's last instruction set.
        """
        options = Options(isa=_vm.INSTRUCTION_SETS[-1], cpu_matmul=True)
        encoded = (
            stored(plan, options, self.isa) + listed(map(encoded_tensor, tensors)) for plan, tensors in jobs
        )
        answer = io.BytesIO(self.answer(*encoded))

        def read(like):
            data = bytearray(answer.read(len(as_bytes(like))))
            return torch.frombuffer(data, dtype=like.dtype) if data else None

        return [[*map(read, tensors)] for _, tensors in jobs]
