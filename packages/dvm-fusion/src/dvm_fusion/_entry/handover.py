"""What a backend hands to AOTAutograd for each graph, and to Dynamo in the end."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad

from .._loader import LoadedPlan
from .._options import Options
from .._targets.host.watching import can_be_watched
from .._torch import (
    guard_on_dual_level,
    inner_tensors,
    is_compiling_to_save,
    keep_saved_tensors_intact,
    mutated_inputs,
    static_inputs,
    tree_leaves,
)
from .shortcut import Shortcut
from .tracing.attention import follow_eagers_attention
from .tracing.gelu import follow_eagers_gelu
from .tracing.gradients import gradients_as_in_eager
from .tracing.operators import operators_as_in_eager
from .tracing.overlaps import unless_overlapping
from .tracing.scalars import scalars_as_in_eager
from .tracing.strides import correct_strides


def _unless_dual(compiled: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    """Kernels compute no tangents, so Dynamo's own graph takes the calls that bring some."""

    def run(*inputs: Any) -> Any:
        tensors = (x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor))
        is_dual = any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
        return (eager if is_dual else compiled)(*inputs)

    return run


def _flags(written: list[bool] | None, count: int) -> bytes:
    """A flag for each input, or nothing if none is written. If the counts differ, all are set."""
    if not written or not any(written):
        return b""
    return bytes(written if len(written) == count else [True] * count)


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
        self._module, self._examples = module, inputs
        self._has_duals = guard_on_dual_level()
        self._shortcut, self._how = Shortcut(inputs), (load, dict(given), mode)
        self._written: list[bool] | None = None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Run AOTAutograd inside it."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(scalars_as_in_eager(self._module, is_saving=self.saves))
            stack.enter_context(operators_as_in_eager())
            stack.enter_context(gradients_as_in_eager(self._module))
            follow_eagers_attention(self._module)
            correct_strides(self._module)
            if self.saves:
                from .saving import bundling

                stack.enter_context(bundling())
            yield

    def weights(self, options: Options) -> tuple[int, ...]:
        """Their positions among the inputs of the graph that AOTAutograd is compiling now."""
        if not options.freezing:
            return static_inputs()
        # AOTAutograd unwraps subclasses, and may merge inputs.
        examples = [inner for x in self._examples for inner in inner_tensors(x) or [x]]
        if len(examples) == len(self._examples) == len(mutated_inputs()):
            return tuple(at for at in static_inputs() if can_be_watched(examples[at]))
        return static_inputs() if all(map(can_be_watched, examples)) else ()

    def offer(self, module: fx.GraphModule) -> Callable[[LoadedPlan], Any]:
        """Call it before the graph is changed. What it returns makes AOTAutograd's function from the plan."""
        keep_saved_tensors_intact()
        follow_eagers_gelu(module)
        is_forward = self._written is None
        if is_forward:
            self._written = mutated_inputs()
        if self.saves:
            from .saving import SavedPlan

            written = (
                _flags(self._written, len(module.graph.find_nodes(op="placeholder"))) if is_forward else b""
            )
            return lambda loaded: SavedPlan(loaded, written, *self._how)
        accept = self._shortcut.offer(module)

        def boxed(loaded: LoadedPlan) -> Any:
            accept(loaded)
            return loaded.boxed()

        return boxed

    def instead_of(self, wrapped: Callable[..., Any]) -> Callable[..., Any]:
        compiled = self._shortcut.instead_of(wrapped)
        if not self.saves and (written := _flags(self._written, len(self._examples))):
            compiled = unless_overlapping(compiled, self._module, self._examples, written)
        return _unless_dual(compiled, self._module) if self._has_duals else compiled
