"""Attaching to torch and its neighbours."""

import functools
import gc
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader, dataloader

from .._faults import contained
from .._format import COLLECTIVE, EVALUATION, LOAD, SAVE
from .._inspect.names import family
from .._record.dynamo import never_compiled, transparent
from .._record.job import Job
from .._record.memory import memory
from .._record.recorder import recorder
from .._record.sinks import Mstx, Nvtx
from . import targets
from .backward import Backward
from .collector import GarbageCollection
from .compiles import Compiles
from .evaluation import Evaluation
from .generation import Generations, is_generate_method
from .groups import CHECKPOINTS, COLLECTIVES, EVALUATIONS, FORWARDS, LOADING
from .imports import ImportWatcher
from .intercept import Args, Keywords, Patches, Probe, timed
from .loaders import Loading
from .models import Models
from .slots import detach_replica
from .steps import Steps
from .updates import Updates


class Hooks:
    def __init__(self, steps: Steps, job: Job, patches: Patches, imports: ImportWatcher) -> None:
        self._steps = steps
        self._job = job
        self._patches = patches
        self._imports = imports
        self.evaluation = Evaluation(steps.inspector.unusual_step)
        self._generations = Generations(steps)
        self.models = Models(steps, self.evaluation, self._generations, job)
        self._backward = Backward(steps, self.evaluation)
        job.is_evaluating = self.evaluation.under_way

    def install(self) -> None:
        self._patches.on_undo(self._imports.close)
        self._patches.on_undo(self.models.close)
        for part, install in {
            "data loaders": self._hook_loaders,
            "checkpoints": self._hook_checkpoints,
            "optimizers": self._hook_optimizers,
            "forward and backward": self._hook_passes,
            "evaluation and generation": self._hook_inference,
            "torch.compile": self._hook_compiles,
            "collectives": self._hook_collectives,
            "the garbage collector": self._hook_collector,
            "profilers": self._hook_profilers,
            "the tools that the job may want for itself": self._hook_shared_tools,
        }.items():
            with contained(f"attach to {part}"):
                install()

    def _observe_all(self, names: list[str], probe: Probe, module: Any) -> None:
        for name in names:
            kind, _, function = name.rpartition(".")
            self._patches.observe(vars(module).get(kind) if kind else module, function, probe)

    def _observe_when_imported(self, table: dict[str, list[str]], probe: Probe) -> None:
        for module, names in table.items():
            self._imports.when_imported(module, functools.partial(self._observe_all, names, probe))

    def _for_each_subclass(self, base: Any, action: Callable[[Any], object]) -> None:
        """For the classes of today, and those to come."""
        previous = vars(base).get("__init_subclass__")

        @transparent
        def __init_subclass__(cls: Any, /, **kwargs: Any) -> None:
            if previous:
                previous.__get__(None, cls)(**kwargs)
            else:
                super(base, cls).__init_subclass__(**kwargs)
            if not is_dynamo_compiling():
                act(cls)

        @never_compiled
        def act(kind: Any) -> None:
            with contained(f"attach to a subclass of {base.__name__}"):
                action(kind)

        for kind in family(base):
            act(kind)
        self._patches.replace(base, "__init_subclass__", classmethod(__init_subclass__))

    def _hook_loaders(self) -> None:
        loading = Loading(self._steps, self.evaluation, self._patches, self.models.search)
        self._for_each_subclass(
            DataLoader, lambda kind: self._patches.observe(kind, "__iter__", loading.start)
        )
        self._patches.observe(dataloader._BaseDataLoaderIter, "__next__", loading.fetch)
        worker = Probe(hides=LOADING | CHECKPOINTS | FORWARDS)
        self._patches.observe(dataloader._utils.worker, "_worker_loop", worker)

    def _hook_checkpoints(self) -> None:
        silent = Probe(hides=CHECKPOINTS)
        self._observe_when_imported(targets.SAVES, timed(SAVE, CHECKPOINTS, before=memory.look_closely))
        self._observe_when_imported(targets.LOADS, timed(LOAD, CHECKPOINTS, before=memory.look_closely))
        self._observe_when_imported(targets.NOT_CHECKPOINTS, silent)
        for storage in (torch.TypedStorage, torch.UntypedStorage):
            self._patches.observe(storage, "__reduce__", silent)

    def _hook_passes(self) -> None:
        patches, module = self._patches, torch.nn.Module
        patches.observe(torch.autograd, "backward", self._backward.probe)
        patches.observe(module, "_replicate_for_data_parallel", Probe(after=detach_replica))
        patches.observe(module, "compile", Probe(after=self.models.compiled_in_place))
        patches.observe(module, "eval", Probe(after=self.models.eval_called))
        self.models.start()

    def _hook_inference(self) -> None:
        def evaluating(_args: Args, _keywords: Keywords) -> None:
            self.evaluation.finish()
            self._steps.inspector.unusual_step()
            self.models.search()
            memory.look_closely()

        def observe_generate(kind: Any) -> None:
            if is_generate_method(inspect.getattr_static(kind, "generate", None)):
                self._patches.observe(kind, "generate", self._generations.probe)

        self._observe_when_imported(targets.EVALUATIONS, timed(EVALUATION, EVALUATIONS, before=evaluating))
        self._for_each_subclass(torch.nn.Module, observe_generate)

    def _hook_compiles(self) -> None:
        compiles = Compiles(self._patches, self.models.compile_starting, self._steps.inspector.compile_begins)
        self._imports.when_imported("torch._dynamo.convert_frame", compiles.attach)
        self._imports.when_imported("torch._dynamo.callback", compiles.attach_to_callbacks)

    def _hook_optimizers(self) -> None:
        update = Updates(self._steps, self.evaluation, self.models, self._job).probe

        # torch marks the `step` of each class that it has set up. Wrappers such as accelerate's have no
        # mark, and must get no range: they are called for every micro-batch, and mostly do nothing.
        def marked(step: Any) -> bool:
            return bool(getattr(step, "hooked", False))

        def observe(optimizer: Any) -> None:
            if marked(optimizer.step):
                self._patches.observe(optimizer, "step", update, down_to=marked)

        def set_up(args: Args, _result: object) -> None:
            observe(type(args[0]))
            self._steps.count_updates()

        for optimizer in family(torch.optim.Optimizer):
            observe(optimizer)
            self.models.optimizers_unseen |= marked(optimizer.step)
        self._patches.observe(torch.optim.Optimizer, "_patch_step_function", Probe(after=set_up))

    def _hook_collectives(self) -> None:
        if not dist.is_available():
            return
        probes = {name: timed(name, COLLECTIVES, category=COLLECTIVE) for name in targets.COLLECTIVES}
        for name, functions in targets.COLLECTIVES.items():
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
            self._backward.set_distributed(self._job.world_size > 1)

    def _hook_collector(self) -> None:
        callback = GarbageCollection()
        gc.callbacks.append(callback)
        self._patches.on_undo(lambda: gc.callbacks.remove(callback))

    def _hook_profilers(self) -> None:
        sinks = recorder.sinks

        def stopping(*_: object) -> None:
            sinks.profiler.end_all()
            sinks.profiler.is_prepared = False

        self._patches.observe(
            torch.autograd.profiler.profile, "_prepare_trace", Probe(before=self._preparing)
        )
        self._patches.observe(torch.autograd.profiler.profile, "__exit__", Probe(before=stopping))
        if torch.backends.cuda.is_built():
            sinks.attached += (Nvtx(),)

        def attach_mstx(npu: Any) -> None:
            sinks.attached += (Mstx(npu),)

        self._imports.when_imported("torch_npu.npu", attach_mstx)
        self._imports.when_imported("torch_npu.profiler._add_mstx_patch", self._silence_torch_npu)
        self._imports.when_imported("torch_npu.profiler.profiler_interface", self._follow_npu_profiler)

    def _preparing(self, *_: object) -> None:
        self._steps.inspector.yield_profiler()
        recorder.sinks.profiler.is_prepared = True

    def _hook_shared_tools(self) -> None:
        inspector, observe = self._steps.inspector, self._patches.observe
        for mode in (torch.autograd.detect_anomaly, torch.autograd.set_detect_anomaly):
            observe(mode, "__init__", Probe(before=inspector.yield_anomaly_mode))
        observe(
            torch.profiler.ExecutionTraceObserver, "register_callback", Probe(before=inspector.yield_observer)
        )

    def _follow_npu_profiler(self, interface: Any) -> None:
        sinks = recorder.sinks

        def started(*_: object) -> None:
            sinks.profiler.on_npu = True

        def stopping(*_: object) -> None:
            sinks.profiler.end_all()
            sinks.profiler.on_npu = sinks.profiler.is_prepared = False

        # The patch may be applied while it runs.
        sinks.profiler.on_npu = bool(interface.ProfPathCreator().is_prof_inited)
        sinks.profiler.is_prepared |= sinks.profiler.on_npu
        self._patches.observe(interface._ProfInterface, "init_trace", Probe(before=self._preparing))
        self._patches.observe(interface._ProfInterface, "start_trace", Probe(after=started))
        self._patches.observe(interface._ProfInterface, "stop_trace", Probe(before=stopping))

    def _silence_torch_npu(self, patch: Any) -> None:
        """torch_npu's patch has no undo, and other tools may have wrapped it. But it reaches MSTX through
        one global of its module, so that is where its `dataloader` and `save_checkpoint` give way to ours."""
        mute = SimpleNamespace(range_start=lambda *_, **__: 0, range_end=lambda *_, **__: None)
        self._patches.replace(patch, "torch_npu", SimpleNamespace(npu=SimpleNamespace(mstx=mute)))
