"""The verdict on each of a call's outputs: its shape and dtype, and then its values."""

import dataclasses
import math

import numpy as np
import torch

from .._config import Config
from .._ops.evidence import Evidence, Uncheckable
from .._ops.tensors import as_tensor, dtype_name, flat_values, is_inexact, on_host
from .._records import FAIL, Output, Stats, flag
from . import samples
from .expectation import Expectation
from .floats import compare_floats
from .integers import compare_integers
from .metrics import record_agreement, same, statistics
from .screen import screen
from .wording import example_of

_TANH_GELU = (
    "This is the tanh formula, which the A2 and A3 use whatever `approximate` says; "
    "set TORCH_NPU_USE_COMPATIBLE_IMPL=1 for the exact one"
)


def judge(expected: Expectation) -> list[Output]:
    evidence = expected.evidence
    with np.errstate(all="ignore"):
        outputs = [screen(expected, name) or _compare(expected, name) for name in expected.names]
        if evidence.op.stem == "native_dropout":
            samples.check_dropout_rate(outputs[0], evidence)
        if outputs and outputs[0].status == FAIL and _is_the_tanh_gelu(evidence):
            outputs[0].reason += f". {_TANH_GELU}"
        for path, after in evidence.clobbered.items():
            outputs.append(_clobbered(path, evidence.tensors[path], after))
    if not outputs:
        raise Uncheckable("has a reference that returns nothing")
    return outputs


def _is_the_tanh_gelu(evidence: Evidence) -> bool:
    """Whether an exact GELU was asked of Ascend, and the result is right for the approximate one."""
    is_exact = evidence.op.argument(evidence.arguments, "approximate") == "none"
    if not (is_exact and evidence.op.stem in ("gelu", "gelu_backward") and evidence.device.startswith("npu")):
        return False
    other = dataclasses.replace(evidence, arguments=evidence.arguments | {"approximate": "tanh"})
    return _compare(Expectation(other, Config()), "output").status != FAIL


def summarise(name: str, tensor: torch.Tensor) -> Output:
    """The figures of one of the program's tensors, with nothing to compare it with."""
    with (
        np.errstate(all="ignore"),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        figures = statistics(flat_values(on_host(tensor)))
    return Output(name, dtype_name(tensor.dtype), tuple(tensor.shape), figures, figures)


def _compare(expected: Expectation, name: str) -> Output:
    if (value := expected.evidence.outputs.get(name)) is None:
        return flag(Output(name, "", (), Stats(), Stats()), FAIL, "shape", "it is missing")
    if (
        type(value) is float
        and type(expected.reference[name]) is float
        and value == expected.reference[name]
        and math.isfinite(value)
    ):
        # An optimizer reads each of its step counts with `item()`.
        figures = statistics(np.array([value]))
        record_agreement(output := Output(name, "float64", (), figures, figures))
        return output
    actual, reference = as_tensor(value), as_tensor(expected.reference[name])
    output = Output(name, dtype_name(actual.dtype), tuple(actual.shape), Stats(), Stats())
    if actual.shape != reference.shape:
        flag(output, FAIL, "shape", f"its shape is {list(actual.shape)}, not {list(reference.shape)}")
    elif not expected.has_right_dtype(name, actual.dtype, reference.dtype):
        right = dtype_name(expected.right_dtype(name))
        flag(output, FAIL, "dtype", f"its dtype is {output.dtype}, not {right}")
    elif expected.is_random:
        samples.compare_samples(output, expected.evidence, actual, reference)
    elif not actual.numel():
        record_agreement(output)
    elif is_inexact(actual.dtype):
        compare_floats(expected, output, actual, reference)
    else:
        compare_integers(expected, output, actual, reference)
    return output


def _clobbered(path: str, before: torch.Tensor, after: torch.Tensor) -> Output:
    output = Output(path, dtype_name(after.dtype), tuple(after.shape), Stats(), Stats())
    reason = "the kernel changed this input, which it may only read"
    if after.shape == before.shape and after.dtype == before.dtype:
        ours, theirs = flat_values(after), flat_values(before)
        output.device, output.reference = (statistics(side.astype(np.float64)) for side in (ours, theirs))
        reason += f"; {example_of(output, ours, theirs, int(np.argmin(same(ours, theirs))))}"
    return flag(output, FAIL, "clobber", reason)
