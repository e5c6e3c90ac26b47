"""Facts about an operator, worked out once from its schema, its tags and the tables here."""

import enum
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ._errors import InputError

Arguments = dict[str, Any]
"""An op's arguments by their schema names, in the order given."""
Tensors = dict[str, torch.Tensor]
"""The tensors among them, by path: `other`, `tensors[2]`."""

_SEQUENCES = (list, tuple)


class Family(enum.Enum):
    """How rounding errors arise in an op."""

    EXACT = "moves, selects or casts values"
    POINTWISE = "rounds a few times for each element"
    SOFTMAX = "sums positive terms, so that even its smallest results are accurate"
    ATTENTION = "rounds intermediate matrices to the input's dtype"
    SUM = "may accumulate terms of either sign; also whatever is unknown"


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The tables hold stems: `add` stands for `add_`, `_foreach_add_` and every overload.
_EXACT = names("""
    _to_copy copy clone cat stack _chunk_cat index index_select gather take embedding where masked_fill
    masked_select masked_scatter fill full full_like new_full zero zeros zeros_like new_zeros ones ones_like
    new_ones eye scalar_tensor flip roll repeat tril triu constant_pad_nd slice_backward select_backward
    slice_scatter select_scatter index_copy index_fill neg sign relu threshold threshold_backward hardtanh
    ceil floor trunc clamp clamp_min clamp_max maximum minimum max min amax amin aminmax sort topk kthvalue
    median nanmedian mode cummax cummin max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    adaptive_max_pool3d _local_scalar_dense npu_dtype_cast _npu_dtype_cast _npu_dtype_cast_backward
    npu_format_cast _npu_format_cast
""")
_POINTWISE = names("""
    gelu_backward native_dropout _fused_adam _fused_adamw _fused_sgd _fused_adagrad glu
    _amp_foreach_non_finite_check_and_unscale npu_rotary_mul npu_swiglu npu_swiglu_backward
""")
_NEVER_CANCELLING = names("mul div sqrt rsqrt reciprocal exp exp2 log log2 log10 pow abs sigmoid tanh silu")
_JUMPING = names("""
    div floor_divide remainder fmod round hardshrink softshrink hardshrink_backward softshrink_backward
    hardtanh_backward hardsigmoid_backward hardswish_backward logit logit_backward
""")
_MATMULS = names("""
    mm bmm addmm baddbmm addbmm mv addmv dot vdot _addmm_activation matmul linear
    matmul_backward linear_backward
""")
_BOUND_TO_DTYPE = names("nextafter nan_to_num frexp")
_OVERWRITING = names("copy fill zero uniform normal bernoulli random exponential geometric cauchy log_normal")
_NOT_COMPARABLE = {
    "returns uninitialised memory": names("""
        empty empty_like empty_strided empty_permuted new_empty new_empty_strided _empty_affine_quantized
        _efficientzerotensor
    """),
    "computes nothing": names("""
        _unsafe_view unsafe_split unsafe_split_with_sizes set resize resize_as _resize_output record_stream
        _pin_memory is_pinned is_set_to is_same_size _has_same_storage_numel _fused_sdp_choice _print
        _assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors lift from_file
        _new_zeros_with_same_feature_meta sym_size sym_stride sym_numel sym_storage_offset
    """),
    "reads storage outside its input": names("as_strided_copy as_strided_scatter _reshape_alias_copy"),
    "has many right answers": names("""
        linalg_eig _linalg_eigvals _linalg_eigh _linalg_svd linalg_qr geqrf linalg_lu linalg_lu_factor_ex
        linalg_ldl_factor_ex linalg_lstsq
    """),
    "passes a private workspace between its forward and backward": names("""
        mkldnn_rnn_layer mkldnn_rnn_layer_backward _cudnn_rnn _cudnn_rnn_backward
    """),
}
_TRANSFER_FLAGS = names("pin_memory non_blocking half_to_float")
_COLLECTIVE_NAMESPACES = names("c10d c10d_functional _c10d_functional _c10d_functional_autograd symm_mem")
# Only this many results have a defined meaning. The rest are saved for backward as each kernel likes.
_PUBLIC_RESULTS = {
    "log_sigmoid_forward": 1,
    "multilabel_margin_loss_forward": 1,
    "_embedding_bag": 1,
    "_embedding_bag_forward_only": 1,
    "_ctc_loss": 1,
    "_linalg_det": 1,
    "_linalg_slogdet": 2,
    "_linalg_solve_ex": 1,
    "_batch_norm_with_update": 3,
    "_batch_norm_no_update": 1,
    "_native_batch_norm_legit_no_training": 1,
    "_scaled_dot_product_attention_math_for_mps": 1,
}
# Batch norm updates these although its schema does not say so.
_SECRETLY_WRITTEN = names("running_mean running_var")


