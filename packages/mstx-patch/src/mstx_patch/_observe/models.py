"""Finding the job's models, and deciding what each call of one is: training, evaluation, or a step."""

import gc
import time
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import is_grad_enabled, nn

from .._faults import log
from .._format import DEFAULT_DOMAIN, FORWARD, MODEL_CALL, PHASE, READING, event_head
from .._record.interrupts import unraisable
from .._record.job import Job
from .._record.recorder import Label, local, recorder
from .._record.span import Span, span_of
from . import slots
from .batches import Batches
from .evaluation import Evaluation
from .generation import Generations
from .groups import EVALUATIONS, FORWARDS, GENERATIONS
from .intercept import Args, Block, Keywords, Probe
from .leader import Leader
from .steps import Steps

# To find the job's models, we watch every module's call for a while: see `slots.Search`. That slows each call
# a little, so a search ends after this many updates, or this many calls of models that are known already.
UPDATES_IN_A_SEARCH = 2
CALLS_IN_A_SEARCH = 256
# Each new epoch or `eval()` starts a search. For a job that has one in every step, they are rationed: so many
# at once, and then one for each such number of seconds.
SEARCHES_AT_ONCE = 16
SECONDS_FOR_A_SEARCH = 10

_FORWARD = span_of(Label(FORWARD, DEFAULT_DOMAIN, PHASE))


def _unmeasured() -> Span:
    """Without --forward, a call in training is no range that other tools see. Its times are still written, so
    that the summary can tell the model's work from the rest of the loop's."""
    label = Label(FORWARD, DEFAULT_DOMAIN, PHASE)
    label.head, label.for_tools = event_head("M", MODEL_CALL, READING), False
    return span_of(label)


_UNMEASURED = _unmeasured()


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class _Model:
    """A module with weights that the job calls itself: the root, or else parts of it."""

    def __init__(self, module: nn.Module, models: "Models") -> None:
        key = id(module)
        self.reference = weakref.ref(module, unraisable("forget a model", lambda _: models.collected(key)))
        self.trained: bool | None = None
        self.probe = Probe(_UNMEASURED, FORWARDS, before=self._before, after=self._after)
        self._models = models
        self._batches = Batches(module, models.names.of_called(module))
        self._has_returned = self._ends_steps = False
        self._may_have_optimizer = models.optimizers_unseen
        self._steps, self._evaluation = models.steps, models.evaluation

    def measure(self, measured: bool) -> None:
        self.probe.span = _FORWARD if measured else _UNMEASURED
        self._ends_steps = False

    def _before(self, args: Args, keywords: Keywords) -> Block | None:
        module: Any = self.reference()
        block: Block | None
        # The usual calls of training and of inference come first, and call nothing else of ours.
        if recorder.routine is not None and module.training and is_grad_enabled():
            block = None
        elif self._ends_steps and self._steps.by_calls and self._steps.begun and not is_grad_enabled():
            block = _FORWARD
        else:
            block = self._classify(module)
        if recorder.on:
            self._batches.note(args, keywords)
        return block

    def _classify(self, module: nn.Module) -> Block | None:
        """Gives the span for this call, or None for the probe's own."""
        if not self._steps.begun:
            self._steps.begin()
        if self._may_have_optimizer and self._steps.by_calls and is_grad_enabled():
            self._may_have_optimizer = False
            if self._models.had_optimizer(module):
                self._steps.count_updates()
                self._steps.begin()
        if self._steps.by_calls:
            self._ends_steps = self.probe.span is _FORWARD or not self._models.has_root()
            return _FORWARD if self._ends_steps else None
        self.probe.after = None
        if local.thread.inside & EVALUATIONS:
            return _FORWARD
        if module.training and is_grad_enabled():
            if self._evaluation.pending:
                self._evaluation.training(backward=False)
            return None
        if self.trained is None:
            self.trained = self._models.is_trained(module)
        assert self.probe.span is not None
        return self._evaluation.calling(module, self.probe.span, _FORWARD, trained=self.trained)

    def _after(self, _args: Args, _result: object) -> None:
        if self._steps.by_calls and self._ends_steps:
            first, self._has_returned = not self._has_returned, True
            self._models.returned_without_optimizer(self.reference(), first)


