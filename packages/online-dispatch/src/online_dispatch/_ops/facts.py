"""Facts about an operator, worked out once from its schema, its tags and the tables of `kinds`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from .._errors import InputError
from .._records import NOT_COMPUTING
from . import kinds
from .arguments import Arguments, Tensors, leaves
from .kinds import Family

_SEQUENCES = (list, tuple)


@dataclass(frozen=True, eq=False)
class Op:
    function: Any
    name: str
    namespace: str
    bare_name: str
    packet: str
    """The name without the overload."""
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
    is_elementwise: bool
    """Whether it has one result, each element of which comes from that element of each tensor."""
    is_computing: bool
    is_seeded: bool
    is_random: bool
    """Whether it may draw from a generator."""
    is_composite: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return find_op, (self.name,)

    @property
    def is_matmul(self) -> bool:
        return self.stem in kinds.MATMULS

    @property
    def is_convolution(self) -> bool:
        return "convolution" in self.stem

    @property
    def is_bound_to_dtype(self) -> bool:
        """Whether a wider dtype would change what the op means."""
        return self.stem in kinds.BOUND_TO_DTYPE

    @property
    def picks_nearest(self) -> bool:
        """Which of two pixels that are equally near it picks depends on how it rounds their positions."""
        return "upsample_nearest" in self.stem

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
        return results[: 1 if saves_nothing else kinds.PUBLIC_RESULTS.get(self.stem)]


def _is_option(argument: Any) -> bool:
    kind = str(argument.real_type)
    return "ScalarType" in kind or "Device" in kind or argument.name in kinds.TRANSFER_FLAGS


@cache
def describe(function: Any) -> Op:
    schema = function._schema
    namespace, bare_name = schema.name.split("::")
    is_in_place = bare_name.endswith("_") and not bare_name.endswith("__")
    stem = (bare_name[:-1] if is_in_place else bare_name).removeprefix("_foreach_")
    declared = [item for item in schema.arguments if item.alias_info and item.alias_info.is_write]
    returned_aliases = [item.alias_info.before_set for item in schema.returns if item.alias_info]
    argument_names = tuple(item.name for item in schema.arguments)
    secret = kinds.secretly_written(stem).intersection(argument_names)
    unread = {item.name for item in declared if item.is_out and namespace == "aten"}
    if namespace == "aten" and (
        stem.endswith("_like") or stem.startswith("new_") or (is_in_place and stem in kinds.OVERWRITING)
    ):
        unread.add("self")
    family = kinds.family_of(stem, namespace)
    return Op(
        function=function,
        name=f"{namespace}.{bare_name}.{schema.overload_name or 'default'}",
        namespace=namespace,
        bare_name=bare_name,
        packet=f"{namespace}.{bare_name}",
        stem=stem,
        family=family,
        may_cancel=family not in (Family.EXACT, Family.SOFTMAX) and stem not in kinds.NEVER_CANCELLING,
        argument_names=argument_names,
        tensor_names=tuple(item.name for item in schema.arguments if "Tensor" in str(item.type)),
        option_names=tuple(item.name for item in schema.arguments if _is_option(item)),
        defaults={item.name: item.default_value for item in schema.arguments if item.has_default_value()},
        written=tuple(dict.fromkeys([*(item.name for item in declared), *sorted(secret)])),
        returned=frozenset(item.name for item in declared if item.alias_info.before_set in returned_aliases),
        unread=frozenset(unread),
        skip_reason=(skip_reason := kinds.skip_reason(function, stem)),
        is_elementwise=family is Family.POINTWISE
        and torch.Tag.pointwise in function.tags
        and len(schema.returns) == 1
        and torch.Tag.nondeterministic_seeded not in function.tags,
        is_computing=skip_reason not in NOT_COMPUTING,
        is_seeded=torch.Tag.nondeterministic_seeded in function.tags,
        is_random=torch.Tag.nondeterministic_seeded in function.tags or "generator" in argument_names,
        is_composite=has_kernel(function, "CompositeImplicitAutograd"),
    )


def has_kernel(function: Any, dispatch_key: Any) -> bool:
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
