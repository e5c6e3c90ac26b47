"""Gathering a step's figures from the job's hooks, and judging them after each backward and each update."""

import contextlib
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .._intercept.batches import Batches, BatchListener
from .._intercept.modules import results_of
from .._intercept.settings import Settings, SettingsRecorder, fingerprint
from .._ops.evidence import is_capturing_graph
from .._ops.tensors import is_plain_type, local_part
from .._records import RECEIVED, Alarm, StepFigures, worse
from .alarms import NAN, Figures, History, Peaks, first_unusual, trace
from .gauges import Norms, Updates, read_scalars
from .keeping import Keeper, devices_of

# Without a backward pass, as in a long evaluation, the figures are read once there are this many.
_MAX_UNREAD = 1 << 13
_MAX_LOSSES = 4
_MAX_MODULES = 1 << 14


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _joined(norms: Figures) -> dict[str, float]:
    """Of each module's parameters."""
    joined: dict[str, float] = {}
    for name, norm in norms:
        joined[name] = math.hypot(joined[name], norm) if name in joined else norm
    return joined


def _spoilt(data: Tensor) -> float:
    """NaN or inf if it holds that, and otherwise 0. A mask's -inf does not count."""
    return math.nan if data.isnan().any() else math.inf if data.isposinf().any() else 0.0


def _total(norms: Figures) -> float:
    return math.sqrt(sum(norm * norm for _, norm in norms))


