"""Programs to check: the harness's models in each precision, and a tiny net whose lines are known."""

import inspect

import torch

from tests.harness.models import build_model, make_batch

PRECISIONS = ("float32", "bfloat16", "float16", "autocast")


def make_trainer(name, precision="float32", *, device="cpu", batch=2, length=16, **config):
    """A model, and a function that runs one AdamW step and returns the loss."""
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    model = build_model(name, **config).to(device, dtype)
    inputs = {
        key: value.to(device, dtype if value.is_floating_point() else None)
        for key, value in make_batch(name, batch=batch, length=length).items()
    }
    # The usual epsilon is zero in float16.
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4 if precision == "float16" else 1e-8)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=precision == "autocast"):
            loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, step


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        x = self.linear(x)
        return x.tanh()


TANH_LINE = inspect.getsourcelines(Block.forward)[1] + 2


class Net(torch.nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(), Block()])
        self.call = call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x.sum()


def train(steps, model=None):
    model = model or Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.randn(3, 4, requires_grad=True)).backward()
        optimizer.step()