@dataclass(frozen=True, eq=False)
class Op:
    function: Any
    name: str
    namespace: str
    bare_name: str
    stem: str
    family: Family
    may_cancel: bool
    argument_names: tuple[str, ...]
    tensor_names: tuple[str, ...]
    """The arguments that may be, or hold, tensors."""
    option_names: tuple[str, ...]
    """The arguments that say in which dtype, or where, to put the result."""
    defaults: Mapping[str, Any]
    written: tuple[str, ...]
    """The arguments that it modifies."""
    returned: frozenset[str]
    """Those of them that it also returns."""
    unread: frozenset[str]
    """The arguments whose values play no part. They may be uninitialised, or have no storage."""
    skip_reason: str | None
    is_seeded: bool
    is_composite: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return find_op, (self.name,)

    @property
    def is_matmul(self) -> bool:
        return self.stem in _MATMULS

    @property
    def is_convolution(self) -> bool:
        return "convolution" in self.stem

    @property
    def may_be_far_off(self) -> bool:
        """Whether a right kernel can miss grossly: at a jump, or in a sum that stalls or underflows."""
        if self.family is Family.SUM:
            return not (self.is_matmul or self.is_convolution)
        return self.family is Family.EXACT or self.stem in _JUMPING

    @property
    def is_bound_to_dtype(self) -> bool:
        """Whether a wider dtype would change what the op means."""
        return self.stem in _BOUND_TO_DTYPE

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        return dict(zip(self.argument_names, args, strict=False), **kwargs)

    def argument(self, arguments: Arguments, name: str) -> Any:
        return arguments[name] if name in arguments else self.defaults.get(name)

    def call(self, function: Callable[..., Any], arguments: Arguments, positional: int) -> Any:
        if positional == len(arguments):
            return function(*arguments.values())
        items = list(arguments.items())
        return function(*(value for _, value in items[:positional]), **dict(items[positional:]))

    def tensors(self, arguments: Arguments) -> Tensors:
        found = {}
        for name in self.tensor_names:
            value: Any = arguments.get(name)
            if type(value) in _SEQUENCES:
                found.update({f"{name}[{i}]": item for i, item in enumerate(value) if torch.is_tensor(item)})
            elif isinstance(value, torch.Tensor):
                found[name] = value
        return found

    def outputs(self, arguments: Arguments, result: Any) -> dict[str, Any]:
        """All that a call produced, by name: `output`, `output[1]`, `running_mean`, `self[7]`."""
        if isinstance(result, tuple):
            result = self._defined_results(arguments, result)
        outputs = {"output": result} if type(result) is torch.Tensor else dict(leaves("output", result))
        for name in self.written:
            if name not in self.returned:
                outputs.update(leaves(name, arguments.get(name)))
        return outputs

    def _defined_results(self, arguments: Arguments, results: tuple[Any, ...]) -> tuple[Any, ...]:
        if mask := arguments.get("output_mask"):
            return tuple(result if wanted else None for result, wanted in zip(results, mask, strict=False))
        saves_nothing = arguments.get("training") is False or (
            self.stem.startswith("nll_loss") and arguments.get("reduction") == 0
        )
        return results[: 1 if saves_nothing else _PUBLIC_RESULTS.get(self.stem)]

    def depth(self, arguments: Arguments, smallest_output: int) -> int:
        """About how many terms are summed into one element."""
        if self.family in (Family.EXACT, Family.POINTWISE):
            return 1
        inputs = [tensor for tensor in self.tensors(arguments).values() if tensor.dim()]
        if not inputs:
            return 1
        if self.is_matmul and self.stem.endswith("_backward"):
            # One gradient sums along the result's rows, and the other over all of them.
            grad = arguments["grad_output" if "grad_output" in arguments else "grad"]
            row = grad.shape[-1] if grad.dim() else 1
            return int(max(row, grad.numel() // max(row, 1)))
        if self.is_matmul:
            matrices = [value for name, value in arguments.items() if name.startswith(("mat1", "batch1"))]
            left = (matrices or [arguments.get("mat", inputs[0])])[0]
            return int(left.shape[-1] * (left.shape[0] if self.stem == "addbmm" else 1))
        if self.is_convolution and "weight" in arguments:
            weight, grad = arguments["weight"], arguments.get("grad_output")
            window = max(weight.shape[:2]) * math.prod(weight.shape[2:])
            return int(window if grad is None else max(window, grad.numel() // max(grad.shape[1], 1)))
        largest = max(inputs, key=torch.Tensor.numel)
        dim = arguments.get("dim")
        row = largest.shape[dim if isinstance(dim, int) and -largest.dim() <= dim < largest.dim() else -1]
        return max(row, largest.numel() // smallest_output)


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in a value, each with its path."""
    if isinstance(value, torch.Tensor | bool | int | float | complex):
        yield name, value
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from leaves(f"{name}[{position}]", item)


def argument_of(path: str) -> str:
    return path.partition("[")[0]


def with_tensors(arguments: Arguments, tensors: Tensors) -> Arguments:
    """The same arguments, with other tensors at these paths."""
    replaced = arguments.copy()
    for path, tensor in tensors.items():
        if path in replaced:
            replaced[path] = tensor
        else:
            name, position = path[:-1].split("[")
            if replaced[name] is arguments[name]:
                replaced[name] = list(arguments[name])
            replaced[name][int(position)] = tensor
    return replaced


def map_tensors(tensors: Tensors, convert: Callable[[str, torch.Tensor], torch.Tensor]) -> Tensors:
    """Convert each tensor once, so that `x.add_(x)` still gets one tensor twice."""
    done: dict[int, torch.Tensor] = {}
    converted = {}
    for path, tensor in tensors.items():
        if id(tensor) not in done:
            done[id(tensor)] = convert(path, tensor)
        converted[path] = done[id(tensor)]
    return converted


def _family(stem: str, namespace: str) -> Family:
    if stem in _EXACT:
        return Family.EXACT
    if stem in ("_softmax", "_safe_softmax", "_masked_softmax"):
        return Family.SOFTMAX
    if "attention" in stem:
        return Family.ATTENTION
    # In-place, out= and foreach variants often lack the tag that their plain op has.
    packet = getattr(getattr(torch.ops, namespace), stem, None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if callable(packet) else []
    if stem in _POINTWISE or any(torch.Tag.pointwise in overload.tags for overload in overloads):
        return Family.POINTWISE
    return Family.SUM


def _is_option(argument: Any) -> bool:
    kind = str(argument.real_type)
    return "ScalarType" in kind or "Device" in kind or argument.name in _TRANSFER_FLAGS


def _skip_reason(function: Any, stem: str) -> str | None:
    if function.namespace in _COLLECTIVE_NAMESPACES:
        return "is a collective, whose result depends on other ranks"
    if function.is_view or torch.Tag.inplace_view in function.tags:
        return "computes nothing"
    if function.namespace in ("profiler", "prim"):
        return "computes nothing"
    return next((reason for reason, stems in _NOT_COMPARABLE.items() if stem in stems), None)


@cache
def describe(function: Any) -> Op:
    schema = function._schema
    namespace, bare_name = schema.name.split("::")
    is_in_place = bare_name.endswith("_") and not bare_name.endswith("__")
    stem = (bare_name[:-1] if is_in_place else bare_name).removeprefix("_foreach_")
    declared = [item for item in schema.arguments if item.alias_info and item.alias_info.is_write]
    returned_aliases = [item.alias_info.before_set for item in schema.returns if item.alias_info]
    argument_names = tuple(item.name for item in schema.arguments)
    secret = _SECRETLY_WRITTEN.intersection(argument_names) if "backward" not in stem else ()
    unread = {item.name for item in declared if item.is_out and namespace == "aten"}
    if namespace == "aten" and (
        stem.endswith("_like") or stem.startswith("new_") or (is_in_place and stem in _OVERWRITING)
    ):
        unread.add("self")
    family = _family(stem, namespace)
    return Op(
        function=function,
        name=f"{namespace}.{bare_name}.{schema.overload_name or 'default'}",
        namespace=namespace,
        bare_name=bare_name,
        stem=stem,
        family=family,
        may_cancel=family not in (Family.EXACT, Family.SOFTMAX) and stem not in _NEVER_CANCELLING,
        argument_names=argument_names,
        tensor_names=tuple(item.name for item in schema.arguments if "Tensor" in str(item.type)),
        option_names=tuple(item.name for item in schema.arguments if _is_option(item)),
        defaults={item.name: item.default_value for item in schema.arguments if item.has_default_value()},
        written=tuple(dict.fromkeys([*(item.name for item in declared), *sorted(secret)])),
        returned=frozenset(item.name for item in declared if item.alias_info.before_set in returned_aliases),
        unread=frozenset(unread),
        skip_reason=_skip_reason(function, stem),
        is_seeded=torch.Tag.nondeterministic_seeded in function.tags,
        is_composite=has_kernel(function, "CompositeImplicitAutograd"),
    )


def has_kernel(function: Any, dispatch_key: str) -> bool:
    name = function.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, dispatch_key
    )


def find_op(name: str) -> Op:
    """The op called `namespace.name.overload`."""
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, torch._ops.OpOverload):
        raise InputError(f"this process has no op {name}; name the module that defines it with --import")
    return describe(found)
