"""The torch.compile backend, which Dynamo finds by its entry point."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import get_custom_graph_passes
from torch.utils._python_dispatch import _disable_current_modes

from dvm_fusion._extension import Handover, decompositions, make_plan, operators_as_in_eager, serialize

from .._options import CAPTURE_OPTION, Options
from .._runtime import load, load_saved
from .._tuning.contractions import tuned
from .planning import PlanningPass

# Settings that a user's options do not override.
_REQUIRED = {
    # Each of these would change eager's answer.
    "pattern_matcher": False,  # drops rounding casts, and rewrites softmax and attention
    "joint_graph_constant_folding": False,  # returns x itself for x * 1, and -0.0 for -0.0 + 0
    "constant_and_index_propagation": False,  # sympy's integers never wrap, and its zero has no sign
    "fallback_random": True,  # a seed must draw eager's numbers
    "reorder_for_locality": False,  # would reorder those draws
    # The first drops the copy that a swap needs. The second fails on a draw without tensor arguments.
    "disabled_passes": "remove_noop_ops chain_random_ops_ordering",
    # Each of these would need code that this backend does not generate.
    "cpp_wrapper": False,
    "fx_wrapper": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "combo_kernels": False,
    "benchmark_fusion": False,
    "loop_ordering_after_fusion": False,
    "loop_index_inversion_in_fusion": False,
    "freezing": False,
    "use_post_grad_passes": True,  # the last one makes the plan
}
# They would rewrite the bodies of control flow, for Inductor's own lowering, before those are planned.
_LATE_PASSES = "reinplace_inplaceable_ops decompose_auto_functionalized"
_LATE_PASSES += " decompose_scan_to_while_loop decompose_map_to_while_loop"


def _compile_graph(
    options: Options, handover: Handover, module: fx.GraphModule, *args: Any, **kwargs: Any
) -> Any:
    # compile_fx's own stand-in for the table cannot be hashed, which would switch the graph cache off.
    kwargs["get_decomp_fn"] = decompositions
    function_of = handover.offer(module)
    planning = PlanningPass(
        module, options, handover.weights(options), is_training=not kwargs.get("is_inference")
    )
    passes = [*get_custom_graph_passes(config.post_grad_custom_post_pass), planning]
    disabled = f"{config.disabled_passes} {_LATE_PASSES}"

    def compile_with(**settings: Any) -> Any:
        settings.update(post_grad_custom_post_pass=passes, disabled_passes=disabled)
        # AOTAutograd must not take the strides of the plan's text for those of the graph's results.
        with (
            config.patch(settings),
            operators_as_in_eager(),
            torch._guards.TracingContext.report_output_strides(),
        ):
            return compile_fx_inner(module, *args, **kwargs)

    if not hasattr(compiled := compile_with(), "current_callable"):  # a graph with no calls is not compiled
        return (
            function_of(load(make_plan(module, options, is_training=True), options))
            if handover.saves
            else compiled
        )
    try:
        plan = planning.plan_in(compiled, len(args[0]))
    except serialize.MissingObject:
        plan = planning.plan_in(compile_with(fx_graph_cache=False, fx_graph_remote_cache=False), len(args[0]))
    if options.tunes_contractions:
        with _disable_current_modes():
            plan = tuned(plan, options)
    return function_of(load(plan, options))


def inductor_npu(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    own = Options.read(options, mode, others=config.get_config_copy())
    settings = {
        name: value
        for name, value in (options or {}).items()
        if name not in (*Options.names(), CAPTURE_OPTION)
    }
    for name, value in settings.items():
        if _REQUIRED.get(name, value) != value:
            raise ValueError(f"inductor_npu needs the setting {name!r} to be {_REQUIRED[name]}")
    if own.layout_optimization is None and not config.layout_optimization:
        own = dataclasses.replace(own, layout_optimization=False)
    given = {name: value for name, value in (options or {}).items() if name not in settings}
    handover = Handover(module, inputs, load_saved, given, mode)
    # That cache can replay a stale Python float. The graph cache below it is safe, and stays on.
    with autograd_config.patch(enable_autograd_cache=False), handover.tracing():
        compile_graph = functools.partial(_compile_graph, own, handover)
        compiled: Any = compile_fx(module, inputs, compile_graph, settings | _REQUIRED, decompositions())
    # It comes wrapped to keep Dynamo out, which Dynamo sees to again. Each wrapper costs microseconds.
    return handover.instead_of(getattr(compiled, "_torchdynamo_orig_callable", compiled))
