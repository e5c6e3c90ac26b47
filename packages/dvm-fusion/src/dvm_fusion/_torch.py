"""The private parts of torch that the compiler uses. Inductor's are in `_inductor`."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeGuard

import sympy
import torch
from torch._decomp.decompositions import _upsample_nearest_vec as nearest_by_indices
from torch._decomp.decompositions import upsample_compute_output_size as upsample_output_size
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._python_dispatch import _disable_current_modes as outside_tracing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "FakeTensor",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "OperatorBase",
    "PythonPrinter",
    "TorchDispatchMode",
    "nearest_by_indices",
    "outside_tracing",
    "size_functions",
    "statically_known_true",
    "suggest_memory_format",
    "tree_leaves",
    "tree_map",
    "upsample_output_size",
]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What a fake tensor remembers of the numbers that were read from it.
MEMOS = "item_memo", "nonzero_memo", "unique_memo", "unique_consecutive_memo"


def expression(value: Any) -> sympy.Expr:
    return value.node.expr


def hint(value: Any) -> Any:
    """The value that a symbolic number had while tracing, or None if it depends on data."""
    return value.node.hint if isinstance(value, SYMBOLIC) else value


def example_values(number: Any) -> dict[sympy.Symbol, Any]:
    """The values that a symbolic number's symbols had while tracing, except those that depend on data."""
    known = number.node.shape_env.backed_var_to_val if number.node.shape_env else {}
    symbols = expression(number).free_symbols
    return {
        s: int(known[s]) if s.is_integer else float(known[s])
        for s in symbols
        if s in known and known[s].is_number
    }


def float_symbol_of(value: Any) -> str | None:
    """The name of the float that Dynamo takes this fake tensor to hold."""
    item = getattr(value, "item_memo", None) if isinstance(value, torch.Tensor) else None
    return str(item.node._expr) if isinstance(item, torch.SymFloat) else None


def is_python_float(number: Any) -> bool:
    """Whether this symbolic number stands for a float among the arguments, which Dynamo wraps in a tensor."""
    from torch._dynamo.source import FloatTensorSource

    if not isinstance(number, torch.SymFloat):
        return False
    shape_env, symbol = number.node.shape_env, number.node._expr
    sources = shape_env.var_to_sources.get(symbol, ())
    return any(
        not source.name.endswith(".item()") or isinstance(source.base, FloatTensorSource)
        for source in sources
    )


def compile_context() -> Any:
    """An object that lives while Dynamo compiles this frame, however often it traces it."""
    return torch._guards.CompileContext.try_get()


def restart_tracing() -> NoReturn:
    """Has Dynamo trace this frame again. No other request to do so gets out of a backend."""
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis

    raise TensorifyScalarRestartAnalysis


def specialized_floats() -> set[str]:
    """Those that Dynamo makes constants of when it traces this frame again."""
    from torch._dynamo.symbolic_convert import TensorifyState

    return TensorifyState.force_specializations


def static_inputs() -> tuple[int, ...]:
    """The positions of the parameters and buffers among the inputs of the graph that is being compiled."""
    facts = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    return tuple(facts.static_input_indices) if facts else ()


def mutated_inputs() -> list[bool]:
    """For each input of the graph that is being compiled, whether the user's function writes it."""
    facts = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    return [info.mutates_data for info in facts.input_info] if facts else []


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


def autograd_settings() -> Any:
    from torch._functorch import config

    return config


@contextlib.contextmanager
def replacing_python_kernels(
    formulas: Mapping[OpOverload, Callable[..., Any] | None],
    shapes: Mapping[OpOverload, Callable[..., Any]],
    around_autograd: Mapping[OpOverload, Callable[..., Any]],
) -> Iterator[None]:
    """Replaces what tracing calls in place of some operators, and the shape functions of others.

    A formula of None leaves its operator whole. A function of `around_autograd` gets the operator's own
    autograd kernel as its first argument.
    """
    keys = torch._C.DispatchKey
    changes = {op: {keys.Autograd: f, keys.CompositeImplicitAutograd: f} for op, f in formulas.items()}
    changes |= {op: {keys.Meta: function} for op, function in shapes.items()}
    for op, function in around_autograd.items():
        changes[op] = {
            keys.Autograd: functools.partial(function, functools.partial(op._op_dk, keys.Autograd))
        }
    before = {op: op.py_kernels for op in changes}

    def install(op: OpOverload, table: Mapping[Any, Any]) -> None:
        op.py_kernels = {key: kernel for key, kernel in table.items() if kernel}
        op._dispatch_cache.clear()

    for op, change in changes.items():
        install(op, before[op] | change)
    try:
        yield
    finally:
        for op, table in before.items():
            install(op, table)


@contextlib.contextmanager
def in_eager() -> Iterator[None]:
    """Inside a trace, runs operators on real tensors, with their real kernels."""
    with outside_tracing(), torch._C._DisablePythonDispatcher():
        yield


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_compiling_to_save() -> bool:
    """Whether this is `aot_compile`, whose result must be fit for a pickle."""
    config = autograd_settings()
    return bool(config.force_autograd_cache and config.bundled_autograd_cache)


