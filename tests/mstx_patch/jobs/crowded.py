"""Real arithmetic on two cores at most, with as many threads as the argument says."""

import os
import sys
import time

import torch

for thread in os.listdir("/proc/self/task"):
    os.sched_setaffinity(int(thread), sorted(os.sched_getaffinity(0))[:2])
torch.set_num_threads(int(sys.argv[1]))
model = torch.nn.Sequential(
    *(layer for _ in range(4) for layer in (torch.nn.Linear(256, 256), torch.nn.GELU()))
)
optimizer, inputs = torch.optim.SGD(model.parameters()), torch.randn(512, 256)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
deadline, steps = time.monotonic() + 2, 0
while time.monotonic() < deadline or steps < 4:
    model(inputs).sum().backward()
    optimizer.step()
    steps += 1
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
