"""What a backend hands to AOTAutograd for each graph, and to Dynamo in the end."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx

from .._loader import LoadedPlan
from .._torch import is_compiling_to_save
from .shortcut import Shortcut


class Handover:
    def __init__(self, inputs: Sequence[Any], load: Any, given: Mapping[str, Any], mode: str | None) -> None:
        """The last three are how a saved plan will be loaded: see `saving.Load`."""
        self.saves = is_compiling_to_save()
        self._shortcut, self._how = Shortcut(inputs), (load, dict(given), mode)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Run AOTAutograd inside it."""
        if not self.saves:
            yield
            return
        from .saving import bundling

        with bundling():
            yield

    def offer(self, module: fx.GraphModule) -> Callable[[LoadedPlan], Any]:
        """Call it before the graph is changed. What it returns makes AOTAutograd's function from the plan."""
        if self.saves:
            from .saving import SavedPlan

            return lambda loaded: SavedPlan(loaded, *self._how)
        accept = self._shortcut.offer(module)

        def boxed(loaded: LoadedPlan) -> Any:
            accept(loaded)
            return loaded.boxed()

        return boxed

    def instead_of(self, wrapped: Callable[..., Any]) -> Callable[..., Any]:
        return self._shortcut.instead_of(wrapped)
