"""What one training step asks of the simulated device, under one backend: `counts.py BACKEND MODEL...`.

The backend "torch_npu" is torch_npu's own DVM backend, which patches Inductor for the whole process.
"""

import json
import sys
from collections import Counter

import torch

from dvm_fusion._torch import with_torch_npus_backend
from tests.ascend.support import on_npu, start_device
from tests.harness.compilers import tensors_in
from tests.harness.models import build_model, make_batch

from . import cann, eager

COPIES = ("copy_", "clone", "_to_copy", "contiguous")


def compile_with(backend, model):
    return with_torch_npus_backend(model) if backend == "torch_npu" else torch.compile(model, backend=backend)


def count(backend, name):
    torch.compiler.reset()
    model = build_model(name, attn_implementation="eager").eval().npu()
    compiled, batch, counts = compile_with(backend, model), on_npu(make_batch(name)), Counter()

    def step():
        torch.autograd.grad(compiled(**batch).loss, list(model.parameters()))
        torch.npu.synchronize()

    def observe(op, args):
        ops.append(op)
        # Nothing computes the results of torch_npu's kernels, and they may be taken for indices.
        for tensor in tensors_in(args):
            if tensor.dtype == torch.int64:
                tensor.zero_()

    ops = []
    eager.observers[:] = [observe]
    step()
    before, ops = cann.launches(), []
    step()
    eager.observers.clear()
    counts.update("copies" if op.overloadpacket.__name__ in COPIES else "aten" for op in ops)
    return {"dvm": cann.launches() - before, "aten": counts["aten"], "copies": counts["copies"]}


if __name__ == "__main__":
    start_device()
    print(json.dumps({name: count(sys.argv[1], name) for name in sys.argv[2:]}))
