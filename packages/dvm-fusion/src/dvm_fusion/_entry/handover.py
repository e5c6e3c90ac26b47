"""What a backend hands to AOTAutograd for each graph, and to Dynamo in the end."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad

from .._loader import LoadedPlan
from .._torch import guard_on_dual_level, is_compiling_to_save, keep_saved_tensors_intact, tree_leaves
from .shortcut import Shortcut


def _unless_dual(compiled: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    """Kernels compute no tangents, so Dynamo's own graph takes the calls that bring some."""

    def run(*inputs: Any) -> Any:
        tensors = (x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor))
        is_dual = any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
        return (eager if is_dual else compiled)(*inputs)

    return run


class Handover:
    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        load: Any,
        given: Mapping[str, Any],
        mode: str | None,
    ) -> None:
        """The last three are how a saved plan will be loaded: see `saving.Load`."""
        self.saves = is_compiling_to_save()
        self._for_duals = module if guard_on_dual_level() else None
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
        keep_saved_tensors_intact()
        if self.saves:
            from .saving import SavedPlan

            return lambda loaded: SavedPlan(loaded, *self._how)
        accept = self._shortcut.offer(module)

        def boxed(loaded: LoadedPlan) -> Any:
            accept(loaded)
            return loaded.boxed()

        return boxed

    def instead_of(self, wrapped: Callable[..., Any]) -> Callable[..., Any]:
        compiled = self._shortcut.instead_of(wrapped)
        return _unless_dual(compiled, self._for_duals) if self._for_duals else compiled
