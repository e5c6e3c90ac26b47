"""The private parts of torch that the compiler uses. Inductor's are in `_inductor`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import sympy
import torch
import torch._inductor.inductor_prims  # defines prims.fma, to which Dynamo traces addcmul_
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as outside_tracing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "OperatorBase",
    "PythonPrinter",
    "TorchDispatchMode",
    "outside_tracing",
    "size_functions",
    "statically_known_true",
    "tree_leaves",
    "tree_map",
]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression(value: Any) -> sympy.Expr:
    return value.node.expr


def hint(value: Any) -> Any:
    """The value that a symbolic number had while tracing, or None if it depends on data."""
    return value.node.hint if isinstance(value, SYMBOLIC) else value


def float_symbol_of(value: Any) -> str | None:
    """The name of the float that Dynamo takes this fake tensor to hold."""
    item = getattr(value, "item_memo", None) if isinstance(value, torch.Tensor) else None
    return str(item.node._expr) if isinstance(item, torch.SymFloat) else None


def specialized_floats() -> set[str]:
    """Those that Dynamo makes constants of when it traces this frame again."""
    from torch._dynamo.symbolic_convert import TensorifyState

    return TensorifyState.force_specializations


def static_inputs() -> tuple[int, ...]:
    """The positions of the parameters and buffers among the inputs of the graph that is being compiled."""
    facts = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    return tuple(facts.static_input_indices) if facts else ()


def keep_saved_tensors_intact() -> None:
    """Tell AOTAutograd that this graph's backward overwrites none, so that it may be run twice."""
    facts = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if facts and facts.bw_donated_idxs:
        facts.bw_donated_idxs.clear()  # a subclass's record shares the list


def guard_on_dual_level() -> bool:
    """Whether forward-mode AD is on. Dynamo compiles the frame again when that changes."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource

    if torch._guards.CompileContext.try_get() and torch._guards.TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_compiling_to_save() -> bool:
    """Whether this is `aot_compile`, whose result must be fit for a pickle."""
    from torch._functorch import config

    return bool(config.force_autograd_cache and config.bundled_autograd_cache)


def is_dense(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def storage_identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_functional(op: OpOverload) -> bool:
    schema = op._schema
    return not schema.is_mutable and any("Tensor" in str(result.type) for result in schema.returns)


def mutates(op: Any) -> bool:
    return isinstance(op, OpOverload) and bool(op._schema.is_mutable)


def without_python_frame(op: Any) -> Any:
    return op._op if type(op) is OpOverload else op


def compiling_backward_at_once() -> Any:
    from torch._functorch import config

    return config.patch(force_non_lazy_backward_lowering=True)


def trace_to_aten(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    inference: Any,
    forward: Any,
    backward: Any,
    decompositions: Any,
) -> Callable[..., Any]:
    """AOTAutograd, without Dynamo's `aot_autograd` helper, which imports Inductor's compiler."""
    from torch._dynamo.utils import counters, flatten_graph_inputs
    from torch._functorch import config
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def partition(*args: Any, **kwargs: Any) -> Any:
        # That pass imports Inductor's compiler too, and our kernels merge equal values themselves.
        with config.patch(cse=False):
            return min_cut_rematerialization_partition(*args, **kwargs)

    def trace(flat_module: Any, flat_inputs: Sequence[Any]) -> Callable[..., Any]:
        # Under DDP, a traced graph's first call returns fake tensors. DDP's graph splitter makes that
        # call itself, but only if this counter says that AOTAutograd ran.
        counters["aot_autograd"]["total"] += 1
        return aot_module_simplified(
            flat_module,
            flat_inputs,
            fw_compiler=forward,
            bw_compiler=backward,
            inference_compiler=inference,
            partition_fn=partition,
            decompositions=decompositions,
            keep_inference_input_mutations=True,
        )

    if any(isinstance(value, list | tuple | dict) for value in inputs):  # compiled autograd
        return flatten_graph_inputs(module, inputs, trace)
    return trace(module, inputs)
