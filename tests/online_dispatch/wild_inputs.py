"""Hands the reference of each ATen op the integers and floats that a faulty device might make.

Run it as a script. It prints each op that kills its process, and how many calls it tried.
"""

import collections
import contextlib
import dataclasses
import os
import resource
import signal
import sys
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from online_dispatch._config import Config
from online_dispatch._judge.expectation import Expectation
from online_dispatch._judge.verdict import judge
from online_dispatch._ops.arguments import with_tensors
from online_dispatch._ops.evidence import LiveCall, capture_inputs, capture_outputs
from online_dispatch._ops.facts import describe
from tests.online_dispatch.test_clean_runs import forward_and_backward, torch_samples

CALLS_PER_OP = 8
F = torch.nn.functional


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(dict)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        op, evidence = describe(function), None
        arguments = op.bind(args, kwargs or {})
        tensors = op.tensors(arguments)
        flags = [value for value in arguments.values() if value is None or isinstance(value, bool)]
        kind = (
            *flags,
            arguments.get("mode"),
            str(arguments.get("rounding_mode")),
            *(x.dtype for x in tensors.values()),
        )
        if not op.skip_reason and tensors and all(x.numel() > 1 for x in list(tensors.values())[:1]):
            with contextlib.suppress(Exception):
                if kind not in self.calls[op] and len(self.calls[op]) < CALLS_PER_OP:
                    evidence = capture_inputs(op, arguments, tensors, len(args), 1 << 20)
        result = function(*args, **(kwargs or {}))
        with contextlib.suppress(Exception):
            capture_outputs(evidence, LiveCall(arguments, tensors, result), 1 << 20)
            self.calls[op][kind] = evidence
        return result


def wild_values(dtype):
    if dtype.is_floating_point:
        return [torch.nan, torch.inf, torch.finfo(dtype).min]
    if dtype in (torch.int32, torch.int64):
        return [2**30 + 7, -(2**30), torch.iinfo(dtype).max // 3, torch.iinfo(dtype).min, -1, 0]
    return []


def variants(evidence):
    for path, tensor in evidence.tensors.items():
        for value in wild_values(tensor.dtype) if tensor.numel() else ():
            one = tensor.contiguous().clone()
            one.view(-1)[tensor.numel() // 2] = value
            yield {path: one}
            yield {path: torch.full_like(one, value)}
    integers = {path: x for path, x in evidence.tensors.items() if x.dtype in (torch.int32, torch.int64)}
    if len(integers) == 2:  # The lowest integer over -1 traps.
        (a, x), (b, y) = integers.items()
        yield {a: torch.full_like(x, torch.iinfo(x.dtype).min), b: torch.full_like(y, -1)}


def try_all(calls):
    for evidence in calls:
        for changed in variants(evidence):
            arguments = with_tensors(evidence.arguments, changed)
            wild = dataclasses.replace(evidence, arguments=arguments, tensors=evidence.tensors | changed)
            try:
                judge(Expectation(wild, Config()))
            except Exception as error:
                if "allocate memory" in str(error):
                    os._exit(1)


def rarer_calls():
    ids, weight = torch.tensor([[1, 2], [2, 4]]), torch.randn(5, 3, requires_grad=True)
    F.embedding(ids, weight, scale_grad_by_freq=True).sum().backward()
    F.embedding(ids, weight.detach(), max_norm=1.0)
    F.embedding_bag(ids, weight, scale_grad_by_freq=True).sum().backward()
    F.embedding_bag(ids, weight, mode="max").sum().backward()
    F.embedding_bag(ids, weight, mode="sum", per_sample_weights=weight[:2, :2]).sum().backward()
    ids.int().div(ids.int(), rounding_mode="floor"), ids.int() % ids.int(), ids[0].repeat_interleave(ids[0])
    torch.nn.LSTM(3, 4)(weight)[0].sum().backward()


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    recorder = Recorder()
    with recorder:
        rarer_calls()
    for dtype in (torch.float32, torch.int64):
        for info, sample, _ in torch_samples(dtype):
            with recorder:
                forward_and_backward(info, sample)
    for op, calls in recorder.calls.items():
        if sys.argv[1:] and op.stem not in sys.argv:
            continue
        if not (child := os.fork()):
            with open("/proc/self/statm") as statm:
                room = int(statm.read().split()[0]) * resource.getpagesize() + (2 << 30)
            resource.setrlimit(resource.RLIMIT_AS, (room, room))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.alarm(30)
            try_all(calls.values())
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print("crashed", op.name, os.waitstatus_to_exitcode(status), flush=True)
    print("tried", sum(map(len, recorder.calls.values())))


if __name__ == "__main__":
    main()
