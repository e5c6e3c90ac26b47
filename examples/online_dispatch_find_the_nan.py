"""Attention written naively goes NaN in float16. The job knows nothing of online-dispatch, which says where.

online-dispatch run -o results examples/online_dispatch_find_the_nan.py
"""

import argparse

import torch


class Attention(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = torch.nn.Linear(width, 3 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).chunk(3, dim=-1)
        scores = query @ key.mT  # Overflows: the query should have been scaled first.
        return (scores / query.shape[-1] ** 0.5).softmax(-1) @ value


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
dtype = getattr(torch, parser.parse_args().dtype)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), Attention(64)).to(dtype)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(2):
    loss = model(300 * torch.randn(2, 16, 64).to(dtype)).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
