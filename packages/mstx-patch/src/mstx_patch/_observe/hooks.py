"""Which functions of torch and its neighbours make which ranges. Names that a version lacks are skipped."""

import functools
import gc
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, dataloader

from .._faults import contained
from .._format import COLLECTIVE, FORWARD, LOAD, OPTIMIZER, SAVE
from .._record.job import Job
from .._record.recorder import recorder
from .._record.sinks import Mstx, Nvtx
from .collector import GarbageCollection
from .imports import ImportWatcher
from .intercept import Args, Patches, Probe
from .model import ModelWatch, detach_replica
from .probes import CHECKPOINTS, COLLECTIVES, FORWARDS, LOADING, UPDATES, Backward, Loading, timed
from .steps import Steps

# torch.save and torch.serialization.save are one function until some tool replaces either.
_SAVES = {
    "torch": ["save"],
    "torch.serialization": ["save"],
    "torch.jit": ["save"],
    "torch.distributed.checkpoint.state_dict_saver": ["save", "async_save", "save_state_dict"],
    "safetensors.torch": ["save", "save_file", "save_model"],
    "torch_npu.utils.serialization": ["save_async"],
}
_LOADS = {
    "torch": ["load"],
    "torch.serialization": ["load"],
    "torch.jit": ["load"],
    "torch.distributed.checkpoint.state_dict_loader": ["load", "load_state_dict"],
    "safetensors.torch": ["load", "load_file", "load_model"],
    "torch_npu.utils.serialization": ["load"],
}
# These save or load for their own ends: to unpickle a tensor, or as the threads of one distributed save.
_NOT_CHECKPOINTS = {
    "torch.storage": ["_load_from_bytes"],
    "torch.distributed.checkpoint.filesystem": ["_write_files_from_queue"],
}
_COLLECTIVES = {
    "all_reduce": ["all_reduce", "all_reduce_coalesced"],
    "all_gather": [
        "all_gather",
        "all_gather_coalesced",
        "all_gather_into_tensor",
        "all_gather_object",
        "all_gather_single",
    ],
    "reduce_scatter": ["reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"],
    "all_to_all": ["all_to_all", "all_to_all_single"],
    "broadcast": ["broadcast", "broadcast_object_list"],
    "reduce": ["reduce"],
    "gather": ["gather", "gather_object"],
    "scatter": ["scatter", "scatter_object_list"],
    "send": ["send", "isend", "send_object_list"],
    "recv": ["recv", "irecv", "recv_object_list"],
    "batch_isend_irecv": ["batch_isend_irecv"],
    "barrier": ["barrier", "monitored_barrier"],
}


