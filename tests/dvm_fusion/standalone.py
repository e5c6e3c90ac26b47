"""Running plans in runner.cpp, a program with the native runtime and no Python."""

import io
import struct
import subprocess
from typing import NamedTuple

import torch

from dvm_fusion import _vm
from dvm_fusion._ir.primitives import dtype_name
from dvm_fusion._ir.reference import memory_of
from dvm_fusion._options import Options
from dvm_fusion._stored import counted, listed, stored, words

AVX2 = ["avx2", "fma3", "f16c"]
FEATURES = {"avx2": AVX2, "avx512": [*AVX2, "avx512_f", "avx512_dq", "avx512_bw", "avx512_vl"]}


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

    def run(self, jobs):
        """A job is a plan and its inputs. Returns each job's inputs' memory afterwards."""
        request = [listed(counted(name.encode()) for name in FEATURES.get(self.isa, ()))]
        for plan, tensors in jobs:
            request.append(stored(plan, Options(isa=_vm.INSTRUCTION_SETS[-1]), self.isa))
            request.append(listed(map(encoded_tensor, tensors)))
        done = subprocess.run(self.command, input=b"".join(request), capture_output=True)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        answer = io.BytesIO(done.stdout)

        def read(like):
            data = bytearray(answer.read(len(as_bytes(like))))
            return torch.frombuffer(data, dtype=like.dtype) if data else None

        return [[*map(read, tensors)] for _, tensors in jobs]
