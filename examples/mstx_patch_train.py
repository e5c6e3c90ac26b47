"""A small training job that knows nothing of mstx-patch, with faults to plant.

mstx-patch run -o trace examples/mstx_patch_train.py --slow loader
mstx-patch summary trace
"""

import argparse
import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

FAULTS = ["loader", "save", "rank", "evaluation", "stall", "memory", "module", "hook", "hang"]
BATCH = 8
# Stands in for a real model's arithmetic, so that the job looks the same on any machine.
FORWARD_SECONDS = 0.04


class SlowReLU(nn.Module):
    def forward(self, inputs):
        time.sleep(0.06)
        return inputs.relu()


class Model(nn.Module):
    def __init__(self, seconds, activation):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), activation, nn.Linear(32, 1))
        self.seconds = seconds

    def forward(self, inputs):
        time.sleep(self.seconds)
        return self.layers(inputs)


class SlowToSave:
    def __reduce__(self):
        time.sleep(0.3)
        return dict, ()


def slow_collate(samples):
    time.sleep(2 * FORWARD_SECONDS)
    return default_collate(samples)


def log_activations(module, inputs, output):
    time.sleep(0.003)


def upload_metrics():
    time.sleep(20)


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    print(
        f"error {sum((model(inputs) - targets).abs().mean() for inputs, targets in loader) / len(loader):.3f}"
    )
    model.train()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slow", choices=FAULTS)
    slow = parser.parse_args().slow
    distributed = "RANK" in os.environ
    if distributed:
        dist.init_process_group("gloo")
    rank = dist.get_rank() if distributed else 0

    torch.manual_seed(rank)
    data = TensorDataset(torch.randn(10 * BATCH, 16), torch.randn(10 * BATCH, 1))
    loader = DataLoader(data, batch_size=BATCH, collate_fn=slow_collate if slow == "loader" else None)
    activation = SlowReLU() if slow == "module" else nn.ReLU()
    model = Model(FORWARD_SECONDS * (2 if slow == "rank" and rank == 1 else 1), activation)
    if distributed:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())

    kept = []
    for epoch in range(3):
        for index, (inputs, targets) in enumerate(loader):
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if slow == "stall" and index % 5 == 3:
                time.sleep(0.8)
            if slow == "memory":
                kept.append(torch.ones(10_000_000))
            if slow == "hook":
                activation.register_forward_hook(log_activations)
            if slow == "hang" and (epoch, index) == (1, 0) and rank == int(distributed):
                upload_metrics()
        if slow == "evaluation":
            evaluate(model, DataLoader(data, batch_size=BATCH // 4))
        if rank == 0:
            with tempfile.TemporaryFile() as file:
                torch.save([model.state_dict(), SlowToSave() if slow == "save" else None], file)
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
