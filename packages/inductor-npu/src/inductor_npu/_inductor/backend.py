"""The torch.compile backend, which Dynamo finds by its entry point."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._functorch import config as autograd_config
from torch._inductor import config
from torch._inductor.codegen import common
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import get_custom_graph_passes

from dvm_fusion._extension import Shortcut, decompositions, define_operators, protecting_updates

from .._options import Options, split_options
from .admission import AdmissionPass, active_pass, register_index_put
from .ascend import taking_over_npu
from .products import register_products
from .scheduling import NpuScheduling

aten = torch.ops.aten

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
}


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Inductor's own are not all exact, and our lowerings need none. These only rename views."""
    views = [aten.t.default, aten.transpose.int, aten.unbind.int, aten._reshape_alias.default]
    views += [aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default]
    return {**get_decompositions(views), **decompositions()}


def _compile_graph(shortcut: Shortcut, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    # compile_fx's own stand-in for the table cannot be hashed, which would switch the graph cache off.
    kwargs["get_decomp_fn"] = _decompositions
    accept = shortcut.offer(module)
    with taking_over_npu(module.graph):
        compiled = compile_fx_inner(module, *args, **kwargs)
    # Around the generated function, Inductor keeps books for Triton that cost as much as a small kernel.
    generated = getattr(compiled, "current_callable", None)
    if generated is None:
        return compiled
    accept(generated)
    direct: Any = functools.partial(generated)
    direct._boxed_call = True
    return direct


@functools.cache
def _register() -> None:
    """Inductor has one scheduling for each device. Ours passes on every graph that is not ours."""
    define_operators()
    register_products()
    register_index_put()
    common.init_backend_registration()
    stock = common.device_codegens["cpu"]
    common.register_backend_for_device(
        "cpu",
        lambda scheduler: NpuScheduling(scheduler) if active_pass() else stock.scheduling(scheduler),
        stock.wrapper_codegen,
        stock.cpp_wrapper_codegen,
        stock.fx_wrapper_codegen,
        common.custom_backend_passes.get("cpu"),
        common.custom_backend_codegen_configs.get("cpu"),
    )


def _settings(options: Options, given: dict[str, Any]) -> dict[str, Any]:
    known = config.get_config_copy()
    for name, value in given.items():
        if name not in known:
            own = ", ".join(Options._fields)
            raise ValueError(
                f"{name!r} is neither an option of inductor_npu ({own}) nor a setting of Inductor"
            )
        if _REQUIRED.get(name, value) != value:
            raise ValueError(f"inductor_npu needs the setting {name!r} to be {_REQUIRED[name]}")
    users_passes = get_custom_graph_passes(
        given.get("post_grad_custom_post_pass", config.post_grad_custom_post_pass)
    )
    return given | _REQUIRED | {"post_grad_custom_post_pass": [*users_passes, AdmissionPass(options)]}


def inductor_npu(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    if mode is not None:
        raise ValueError(f"inductor_npu has no mode {mode!r}: it tunes hot kernels by itself")
    settings = _settings(*split_options(options or {}))
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
        settings.setdefault("layout_optimization", False)  # its channels-last copies would be saved too
    _register()
    shortcut = Shortcut(inputs)
    # That cache can replay a stale Python float. The graph cache below it is safe, and stays on.
    with autograd_config.patch(enable_autograd_cache=False), protecting_updates(module):
        compiled: Any = compile_fx(
            module, inputs, functools.partial(_compile_graph, shortcut), settings, _decompositions()
        )
    # It comes wrapped to keep Dynamo out, which Dynamo sees to again. Each wrapper costs microseconds.
    return shortcut.instead_of(getattr(compiled, "_torchdynamo_orig_callable", compiled))