class Observer(BatchListener):
    def __init__(
        self,
        budget: float,
        aside: Callable[[], contextlib.AbstractContextManager[object]],
        write_settings: Callable[[Settings], None],
        raise_alarm: Callable[[Alarm, bool], None],
    ) -> None:
        """`raise_alarm` is also told whether the weights are still those that the step began with."""
        self._aside, self._raise_alarm = aside, raise_alarm
        self.batches, self.keeper = Batches(self, aside), Keeper(budget)
        self._settings = SettingsRecorder(self.batches.names, write_settings)
        self._activations, self._gradients = Norms(), Norms()
        self._parameters: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._hooks: dict[int, RemovableHandle] = {}
        self._models: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._updates: weakref.WeakKeyDictionary[Optimizer, tuple[Updates, History]] = (
            weakref.WeakKeyDictionary()
        )
        self._histories: dict[object, History] = {}
        self._peaks = Peaks()
        self._results: set[str] = set()
        self._latest: weakref.ref[Tensor] | None = None
        self._unscaled: Tensor | None = None
        self._is_paused = self._has_trained = False
        self._calm, self._calm_batch = StepFigures(0), dict[str, float]()
        self._start(0)

    def _start(self, step: int) -> None:
        self.figures = StepFigures(step)
        self._batch: list[tuple[str, Tensor]] = []
        self._batch_sizes: dict[str, float] = {}
        self._losses: list[float] = []
        self._alarm: str | None = None
        self._has_updated = self._has_gradients = False

    def end_step(self, next_step: int) -> StepFigures:
        self._inspect()
        ended = self.figures
        self._peaks.add_step(ended.activations)
        if self._alarm is None and ended.activations:
            self._calm, self._calm_batch = ended, self._batch_sizes
        self._start(next_step)
        self.batches.begin_step()
        self._settings.begin_step()
        self.keeper.begin_step(next_step)
        return ended

    def remove_hooks(self) -> None:
        for handle in self._hooks.values():
            handle.remove()
        self._hooks.clear()

    def model_called(self, key: str, model: Module) -> None:
        # Work that is being captured in a device graph does not run now, and cannot be waited for.
        devices = devices_of(model)
        self._is_paused = any(device.type != "cpu" and is_capturing_graph(device) for device in devices)
        if self._is_paused:
            return
        if len(self._activations.entries) > _MAX_UNREAD:
            self._inspect()
        names = self.batches.names
        if self._models.get(id(model)) is not model:
            self._models[id(model)] = model
            for module in model.modules():
                for parameter in module.parameters(recurse=False):
                    self._follow(parameter, names.name(module, model))
        self._settings.model_called(key, model)
        self.keeper.model_called(key, names.name(model), model, devices)

    def _follow(self, parameter: Tensor, name: str) -> str:
        """Where there are several ranks, a hook sees a gradient before it is averaged with the others'."""
        key = id(parameter)
        known = self._parameters.get(key)
        if known is None or known[0]() is not parameter:
            self._hooks.pop(key, None)
            known = self._parameters[key] = weakref.ref(parameter), name
        is_trained = parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter)
        if is_trained and key not in self._hooks and _is_distributed():
            hook = unserializable_hook(partial(self._gradient_seen, known[1]))
            self._hooks[key] = parameter.register_hook(hook)
        return known[1]

    def _gradient_seen(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and not self._is_paused and not torch.compiler.is_compiling():
            with self._aside():
                self._gradients.add(name, gradient)

    def batch_seen(self, key: str, tensor: Tensor) -> None:
        if not self._is_paused:
            copy = self.keeper.hold(key, tensor)
            if self._settings.wants_batch():
                self._batch.append((key, tensor.detach() if copy is None else copy))

    def module_returned(self, module: Module, result: Any, is_model: bool) -> None:
        tensor = result if type(result) is Tensor else next(results_of(result), (0, None))[1]
        name = self.batches.names.of(id(module))
        if tensor is None or name is None or self._is_paused:
            return
        if is_model:
            self._results.add(name)
        elif module._modules and self._latest is not None and self._latest() is tensor:
            return  # It hands on what its last child has returned.
        self._latest = weakref.ref(tensor)
        self._activations.add(name, tensor, is_mean=True)

    def loss_scaled(self, loss: object) -> None:
        self._unscaled = loss.detach() if isinstance(loss, Tensor) and loss.numel() == 1 else None

    def backward_ended(self, roots: list[Tensor]) -> None:
        if self._is_paused:
            return
        self._has_trained = True
        unscaled, self._unscaled = self._unscaled, None
        root = local_part(roots[0].detach()) if roots and roots[0].numel() == 1 else None
        scalars = [item.reshape(()) for item in (root, unscaled) if item is not None and root is not None]
        values = read_scalars(scalars)
        scaled, loss = values[:-1], values[-1] if values else None
        self._has_gradients, reduced = True, Norms()
        for reference, name in self._parameters.values():
            if (parameter := reference()) is not None and (gradient := parameter.grad) is not None:
                reduced.add(name, gradient)
        # Backward meets the modules in about the opposite order to forward.
        order = {entry[0]: position for position, entry in enumerate(self._activations.entries)}
        final = sorted(reduced.read(), key=lambda figure: order.get(figure[0], -1))[::-1]
        # There are hooks only where there are several ranks, and a sharded parameter's is never called.
        own = self._gradients.read() or final
        is_alone = own is final
        if scaled:
            # A gradient scaler lets gradients overflow now and then, and skips that update itself.
            scale = scaled[0] / loss if loss and scaled[0] else math.nan
            is_kept = math.isfinite(_total(own) + _total(final) + scale)
            own, final = ([(name, norm / scale) for name, norm in each if is_kept] for each in (own, final))
        self._inspect(loss, own, () if is_alone else final)

    def _judge(
        self, key: object, what: str, value: float, *, is_steady: bool = False
    ) -> tuple[str, str] | None:
        if key not in self._histories:
            self._histories[key] = History(is_steady=is_steady)
        return self._histories[key].add(what, value)

    def _inspect(self, loss: float | None = None, gradients: Figures = (), reduced: Figures = ()) -> None:
        figures, activations, batch = self.figures, self._activations.read(), self._read_batch()
        by_module = _joined(gradients)
        for table, values in ((figures.activations, activations), (figures.gradients, by_module.items())):
            for name, value in values:
                if name in table or len(table) < _MAX_MODULES:
                    table[name] = worse(table.get(name), value)
        # Each of a step's losses has its own history, as a GAN's two need.
        turn, causes = min(len(self._losses), _MAX_LOSSES), []
        if loss is not None:
            self._losses.append(loss)
            figures.loss = sum(self._losses) / len(self._losses)
            causes.append(("loss", self._judge(("loss", turn), "the loss", loss, is_steady=True)))
        if gradients:
            figures.gradient = worse(figures.gradient, total := _total(gradients))
            causes.append(("backward", self._judge(("gradient", turn), "the gradient's norm", total)))
        if reduced:
            causes.append(
                (RECEIVED, self._judge(("reduced", turn), "the reduced gradient's norm", _total(reduced)))
            )
        for name, value in activations:
            # A model may return masked logits, and in training the loss speaks for a spike.
            if name in self._results and (math.isnan(value) or not (self._has_trained or math.isinf(value))):
                causes.append(("forward", self._judge(name, f"the output of {name}", value)))
        causes.append(("forward", self._peaks.judge(activations)))
        found = [(stage, *cause) for stage, cause in causes if cause]
        if found:
            stage, kind, reason = min(found, key=lambda cause: cause[1] != NAN)
            self._sound(
                self._traced(Alarm(figures.step, 0, kind, reason, stage), batch, activations, gradients)
            )

    def _read_batch(self) -> list[tuple[str, Tensor]]:
        batch, self._batch = self._batch, []
        prints = {key: fingerprint(tensor) for key, tensor in batch}
        self._settings.note({f"batch {key}": value for key, value in prints.items()})
        self._batch_sizes |= {key: value["norm"] for key, value in prints.items() if "norm" in value}
        return batch

    def _traced(
        self, alarm: Alarm, batch: list[tuple[str, Tensor]], activations: Figures, gradients: Figures
    ) -> Alarm:
        sizes = [(key, self._batch_sizes[key]) for key, _ in batch if key in self._batch_sizes]
        if alarm.kind == NAN:
            sizes = [(key, _spoilt(tensor)) for key, tensor in batch if tensor.is_floating_point()]
        in_batch = first_unusual(sizes, self._calm_batch, alarm.kind, least=4)
        trace(alarm, in_batch, activations, [*_joined(gradients).items()], self._calm)
        if alarm.stage == "forward" and alarm.kind == NAN and self._has_spoilt_weights(alarm.module):
            alarm.detail += ", as its weights already did"
        return alarm

    def _has_spoilt_weights(self, module: str) -> bool:
        owned = (reference() for reference, name in self._parameters.values() if name == module)
        return any(each is not None and is_plain_type(each) and not each.isfinite().all() for each in owned)

    def _sound(self, alarm: Alarm) -> None:
        """Once in a step, unless a NaN follows a spike."""
        if self._alarm not in (NAN, alarm.kind):
            self._alarm = alarm.kind
            self._raise_alarm(alarm, not self._has_updated)

    def _trained_by(self, optimizer: Optimizer) -> tuple[list[Tensor], Callable[[Tensor], str]]:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return parameters, lambda parameter: self._follow(parameter, "other parameters")

    def before_update(self, optimizer: Optimizer) -> None:
        if self._is_paused:
            return
        self.batches.stop_catching()
        self._settings.optimizer_steps(optimizer)
        parameters, name_of = self._trained_by(optimizer)
        if self._hooks or optimizer not in self._updates:
            for parameter in parameters:
                if id(parameter) not in self._hooks:
                    name_of(parameter)  # It may have been thawed, or belong to no model that was seen.
        # The job may have used `torch.autograd.grad`. With a closure, its backward is still to come.
        is_due = not self._has_gradients and self._activations.entries
        if (
            is_due
            and torch._C._current_graph_task_id() == -1
            and any(each.grad is not None for each in parameters)
        ):
            self.backward_ended([])
        if optimizer not in self._updates:
            self._updates[optimizer] = Updates(), History()
        self._updates[optimizer][0].begin(parameters, name_of)

    def after_update(self, optimizer: Optimizer) -> None:
        if self._is_paused or optimizer not in self._updates:
            return
        self._has_updated, (gauge, history) = True, self._updates[optimizer]
        updates = gauge.end(*self._trained_by(optimizer))
        if not updates:
            return
        self.figures.updates |= updates
        size = _total([*updates.items()]) / math.sqrt(len(updates))
        self.figures.update = worse(self.figures.update, size)
        if cause := history.add("the update", size):
            alarm = Alarm(self.figures.step, 0, *cause, "update", detail="It begins in the optimizer")
            if origin := first_unusual([*updates.items()], self._calm.updates, alarm.kind):
                alarm.module, alarm.position = origin.name, origin.position
                alarm.detail += f", with {origin.name}: {origin.text('update')}"
            self._sound(alarm)
