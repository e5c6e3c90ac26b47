"""Seeing which contractions a compiled graph runs, and which kernels run inside them."""

from collections import Counter

import torch
from torch import nn

from .compilers import KERNEL_PREFIXES, assert_same_call, copied, significant_strides, watch
from .model_checks import assert_each_close


def steps_of(fn, *args):
    """What one call ran, by name. A kernel that ran on the blocks of a contraction is "inside"."""
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        fn(*args)
    steps = Counter()
    for event in profile.function_events:
        if event.name.startswith("dvm::"):
            steps[event.name.removeprefix("dvm::")] += 1
        elif event.name.startswith(KERNEL_PREFIXES):
            steps[
                "inside" if event.cpu_parent and event.cpu_parent.name.startswith("dvm::") else "alone"
            ] += 1
    return steps


def check_steps(backend, fn, *args, aten=(), options=None, dynamic=None, **expected):
    compiled = torch.compile(fn, backend=backend, fullgraph=True, options=options, dynamic=dynamic)
    # On inductor_npu's native tier, the first call tunes the kernels, and runs them alone.
    for _ in range(2):
        assert_same_call(compiled, fn, lambda: copied(args), zeros=False, roundings=8)
    assert steps_of(compiled, *copied(args)) == Counter(expected)
    assert watch(compiled, *copied(args)).aten == set(aten)
    return compiled


def backward_of(backend, fn, *args, dynamic=None, parameters=()):
    """What it ran. Its gradients are eager's."""

    def gradients(forward, run):
        result = forward(*args)
        return run(
            torch.autograd.grad,
            result,
            [x for x in (*args, *parameters) if x.requires_grad],
            result.detach().cos(),
        )

    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)
    gradients(compiled, watch)  # this one may compile the backward
    activity = gradients(compiled, watch)
    want = gradients(fn, watch).result
    assert_each_close(activity.result, want)
    assert [*map(significant_strides, activity.result)] == [*map(significant_strides, want)]
    return activity


def randn(*shapes, dtype=torch.float32):
    return [(torch.randn(shape) / 4).to(dtype) for shape in shapes]


def small_cnn():
    def block(inputs, outputs, size, **settings):
        norm = nn.BatchNorm2d(outputs)
        for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)
        return nn.Conv2d(inputs, outputs, size, padding=size // 2, **settings), norm, nn.Hardswish()

    layers = [*block(3, 24, 5, stride=2, bias=False), nn.MaxPool2d(3, 2, 1), *block(24, 48, 1)]
    layers += [*block(48, 48, 3, groups=48), *block(48, 32, 3), nn.AvgPool2d(2, ceil_mode=True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 16, 40)).eval().requires_grad_(False)
