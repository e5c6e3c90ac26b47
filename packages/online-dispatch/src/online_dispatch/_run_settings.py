"""A checked run's record of what decides its results."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ._intercept.batches import Batches, BatchListener
from ._intercept.settings import Settings, SettingsRecorder, fingerprint
from ._intercept.steps import around_optimizers


class RunSettings(BatchListener):
    def __init__(
        self,
        write: Callable[[Settings], None],
        aside: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        self._aside = aside
        self._batches = Batches(self, aside)
        self._recorder = SettingsRecorder(self._batches.names, write)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._batches.watching(), around_optimizers(self._optimizer_steps):
            yield

    def begin_step(self) -> None:
        self._batches.begin_step()
        self._recorder.begin_step()

    def model_called(self, key: str, model: torch.nn.Module) -> None:
        self._recorder.model_called(key, model)

    def batch_seen(self, key: str, tensor: torch.Tensor) -> None:
        if self._recorder.wants_batch():
            self._recorder.note({f"batch {key}": fingerprint(tensor)})

    def _optimizer_steps(self, optimizer: torch.optim.Optimizer) -> None:
        with self._aside():
            self._recorder.optimizer_steps(optimizer)
