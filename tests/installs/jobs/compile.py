"""Train through the named backend, with no import of ours, and print the kernels that ran."""

import sys

import torch


def function(x):
    return (x * x).softmax(-1)


def with_gradient(forward):
    y = forward(x)
    return y, torch.autograd.grad(y, x, weights)


torch.manual_seed(0)
x, weights = torch.randn(16, 100, requires_grad=True), torch.randn(16, 100)
compiled = torch.compile(function, backend=sys.argv[1], fullgraph=True)
torch.testing.assert_close(with_gradient(compiled), with_gradient(function))
with torch.autograd.profiler.profile() as profile:
    with_gradient(compiled)
print(*(event.name for event in profile.function_events if event.name.startswith(f"{sys.argv[1]}_")))
