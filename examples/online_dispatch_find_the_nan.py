"""Attention written naively goes NaN in float16. online-dispatch names the line where it starts."""

import sys

import torch

import online_dispatch


class Attention(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = torch.nn.Linear(width, 3 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).chunk(3, dim=-1)
        scores = query @ key.mT  # Overflows: the query should have been scaled first.
        return (scores / query.shape[-1] ** 0.5).softmax(-1) @ value


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), Attention(64)).half()
with online_dispatch.check(sys.argv[1] if len(sys.argv) > 1 else "online-dispatch-out") as run:
    loss = model(300 * torch.randn(2, 16, 64).half()).mean()
print(f"The loss is {loss.item()}, because of {run.warnings[0]}")