class Hooks:
    def __init__(self, steps: Steps, job: Job, patches: Patches) -> None:
        self.model = ModelWatch(timed(FORWARD, FORWARDS, before=steps.working))
        self._steps = steps
        self._job = job
        self._patches = patches
        self._imports = ImportWatcher()
        self._backward = Backward(steps)

    def install(self) -> None:
        self._patches.on_undo(self._imports.close)
        self._patches.on_undo(self.model.stop)
        for part, install in {
            "data loaders": self._hook_loaders,
            "checkpoints": self._hook_checkpoints,
            "forward and backward": self._hook_passes,
            "optimizers": self._hook_optimizers,
            "collectives": self._hook_collectives,
            "the garbage collector": self._hook_collector,
            "profilers": self._hook_profilers,
        }.items():
            with contained(f"attach to {part}"):
                install()

    def _hook_loaders(self) -> None:
        patches = self._patches
        loading = Loading(self._steps, patches)
        for loader in _family(DataLoader):
            patches.observe(loader, "__iter__", loading.start)
        patches.observe(dataloader._BaseDataLoaderIter, "__next__", loading.fetch)
        patches.observe(dataloader._utils.worker, "_worker_loop", Probe(hides=LOADING | CHECKPOINTS))
        previous = vars(DataLoader).get("__init_subclass__")

        def __init_subclass__(cls: Any, /, **kwargs: Any) -> None:
            if previous:
                previous.__get__(None, cls)(**kwargs)
            else:
                super(DataLoader, cls).__init_subclass__(**kwargs)  # type: ignore[misc]
            patches.observe(cls, "__iter__", loading.start)

        patches.replace(DataLoader, "__init_subclass__", classmethod(__init_subclass__))

    def _hook_checkpoints(self) -> None:
        silent = Probe(hides=CHECKPOINTS)
        for table, probe in (
            (_SAVES, timed(SAVE, CHECKPOINTS)),
            (_LOADS, timed(LOAD, CHECKPOINTS)),
            (_NOT_CHECKPOINTS, silent),
        ):
            for module, names in table.items():
                self._imports.when_imported(module, functools.partial(self._observe_all, names, probe))
        for storage in (torch.TypedStorage, torch.UntypedStorage):
            self._patches.observe(storage, "__reduce__", silent)

    def _observe_all(self, names: list[str], probe: Probe, owner: Any) -> None:
        for name in names:
            self._patches.observe(owner, name, probe)

    def _hook_passes(self) -> None:
        self._patches.observe(torch.autograd, "backward", self._backward.probe)
        self._patches.observe(torch.nn.Module, "_replicate_for_data_parallel", Probe(after=detach_replica))

    def _hook_optimizers(self) -> None:
        update = timed(OPTIMIZER, UPDATES, before=self._steps.working, after=self._optimizer_returned)

        # torch marks the `step` of each class that it has set up. Wrappers such as accelerate's have no
        # mark, and must get no range: they are called for every micro-batch, and mostly do nothing.
        def marked(step: Any) -> bool:
            return bool(getattr(step, "hooked", False))

        def observe(optimizer: Any) -> None:
            if marked(optimizer.step):
                self._patches.observe(optimizer, "step", update, down_to=marked)

        for optimizer in _family(torch.optim.Optimizer):
            observe(optimizer)
        set_up = Probe(after=lambda args, _: observe(type(args[0])))
        self._patches.observe(torch.optim.Optimizer, "_patch_step_function", set_up)

    def _optimizer_returned(self, args: Args, _result: object) -> None:
        optimizer = args[0]
        self._steps.optimizer_returned(optimizer)
        if self._job.device is None:
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            self._job.device = next((parameter.device.type for parameter in parameters), None)
        self.model.optimizer_returned(optimizer)

    def _hook_collectives(self) -> None:
        if not dist.is_available():
            return
        probes = {name: timed(name, COLLECTIVES, category=COLLECTIVE) for name in _COLLECTIVES}
        for name, functions in _COLLECTIVES.items():
            for module in (dist.distributed_c10d, dist):
                self._observe_all(functions, probes[name], module)
        # Where the ranks of a model with buffers wait for one another, at the start of forward.
        ddp = torch.nn.parallel.DistributedDataParallel
        self._patches.observe(ddp, "_distributed_broadcast_coalesced", probes["broadcast"])
        self._patches.observe(dist.distributed_c10d, "init_process_group", Probe(after=self._learn_rank))
        self._learn_rank()

    def _learn_rank(self, *_: object) -> None:
        if dist.is_initialized():
            self._job.rank, self._job.world_size = dist.get_rank(), dist.get_world_size()
            self._backward.distributed = self._job.world_size > 1

    def _hook_collector(self) -> None:
        callback = GarbageCollection()
        gc.callbacks.append(callback)
        self._patches.on_undo(lambda: gc.callbacks.remove(callback))

    def _hook_profilers(self) -> None:
        sinks = recorder.sinks
        self._patches.observe(
            torch.autograd.profiler.profile, "__exit__", Probe(before=lambda _: sinks.profiler.end_all())
        )
        if torch.backends.cuda.is_built():
            sinks.attached += (Nvtx(),)

        def attach_mstx(npu: Any) -> None:
            sinks.attached += (Mstx(npu.mstx),)

        self._imports.when_imported("torch_npu.npu", attach_mstx)
        self._imports.when_imported("torch_npu.profiler._add_mstx_patch", self._silence_torch_npu)

    def _silence_torch_npu(self, patch: Any) -> None:
        """torch_npu's patch has no undo, and other tools may have wrapped it. But it reaches MSTX through
        one global of its module, so that is where its `dataloader` and `save_checkpoint` give way to ours."""
        mute = SimpleNamespace(range_start=lambda *_, **__: 0, range_end=lambda *_, **__: None)
        self._patches.replace(patch, "torch_npu", SimpleNamespace(npu=SimpleNamespace(mstx=mute)))


def _family(base: type[object]) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _family(subclass)
