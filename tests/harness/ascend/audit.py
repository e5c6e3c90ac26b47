"""Compares what torch_npu's operators return with what tracing predicts, for each architecture in training.

`make test-audit` runs it. A kernel that trusted a wrong prediction would read past a tensor, so each
difference must be one that the compilers are known to survive.
"""

import argparse
import sys
import traceback

import torch
from torch import fx
from torch._functorch.aot_autograd import make_boxed_func

from dvm_fusion._entry.tracing.gradients import gradients_as_in_eager
from dvm_fusion._entry.tracing.operators import operators_as_in_eager
from dvm_fusion._lowering.decompositions import decompositions
from dvm_fusion._torch import trace_to_aten
from tests.ascend.support import on_npu, start_device
from tests.harness.architectures import ARCHITECTURES, build

from . import stubbed

# By operator, the positions of the results that differ. A launch checks its tensors, and a capture its
# results.
ACCOUNTED_FOR = {
    "aten.native_dropout.default": {1},  # the mask is packed into bits
    "aten.max_pool2d_with_indices.default": {1},  # the indices are narrower, and on the A2 have another shape
    "aten.log_sigmoid_forward.default": {1},  # the buffer is empty
    "npu.npu_fusion_attention_v3.default": {4, 5},  # the seed and the offset are on the CPU
    "npu.npu_fusion_attention_grad_v3.default": {3, 4},  # the gradients of arguments that were not given
}


def described(value):
    return (value.dtype, tuple(value.shape), value.device.type) if torch.is_tensor(value) else value


class Auditor(fx.Interpreter):
    def __init__(self, module, differences):
        super().__init__(module)
        self.differences = differences

    def call_function(self, target, args, kwargs):
        """As in a plan, since strides are not among what the compilers take on trust."""
        is_view = target is torch.ops.aten.view.default
        return super().call_function(torch.ops.aten.reshape.default if is_view else target, args, kwargs)

    def run_node(self, node):
        real, traced = super().run_node(node), node.meta.get("val")
        if isinstance(node.target, torch._ops.OpOverload) and traced is not None:
            self.differences.setdefault(str(node.target), {})
            pairs = zip(
                *(each if isinstance(each, tuple | list) else [each] for each in (real, traced)), strict=True
            )
            # A view only repeats its operand's difference.
            for position, (got, want) in enumerate(() if node.target.is_view else pairs):
                is_known = torch.is_tensor(want) and all(type(size) is int for size in want.shape)
                if is_known and described(got) != described(want):
                    self.differences[str(node.target)][position] = f"{described(got)} for {described(want)}"
        return real


def audit(step, differences):
    """Runs `step(compile)`. Raises if tracing fails, where Dynamo would leave a frame to eager."""

    def backend(module, inputs):
        def interpreted(aten_module, _):
            return make_boxed_func(torch.compiler.disable(Auditor(aten_module, differences).run))

        with operators_as_in_eager(), gradients_as_in_eager(module):
            try:
                return trace_to_aten(module, inputs, interpreted, interpreted, interpreted, decompositions())
            except Exception as error:
                failures.append(error)
                raise

    failures = []
    torch.compiler.reset()
    step(lambda fn: torch.compile(fn, backend=backend, dynamic=False))
    for failure in failures:
        if "Restart" not in type(failure).__name__:
            raise failure


def unaccounted(differences):
    return {
        f"result {position} of {op} is {text}"
        for op, found in differences.items()
        for position, text in found.items()
        if position not in ACCOUNTED_FOR.get(op, ())
    }


def audit_architecture(name, differences):
    model, batch = build(name)
    model, batch = model.train().npu(), on_npu(batch)
    # Dynamo by itself fails to trace the interpolation of a channels-last tensor on an NPU, under any
    # backend.
    with stubbed.real_kernels(), operators_as_in_eager():
        audit(lambda compile: compile(model)(**batch).loss.backward(), differences)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), help="default: all")
    names, operators, failed = parser.parse_args().names, set(), 0
    start_device()
    for name in names:
        differences = {}
        try:
            audit_architecture(name, differences)
            problems = unaccounted(differences)
        except Exception:
            problems = {traceback.format_exc(limit=-2)[-700:]}
        operators |= differences.keys()
        failed += bool(problems) or not differences
        print(f"{name}: {len(differences)} operators", *problems, sep="\n    ", flush=True)
    print(f"{len(names) - failed} of {len(names)} architectures pass, with {len(operators)} operators")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
