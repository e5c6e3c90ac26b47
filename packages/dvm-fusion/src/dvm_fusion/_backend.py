"""The torch.compile backend, which Dynamo finds by its entry point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ._aten.decompositions import decompositions
from ._fx.compile import CompiledGraph, compile_graph
from ._fx.updates import protecting_updates
from ._shortcut import Shortcut
from ._torch import trace_to_aten

Observer = Callable[[str, CompiledGraph], None]


def compile_with(
    module: fx.GraphModule, inputs: Sequence[Any], observe: Observer | None
) -> Callable[..., Any]:
    shortcut = Shortcut(inputs)

    def compiler(phase: str) -> Callable[[fx.GraphModule, Any], Any]:
        def compile_phase(aten_module: fx.GraphModule, _: Any) -> Any:
            accept = shortcut.offer(aten_module)
            compiled = compile_graph(aten_module)
            accept(compiled.run)
            if observe:
                observe(phase, compiled)
            # Dynamo may be active when autograd calls the backward, and must not trace it.
            run: Any = torch.compiler.disable(compiled.run) if phase == "backward" else compiled.run
            run._boxed_call = True
            return run

        return compile_phase

    backward = torch.compiler.disable(compiler("backward"))
    with protecting_updates(module):
        traced = trace_to_aten(module, inputs, compiler("forward"), backward, decompositions())
    return shortcut.instead_of(traced)


def dvm(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    if settings:
        raise TypeError(f"the dvm backend takes no {' or '.join(settings)}")
    return compile_with(module, inputs, None)
