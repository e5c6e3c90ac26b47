"""All that is needed to judge a call, copied off the device before and after it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import torch

from .arguments import Arguments, Tensors, argument_of, map_tensors, with_tensors
from .facts import Op
from .kinds import WORKSPACES
from .tensors import (
    dense_host_copy,
    dtype_name,
    host_copy,
    is_unchanged,
    layout_of,
    on_host,
    why_unreadable,
    zeros_like,
)

_DESCRIBED_INPUTS = 6
# ALLOW_FP32_DOWN_PRECISION, USE_FP16 and USE_HF32. The others keep float32.
_CUBE_MATH_TYPES = {1: "tf32", 2: "float16", 3: "tf32"}


class Uncheckable(Exception):
    """This call cannot be judged. The reason completes the sentence "It ..."; the detail may vary."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


@dataclass
class LiveCall:
    """The program's own objects, which are not to be kept."""

    arguments: Arguments
    tensors: Tensors
    result: Any = None


@dataclass
class Evidence:
    op: Op
    arguments: Arguments
    """With host copies of the tensors as they were before the call. Nothing modifies them."""
    tensors: Tensors
    """Those copies."""
    positional: int
    device: str = "cpu"
    """Where the call ran."""
    on_host: tuple[str, ...] = ()
    """The tensors that were on the CPU although the call ran elsewhere."""
    chip: str = ""
    """An Ascend device's name, such as `Ascend910B1`."""
    operand_format: str = ""
    """"tf32" or "float16", where the user's settings let the kernel round float32 operands to that."""
    outputs: dict[str, Any] = field(default_factory=dict)
    clobbered: Tensors = field(default_factory=dict)
    """The new values of inputs that changed although the op may only read them."""

    def describe_inputs(self) -> tuple[str, str]:
        """Their dtypes and shapes, and their layouts."""
        return describe_tensors(self.tensors.values())

    def operands(self) -> set[str]:
        """The arguments that hold tensors whose values matter."""
        return set(map(argument_of, self.tensors)) - self.op.unread


def describe_tensors(tensors: Iterable[torch.Tensor]) -> tuple[str, str]:
    return _describe(tuple([(item.dtype, item.shape, item.stride()) for item in tensors]))


@lru_cache(maxsize=1024)
def _describe(types: tuple[tuple[torch.dtype, torch.Size, tuple[int, ...]], ...]) -> tuple[str, str]:
    shown, others = types[:_DESCRIBED_INPUTS], len(types) - _DESCRIBED_INPUTS
    inputs = ", ".join(f"{dtype_name(dtype)}{list(shape)}" for dtype, shape, _ in shown)
    layouts = ", ".join(layout_of(shape, strides) for _, shape, strides in shown)
    return inputs + (f" and {others} more" if others > 0 else ""), layouts


def require_readable(values: Iterable[Any], max_bytes: float) -> None:
    size = 0
    for value in values:
        if isinstance(value, torch.Tensor):
            if reason := why_unreadable(value):
                raise Uncheckable(reason)
            size += value.nbytes
    if size > max_bytes:
        raise Uncheckable("is larger than max_op_mb", f"{size / 2**20:,.1f} MiB")


def is_capturing_graph(device: torch.device) -> bool:
    probe = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return bool(probe and probe())


def _operand_format(op: Op, device_type: str) -> str:
    if device_type == "npu":
        settings = getattr(getattr(torch, "npu", None), "conv" if op.is_convolution else "matmul", None)
        if (chosen := getattr(settings, "cube_math_type", None)) is not None:
            return _CUBE_MATH_TYPES.get(int(chosen), "")
        return "tf32" if getattr(settings, "allow_hf32", False) else ""
    if device_type == "cuda":
        backend: Any = torch.backends.cuda if op.is_matmul else torch.backends.cudnn
        kind = "matmul" if op.is_matmul else "conv" if op.is_convolution else "rnn"
        # Before torch 2.9 there was only the flag. Since then, reading it may raise.
        settings = getattr(backend, kind, backend)
        precision = getattr(settings, "fp32_precision", None)
        return "tf32" if (settings.allow_tf32 if precision is None else precision == "tf32") else ""
    return ""


@cache
def _chip(device: torch.device) -> str:
    name_of = getattr(getattr(torch, "npu", None), "get_device_name", None)
    return str(name_of(device)) if name_of and device.type == "npu" else ""


def capture_inputs(
    op: Op, arguments: Arguments, tensors: Tensors, positional: int, max_bytes: float
) -> Evidence:
    require_readable(tensors.values(), max_bytes)
    device: Any = arguments.get("device")
    for tensor in tensors.values():
        if not tensor.is_cpu:
            device = tensor.device
    is_elsewhere = type(device) is torch.device and device.type != "cpu"
    if is_elsewhere and is_capturing_graph(device):
        raise Uncheckable("ran while a device graph was being captured")
    unread = _only_unread(op, tensors) if op.unread else ()
    copies = map_tensors(
        tensors, lambda _, tensor: zeros_like(tensor) if id(tensor) in unread else host_copy(tensor)
    )
    evidence = Evidence(op, with_tensors(arguments, copies), copies, positional)
    # A dump or a worker process may have no such device. Meta stands for "wherever the call runs".
    if "generator" in arguments:
        evidence.arguments["generator"] = None
    if is_elsewhere:
        if (target := arguments.get("device")) is not None and target.type != "cpu":
            evidence.arguments["device"] = torch.device("meta")
        evidence.device = str(device)
        evidence.chip = _chip(device)
        if op.is_matmul or op.is_convolution or op.stem.startswith("_cudnn_rnn"):
            evidence.operand_format = _operand_format(op, device.type)
        evidence.on_host = tuple(path for path, tensor in tensors.items() if tensor.is_cpu)
    return evidence


def _only_unread(op: Op, tensors: Tensors) -> set[int]:
    """By id. In `torch.add(x, y, out=x)`, x is read after all."""
    read = {id(tensor) for path, tensor in tensors.items() if argument_of(path) not in op.unread}
    return set(map(id, tensors.values())) - read


def capture_outputs(evidence: Evidence, live: LiveCall, max_bytes: float, *, is_kept: bool = True) -> None:
    """Unless the evidence is kept after the call, it may share the outputs' memory."""
    copy = dense_host_copy if is_kept else on_host
    op, tensors = evidence.op, live.tensors
    outputs = op.outputs(live.arguments, live.result)
    if not outputs:
        raise Uncheckable("computes nothing")
    require_readable(outputs.values(), max_bytes)
    # Inputs first: reading them waits for the device, and so for a non-blocking copy to the host.
    for path, tensor in tensors.items():
        name = argument_of(path)
        if (
            name in op.written
            or name in op.unread
            or name in WORKSPACES
            or is_unchanged(tensor, evidence.tensors[path])
        ):
            continue
        written = (other for where, other in tensors.items() if argument_of(where) in op.written)
        if not any(torch._C._is_alias_of(tensor, other) for other in written):  # type: ignore[attr-defined]
            evidence.clobbered[path] = dense_host_copy(tensor)
    for name, value in outputs.items():
        evidence.outputs[name] = copy(value) if isinstance(value, torch.Tensor) else value
