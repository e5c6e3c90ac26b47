"""In one batch of 320 a feature never varies, and a norm with no epsilon divides by zero.

online-dispatch watch -o watched examples/online_dispatch_find_the_step.py
"""

import torch


class Standardise(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x / x.std(0)  # Divides by zero if a feature is the same in the whole batch.


torch.manual_seed(0)
layers = Standardise(), torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)
model = torch.nn.Sequential(*layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(320):
    features = torch.randn(64, 8)
    if step == 300:
        features[:, 3] = 0
    loss = torch.nn.functional.mse_loss(model(features), features[:, :1].sin())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"last loss {loss.item():.3f}")
