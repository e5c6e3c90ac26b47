"""The one table of fusible operators."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from .._ir.philox import philox
from .._ir.sizes import Shape
from .._ir.tensor import apply
from .._torch import OpOverload, OpOverloadPacket, is_functional

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Result(NamedTuple):
    """What eager returns, as tracing found it."""

    shape: Shape
    dtype: torch.dtype
    is_cpu: bool = True
    is_channels_last: bool = False


@dataclass(frozen=True)
class DvmOpInfo:
    """How an operator is fused. Its fields are private."""

    # A lowering takes the `Result` (or a list of them), then the operator's arguments with nodes
    # for tensors. A decomposition takes the arguments alone, and calls torch.
    _function: Callable[..., Any]
    _decomposes: bool = False
    _is_view: bool = False
    _rule: Callable[..., str | None] | None = None


DVM_OP_REGISTRY: dict[OpOverload, DvmOpInfo] = {}
"""Every operator overload that can be fused. Delete an entry to leave that operator to ATen."""


_OWN_OPS: dict[Any, DvmOpInfo] = {philox: DvmOpInfo(lambda out, *args: apply("philox", *args))}


# Those that exist only once torch_npu or Dynamo is imported.
BY_NAME: dict[str, DvmOpInfo] = {}


def info_of(target: Any) -> DvmOpInfo | None:
    """Also of the functions that our own passes put into a graph."""
    return DVM_OP_REGISTRY.get(target) or _OWN_OPS.get(target) or BY_NAME.get(getattr(target, "_name", ""))


def is_view(target: Any) -> bool:
    return (info := info_of(target)) is not None and info._is_view


def functional_overloads(op: OpOverload | OpOverloadPacket) -> list[OpOverload]:
    if isinstance(op, OpOverloadPacket):
        return [overload for name in op.overloads() if is_functional(overload := getattr(op, name))]
    if not isinstance(op, OpOverload):
        raise TypeError(f"expected an operator from torch.ops, such as torch.ops.aten.add.Tensor, not {op!r}")
    return [op]


def lowers(names: str, *, view: bool = False) -> Callable[[_Function], _Function]:
    """Register a lowering. A name is "op", "op.overload" or "namespace::op"."""

    def register(function: _Function) -> _Function:
        for name in names.split():
            namespace, _, path = name.rpartition("::")
            op: Any = getattr(torch.ops, namespace or "aten")
            for part in path.split("."):
                op = getattr(op, part)
            DVM_OP_REGISTRY.update(
                dict.fromkeys(functional_overloads(op), DvmOpInfo(function, _is_view=view))
            )
        return function

    return register


def register_dvm_op(
    *ops: OpOverload | OpOverloadPacket, rule: Callable[..., str | None] | None = None
) -> Callable[[_Function], _Function]:
    """Make operators fusible by decorating a function that computes them from fusible torch calls.

    `rule` gets the operator's arguments, with fake tensors. It returns None to fuse that call, or
    the reason to leave it to ATen.
    """
    overloads = []
    for op in ops:
        found = functional_overloads(op)
        if not found or not all(map(is_functional, found)):
            raise ValueError(
                f"{op} cannot be fused: it must return tensors and leave its arguments unchanged"
            )
        overloads += found
    if not overloads:
        raise TypeError("register_dvm_op needs at least one operator")

    def register(function: _Function) -> _Function:
        DVM_OP_REGISTRY.update(dict.fromkeys(overloads, DvmOpInfo(function, _decomposes=True, _rule=rule)))
        return function

    return register


def registry_fingerprint() -> str | None:
    """Changes whenever what is fused, or how, may have. None if users' functions make that unknowable."""
    if any(info._decomposes for info in DVM_OP_REGISTRY.values()):
        return None
    return hashlib.sha256(
        f"{source_digest(Path(__file__).parents[1])} {sorted(map(str, DVM_OP_REGISTRY))}".encode()
    ).hexdigest()


@functools.cache
def source_digest(package: Path) -> str:
    sources = sorted(package.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