class Models:
    def __init__(self, steps: Steps, evaluation: Evaluation, generations: Generations, job: Job) -> None:
        self.steps = steps
        self.names = steps.inspector.names
        self.evaluation = evaluation
        # Set if some optimizer was made before the patch was applied, and so was not seen.
        self.optimizers_unseen = False
        self._generations = generations
        self._job = job
        self._models: dict[int, _Model] = {}
        self._leader = Leader()
        self._updated: set[int] = set()
        self._root: Callable[[], nn.Module | None] = lambda: None
        self._finding_root = False
        self._search = slots.Search(self._called)
        self._updates_left = self._calls_left = 0
        self._searches_paid_at = 0.0
        self._has_scanned = self._closed = False

    def start(self) -> None:
        self.search()
        if slots.dynamo_has_compiled():
            self._scan()

    def close(self) -> None:
        self._closed = True
        self._search.stop()
        for module in self._modules():
            slots.detach(module)
        self._models.clear()

    def measure(self, model: nn.Module | str) -> None:
        """Make `model`'s calls `forward`. "auto" means the one that the next optimizer call updates."""
        self._root = weakref.ref(model) if isinstance(model, nn.Module) else lambda: None
        self._finding_root = not isinstance(model, nn.Module)
        self._job.wants_forward, recorder.routine = True, None
        for module in self._modules():
            self._models[id(module)].measure(self._in_root(module))
            if self._hides_root(module):
                slots.detach(module)
                del self._models[id(module)]
        if isinstance(model, nn.Module):
            self._watch(model)
            self.search()

    def search(self, *_: object) -> None:
        """The job may be about to call a model that we have not seen."""
        moment = time.monotonic()
        if self._closed or self._searches_paid_at > moment + SEARCHES_AT_ONCE * SECONDS_FOR_A_SEARCH:
            return
        self._searches_paid_at = max(self._searches_paid_at, moment) + SECONDS_FOR_A_SEARCH
        self._updates_left, self._calls_left = UPDATES_IN_A_SEARCH, CALLS_IN_A_SEARCH
        recorder.routine = None
        self._search.start()

    def eval_called(self, args: Args, _result: object) -> None:
        if not local.thread.inside & FORWARDS:
            self.evaluation.eval_called()
            self.search()
            module = args[0]
            # Jobs call `eval()` on single layers to freeze them. So a module without children is taken for
            # a model only if it holds all the weights that are trained.
            if slots.dynamo_has_compiled() and (
                module._modules or self._updated <= set(map(id, module.parameters()))
            ):
                self._watch_if_harmless(module)

    def compiled_in_place(self, args: Args, _result: object) -> None:
        """`Module.compile` has replaced the attribute through which we see the module's calls."""
        if model := self._models.get(id(args[0])):
            slots.attach(args[0], model.probe)

    def compile_starting(self) -> None:
        self.steps.inspector.compile_begins()
        self._end_search()
        if not self._has_scanned:
            self._scan()

    def optimizer_returned(self, optimizer: torch.optim.Optimizer, first: bool) -> bool:
        """Gives whether the search for models has ended, so that later updates need not call this."""
        if first:
            self._updated.update(id(each) for each in parameters_of(optimizer) if each.grad is not None)
            for model in list(self._models.values()):
                model.trained = None
        if self._finding_root:
            self._finding_root = False
            if (root := _find_root(optimizer)) is None:
                log.warning("mstx-patch found no model with the optimizer's parameters: forward is derived.")
            else:
                self.measure(root)
        if self._updates_left:
            self._updates_left -= 1
            if not self._updates_left:
                self._end_search()
        return not self._updates_left

    def had_optimizer(self, module: nn.Module) -> bool:
        return any(id(parameter) in self._optimized_earlier for parameter in module.parameters())

    @cached_property
    def _optimized_earlier(self) -> set[int]:
        optimizers = [each for each in _instances(torch.optim.Optimizer) if "param_groups" in vars(each)]
        return {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}

    def has_root(self) -> bool:
        return self._root() is not None

    def is_trained(self, module: nn.Module) -> bool:
        """A teacher or a frozen backbone is not, and runs without gradients in every step."""
        return any(id(parameter) in self._updated for parameter in module.parameters())

    def returned_without_optimizer(self, module: Any, first: bool) -> None:
        if local.thread.inside & GENERATIONS and not self._generations.model_returned(module):
            return
        leader = self._leader
        # A part may be called before the whole, as when a prompt is embedded.
        if first and ((part := leader.current()) is None or _contains(module, part)):
            self._job.device = next((each.device.type for each in module.parameters()), self._job.device)
            if part is not None:
                leader.choose(module)
        if (module is leader.current() and not leader.others) or leader.leads(module):
            self.steps.end()

    def collected(self, key: int) -> None:
        if model := self._models.pop(key, None):
            model.probe.before = model.probe.after = None  # A shallow copy may go on calling it.
            self.search()

    def _modules(self) -> Iterator[nn.Module]:
        return (module for model in list(self._models.values()) if (module := model.reference()) is not None)

    def _end_search(self) -> None:
        self._updates_left = self._calls_left = 0
        self._search.stop()

    def _called(self, module: nn.Module) -> None:
        if (model := self._models.get(id(module))) or self._hides_root(module):
            if (
                model
            ):  # The thread that found it may not have come so far, and its parts would pass for models.
                slots.attach(module, model.probe)
            self._calls_left -= 1
            if self._calls_left <= 0:
                self._end_search()
        # torch.export and its like call stand-ins for the model.
        elif not torch.compiler.is_compiling() and _has_weights(module):
            self._watch(module)

    def _watch(self, module: nn.Module) -> None:
        if id(module) in self._models or self._closed or self._hides_root(module):
            return
        model = _Model(module, self)
        model.measure(self._in_root(module))
        slots.attach(module, self._models.setdefault(id(module), model).probe)

    def _watch_if_harmless(self, module: nn.Module) -> None:
        if id(module) not in self._models and slots.hidden_from_dynamo(module) and _has_weights(module):
            self._watch(module)

    def _in_root(self, module: nn.Module) -> bool:
        """Whether it is the measured model, a part of it, or a wrapper such as DDP's that adds no weights."""
        root = self._root()
        if root is None or _contains(root, module):
            return root is not None
        return _contains(module, root) and len([*module.parameters()]) == len([*root.parameters()])

    def _hides_root(self, module: nn.Module) -> bool:
        """Only the outermost call is seen, so a larger model around the measured one must not be watched."""
        root = self._root()
        return root is not None and _contains(module, root) and not self._in_root(module)

    def _scan(self) -> None:
        """A search would fail compiled code's guards. So look through the heap for the models instead."""
        self._has_scanned = True
        for root in _roots():
            if _has_weights(root):
                self.names.of(root)
            self._watch_siblings(root)
            self._watch_if_harmless(root)

    def _watch_siblings(self, parent: nn.Module) -> None:
        if id(parent) in self._models:
            return
        children = list(parent.children())
        if any(id(child) in self._models for child in children):
            for child in children:
                self._watch_if_harmless(child)
        for child in children:
            self._watch_siblings(child)


def _contains(whole: nn.Module, part: nn.Module) -> bool:
    return any(each is part for each in whole.modules())


def _has_weights(module: nn.Module) -> bool:
    """A loss or a transform has none, and is no model."""
    return any(True for _ in module.parameters()) or any(
        "_packed_params" in each._modules for each in module.modules()
    )


def _instances(kind: type) -> list[Any]:
    # type() rather than isinstance(), which would wake lazy proxies.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _roots() -> list[nn.Module]:
    """The modules that are part of no other."""
    modules = [module for module in _instances(nn.Module) if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def _find_root(optimizer: torch.optim.Optimizer) -> nn.Module | None:
    """The root with most of the optimizer's parameters."""
    updated = set(map(id, parameters_of(optimizer)))
    owned = [(len(updated.intersection(map(id, root.parameters()))), root) for root in _roots()]
    count, root = max(owned, key=lambda pair: pair[0], default=(0, None))
    return root if count else None
