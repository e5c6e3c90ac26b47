"""Under torchrun: several short DDP jobs, each recorded to a folder of its own, to pay for start-up once."""

import contextlib
import io
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed import all_reduce
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, default_collate

from mstx_patch import apply_mstx_patch

# Long against the jitter of a loaded machine.
WORK = 0.08
STEPS = 10


class Model(nn.Module):
    def __init__(self, forward, backward, buffers):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4) if buffers else nn.ReLU())
        self.forward_seconds, self.backward_seconds = forward, backward

    def forward(self, inputs):
        time.sleep(self.forward_seconds)
        outputs = self.layers(inputs)
        outputs.register_hook(lambda _: time.sleep(self.backward_seconds))
        return outputs


class Plain(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).sin()


class Saved:
    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        time.sleep(self.seconds)
        return dict, ()


def train(loader=0, forward=0, backward=0, optimizer=0, save=0, stall=0, buffers=False, sharded=False):
    model = Model(WORK + forward, backward, buffers)
    if sharded:
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    update = torch.optim.SGD(model.parameters())
    update.register_step_pre_hook(lambda *_: time.sleep(optimizer))
    batches = DataLoader(
        torch.ones(2 * STEPS, 4), 2, collate_fn=lambda rows: time.sleep(loader) or default_collate(rows)
    )
    for index, inputs in enumerate(batches):
        time.sleep(stall * (index % 5 == 4))
        model(inputs).sum().backward()
        update.step()
        if index % 4 == 3 and rank == 0:
            torch.save(Saved(save), io.BytesIO())


def collectives():
    tensor, other = torch.ones(2), 1 - rank
    all_reduce(tensor)
    assert tensor.tolist() == [2, 2]
    dist.all_reduce(tensor, async_op=True).wait()
    dist.broadcast(tensor, 0)
    dist.all_gather([torch.empty(2), torch.empty(2)], tensor)
    dist.all_gather_object([None, None], tensor)
    exchange = [dist.P2POp(dist.isend, tensor, other), dist.P2POp(dist.irecv, torch.empty(2), other)]
    for request in dist.batch_isend_irecv(exchange):
        request.wait()
    (dist.recv if rank else dist.send)(tensor, other)
    dist.barrier()


def compiled(recording):
    """Dynamo's work on a collective in a full graph, and on DDP with and without compiled autograd."""
    torch._dynamo.reset()
    counters.clear()

    @torch.compile(backend="eager", fullgraph=True)
    def total(tensor):
        tensor = tensor + 1
        dist.all_reduce(tensor)
        return tensor

    model = torch.compile(nn.parallel.DistributedDataParallel(Plain(2, 2)), backend="eager")
    with recording:
        for _ in range(2):
            model(total(torch.ones(2))).sum().backward()
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                torch.ones(2, requires_grad=True).sin().sum().backward()
    return {name: dict(counters[name]) for name in ("stats", "graph_break", "compiled_autograd")}


root = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
for name, job in {
    "collectives": collectives,
    "healthy": train,
    "loader": lambda: train(loader=WORK),
    "save": lambda: train(save=5 * WORK),
    "forward": lambda: train(forward=WORK * rank),
    "backward": lambda: train(backward=WORK * (1 - rank)),
    "optimizer": lambda: train(optimizer=WORK * rank, buffers=True),
    "stall": lambda: train(stall=0.8 * rank),
    "sharded": lambda: train(forward=WORK * rank, sharded=True),
}.items():
    with apply_mstx_patch(root / name):
        job()
work = [compiled(contextlib.nullcontext()), compiled(apply_mstx_patch(root / "compiled"))]
(root / f"compiled{rank}.json").write_text(json.dumps(work))
dist.barrier()
dist.destroy_process_group()
