"""`run --kept-step`: the job again, given the batch, random state and weights of a step that `watch` kept."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn import Module

from ._console import counted, say
from ._intercept.batches import Batches, BatchListener
from ._intercept.modules import BEFORE_MODULES
from ._intercept.processes import rank_and_world_size
from ._ops.random_state import RandomState
from ._run import Run
from ._store.kept_steps import KeptStep, load_step
from ._store.reader import open_watch
from ._store.writer import RANK_FOLDER
from ._watch.keeping import devices_of, weights_of
from ._watch.watch import Watch


class _StepChecked(SystemExit):
    """Ends the program as `sys.exit(0)` would."""


def load_own_step(path: Path) -> KeptStep:
    """This rank's file of that step, if it has kept one that takes the job through the same steps."""
    named, (rank, size) = load_step(path), rank_and_world_size()
    if size > 1 and RANK_FOLDER.fullmatch(path.absolute().parent.parent.name):
        for saved in open_watch(path.absolute().parents[2]):
            own = saved.path.parent / path.parent.name / path.name
            if (
                saved.rank == rank
                and own.is_file()
                and ((kept := load_step(own)).weights or not named.weights)
            ):
                kept.weights = kept.weights if named.weights else {}
                return kept
        if path.absolute().parent.parent.name.partition("-")[0] != f"rank{rank}":
            # Another rank's batch would make this one seem at fault too.
            named.batch, named.random_states = {}, {call: {} for call in named.random_states}
    return named


class _Restorer(BatchListener):
    def __init__(self, kept: KeptStep, run: "KeptRun") -> None:
        self._kept, self._run = kept, run
        self.batches = Batches(self, run._aside_from_the_job)
        self.has_begun = False
        self.misfits: list[str] = []

    def model_called(self, key: str, model: Module) -> None:
        kept = self._kept
        if key not in kept.random_states or not (kept.weights or self._run.current_step == kept.step):
            # The step is over although no optimizer has stepped, as when the job skips a bad batch.
            if self.has_begun and torch.is_grad_enabled() and next(model.parameters(), None) is not None:
                raise _StepChecked
            return
        self.has_begun = True
        own = weights_of(model)
        for name, tensor in kept.weights.get(self.batches.names.name(model), {}).items():
            if name in own and own[name].shape == tensor.shape:
                own[name].detach().copy_(tensor)
            else:
                self.misfits.append(name)
        kept.weights |= {name: {} for name in kept.weights.keys() & {self.batches.names.name(model)}}
        state = RandomState(devices_of(model))
        state.take(kept.random_states[key])
        state.restore()

    def batch_seen(self, key: str, tensor: torch.Tensor) -> None:
        if self.has_begun and (kept := self._kept.batch.pop(key, None)) is not None:
            # The tensor gets other memory, so the data set that it may be a view of stays as it is.
            tensor.data = kept.to(tensor.device, tensor.dtype)


class KeptRun(Run):
    """With the weights, the job's first step becomes the kept one. Without, it trains up to that step."""

    _offset = 0

    def restore(self, kept: KeptStep) -> None:
        self._kept, self._restorer, self._had_batch = kept, _Restorer(kept, self), bool(kept.batch)
        if not kept.weights and kept.step and not self._options["quiet"]:
            steps = counted(kept.step, "step")
            say(f"online-dispatch: the weights were not kept, so the job first trains for {steps}")

    def _wanted_patches(self) -> Iterator[contextlib.AbstractContextManager[None]]:
        yield self._restorer.batches.watching()
        yield self._hooked()
        yield from super()._wanted_patches()

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        Watch._is_off = True
        BEFORE_MODULES.switch(self._jump, True)
        try:
            yield
        finally:
            BEFORE_MODULES.switch(self._jump, False)
            Watch._is_off = False

    def _jump(self, module: Module) -> None:
        """Right after the restorer has had its turn."""
        if self._restorer.has_begun and not self._is_checking and not self._stopped:
            self._offset, own_step = self._kept.step - self._step, self._step
            self._step = self._kept.step
            self._go_to_step(own_step)

    def _has_step(self, step: int) -> bool:
        return self._restorer.has_begun and super()._has_step(step)

    def _go_to_step(self, step: int) -> None:
        has_moved = step + self._offset != self._step
        super()._go_to_step(step + self._offset)
        if has_moved:
            self._restorer.batches.begin_step()
            if self._restorer.has_begun or (not self._kept.weights and step > self._kept.step):
                raise _StepChecked

    def _invitation_settings(self) -> None:
        """A data loader's work is replaced by the kept batch."""

    def _settle_all(self) -> list[str]:
        notes, restorer = super()._settle_all(), self._restorer
        if not restorer.has_begun:
            notes.append(
                f"the job never made the kept step's call of {next(iter(self._kept.random_states), '')}."
            )
        elif not self._had_batch:
            notes.append("no batch was kept for this rank, so the step ran on the job's own.")
        elif unused := [
            *restorer.misfits,
            *(key for key in self._kept.batch if "without gradients" not in key),
        ]:
            notes.append(
                f"the job had no place for {counted(len(unused), 'kept tensor')}, such as {unused[0]}."
            )
        return notes
