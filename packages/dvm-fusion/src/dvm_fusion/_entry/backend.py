"""The torch.compile backend, which Dynamo finds by its entry point."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._ir.plan import Plan
from .._loader import LoadedPlan
from .._lowering.decompositions import decompositions
from .._options import Options
from .._torch import trace_to_aten
from .handover import Handover
from .pipeline import make_plan

log = logging.getLogger("dvm_fusion")


def load(plan: Plan, given: dict[str, Any], mode: str | None) -> LoadedPlan:
    return LoadedPlan(plan, Options.read(given, mode))


def compile_with(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    observe: Callable[[str, Plan], None],
    given: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    options, handover = Options.read(given, mode), Handover(module, inputs, load, given or {}, mode)

    def compile_phase(phase: str, is_training: bool, aten_module: fx.GraphModule, _: Any) -> Any:
        function_of = handover.offer(aten_module)
        plan = make_plan(aten_module, options, is_training=is_training, weights=handover.weights(options))
        observe(phase, plan)
        function = function_of(LoadedPlan(plan, options))
        # Dynamo may be active when autograd calls the backward, and must not trace what that calls.
        return function if phase == "forward" else torch.compiler.disable(function)

    inference, forward = (functools.partial(compile_phase, "forward", each) for each in (False, True))
    backward = torch.compiler.disable(functools.partial(compile_phase, "backward", True))
    with handover.tracing():
        traced = trace_to_aten(module, inputs, inference, forward, backward, decompositions())
    return handover.instead_of(traced)


def dvm(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    return compile_with(module, inputs, functools.partial(log.debug, "the %s plan:\n%s"), options, mode)
