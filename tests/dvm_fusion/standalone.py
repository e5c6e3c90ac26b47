"""Running plans in runner.cpp, a program with the native runtime and no Python."""

import io
import struct
import subprocess
from typing import NamedTuple
from unittest import mock

import torch

from dvm_fusion import _vm
from dvm_fusion._ir.primitives import dtype_name
from dvm_fusion._ir.reference import memory_of
from dvm_fusion._loader import LoadedPlan
from dvm_fusion._options import Options

AVX2 = ["avx2", "fma3", "f16c"]
FEATURES = {"avx2": AVX2, "avx512": [*AVX2, "avx512_f", "avx512_dq", "avx512_bw", "avx512_vl"]}


def counted(data, item_bytes=1):
    return struct.pack("q", len(data) // item_bytes) + data


def listed(items):
    items = list(items)
    return struct.pack("q", len(items)) + b"".join(items)


def words(numbers):
    return listed(struct.pack("q", number) for number in numbers)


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

    def encoded(self, item):
        if isinstance(item, dict):
            item = item | {"instruction_set": self.isa} if item.get("instruction_set") else item
            kind, data = "dict", listed(counted(key.encode()) + self.encoded(item[key]) for key in item)
        elif isinstance(item, tuple):
            kind, data = "tuple", listed(map(self.encoded, item))
        elif isinstance(item, int | float):
            kind, data = (
                ("int", struct.pack("q", item))
                if isinstance(item, int)
                else ("float", struct.pack("d", item))
            )
        elif isinstance(item, str | bytes):
            kind, data = (
                ("str", counted(item.encode())) if isinstance(item, str) else ("kernel", counted(item, 8))
            )
        else:
            kind, data = "none" if item is None else "callback" if item[0] else "result", b""
        return counted(kind.encode()) + data

    def run(self, jobs):
        """A job is a plan and its inputs. Returns each job's inputs' memory afterwards."""
        request = [listed(counted(name.encode()) for name in FEATURES.get(self.isa, ()))]
        for plan, tensors in jobs:
            with mock.patch.multiple(_vm, Runner=self.encoded, Kernel=lambda name, bytecode, isa: bytecode):
                request.append(LoadedPlan(plan, Options(isa=_vm.INSTRUCTION_SETS[-1])).runner)
            request.append(listed(map(encoded_tensor, tensors)))
        done = subprocess.run(self.command, input=b"".join(request), capture_output=True)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        answer = io.BytesIO(done.stdout)

        def read(like):
            data = bytearray(answer.read(len(as_bytes(like))))
            return torch.frombuffer(data, dtype=like.dtype) if data else None

        return [[*map(read, tensors)] for _, tensors in jobs]