def is_strided(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def is_plain_traced_tensor(value: Any) -> TypeGuard[Any]:
    """Whether it stands for a strided tensor, and is no subclass or wrapper of torch.func's."""
    is_traced = type(value) in (FakeTensor, FunctionalTensor)
    return is_traced and is_strided(value) and not torch._C._functorch.is_functorch_wrapped_tensor(value)


def inner_tensors(value: Any) -> list[torch.Tensor]:
    """The tensors that hold a value's data: itself, those that a subclass wraps, or none."""
    if not is_traceable_wrapper_subclass(value):
        return [value] if isinstance(value, torch.Tensor) else []
    return [inner for name in value.__tensor_flatten__()[0] for inner in inner_tensors(getattr(value, name))]


def storage_identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def make_copy_on_write(tensor: torch.Tensor) -> bool:
    """Marks its storage, until anything asks for a pointer to write through.

    False for memory that is not torch's own. The clone is dropped at once, so that first write finds nobody
    to share with, and copies nothing.
    """
    try:
        with outside_tracing():
            tensor.detach()._lazy_clone()
    except RuntimeError:
        return False
    return True


# A view by sizes, strides and a further offset, which neither the dispatcher nor autograd hears of.
reinterpret_tensor: Callable[..., torch.Tensor] = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
# Unlike `data_ptr`, it does not count as a write.
address_of: Callable[[torch.Tensor], int] = torch._C.TensorBase.const_data_ptr  # type: ignore[attr-defined]
is_copy_on_write: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def has_storage_to_itself(tensor: torch.Tensor) -> bool:
    """Whether no other tensor than its base, and so no NumPy array, refers to its storage."""
    storage = tensor.untyped_storage()  # this object is the second user
    return bool(torch._C._storage_Use_Count(storage._cdata) <= 2 + tensor._is_view())


def swap_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    storage._swap_data_ptr_(other)  # type: ignore[attr-defined]


def is_functional(op: OpOverload) -> bool:
    schema = op._schema
    return not schema.is_mutable and any("Tensor" in str(result.type) for result in schema.returns)


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """In the order of the operator's schema, with the defaults filled in."""
    defaults = {each.name: each.default_value for each in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


@functools.cache
def mutates(op: Any) -> bool:
    return isinstance(op, OpOverload) and bool(op._schema.is_mutable)


@functools.cache
def is_pure(op: Any) -> bool:
    """Whether an unused call of it can be dropped. One whose result has a new size cannot."""
    effects = torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape
    if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
        return True  # it is tagged as random, but refuses dropout
    return (
        isinstance(op, OpOverload)
        and op.namespace in ("aten", "quantized_decomposed")
        and not mutates(op)
        and not any(tag in op.tags for tag in effects)
    )


def without_python_frame(op: Any) -> Any:
    return op._op if type(op) is OpOverload else op


def compiling_backward_at_once() -> Any:
    return autograd_settings().patch(force_non_lazy_backward_lowering=True)


@contextlib.contextmanager
def recording_frames() -> Iterator[list[Any]]:
    """Collects Dynamo's metrics of each frame that it tries to compile in the block, at its end."""
    from torch._dynamo import utils

    frames: list[Any] = []
    limit, earlier = utils._compilation_metrics.maxlen or 0, len(utils.get_compilation_metrics())
    utils.set_compilation_metrics_limit(1 << 30)
    try:
        yield frames
        frames += utils.get_compilation_metrics()[earlier:]
    finally:
        utils.set_compilation_metrics_limit(limit)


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
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def partition(*args: Any, **kwargs: Any) -> Any:
        # That pass imports Inductor's compiler too, and our kernels merge equal values themselves.
        with autograd_settings().patch(cse=False):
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


@contextlib.contextmanager
def composite_decompositions() -> Iterator[dict[Any, Callable[..., Any]]]:
    """For `run_decompositions`, which otherwise keeps the operators that are made of others.

    Torch remembers which those are, but `replacing_python_kernels` changes that. So we must not use the
    list from the program's own exports, nor leave ours to them.
    """
    from torch._export import utils

    forget = utils._collect_all_valid_cia_ops_for_aten_namespace.cache_clear
    forget()
    try:
        yield {op: utils._get_decomp_for_cia(op) for op in utils._collect_all_valid_cia_ops()}
    finally:
        forget()


def remove_effect_tokens(program: torch.export.ExportedProgram) -> None:
    """Makes plain calls of those that only have an effect, such as the check that a matrix has an inverse."""
    from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

    _remove_effect_tokens(program)


def guards_of(program: torch.export.ExportedProgram) -> list[str]:
    """Python expressions on its arguments, which the export has assumed."""
    return list(program._guards_code)


def define_quantized_operators() -> None:
    importlib.import_module("torch.ao.quantization.fx._decomposed")


def with_torch_npus_backend(fn: Callable[..., Any]) -> Any:
    """Compiles with torch_npu's own DVM backend. That changes Inductor for the whole process."""
    os.environ["TORCHINDUCTOR_NPU_BACKEND"] = "dvm"
    os.environ.pop("CI", None)  # with it, Inductor refuses the fallbacks that torch_npu registers
    importlib.import_module("torch_npu._inductor")
    scheduler: Any = importlib.import_module("torch._inductor.scheduler")
    scheduler.has_triton = lambda: True  # its DVM backend asks, but uses none
    return torch.compile(fn, options={"npu_backend": "dvm"})
