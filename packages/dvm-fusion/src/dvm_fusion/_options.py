"""The settings of one compile. They are read once, at the entry, and are part of every cache key."""

import dataclasses
import difflib
import math
import os
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from . import _vm

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
CAPTURE_OPTION = "triton.cudagraphs"

# Takes the setting's name for messages, the value, and whether that is the text of a variable.
Parser = Callable[[str, Any, bool], Any]
_Options = TypeVar("_Options", bound="Options")


class Microkernel(NamedTuple):
    """A row of the table in _native/gemm/kernels/table.h."""

    name: str
    dtype: torch.dtype
    nr: int
    kr: int


MICROKERNELS = {
    isa: tuple(Microkernel(name, getattr(torch, dtype), nr, kr) for name, dtype, nr, kr in rows)
    for isa, rows in zip(_vm.INSTRUCTION_SETS, _vm.MICROKERNELS, strict=True)
}


def setting(default: Any, parse: Parser, variable: str = "") -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "variable": variable})


def flag(name: str, value: Any, is_text: bool) -> bool:
    if is_text and value not in ("0", "1"):
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    if not is_text and not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value in (True, "1")


def one_of(*choices: str) -> Parser:
    def parse(name: str, value: Any, _: bool) -> Any:
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return value

    return parse


def _instruction_set(name: str, value: Any, _: bool) -> Any:
    if value not in _vm.INSTRUCTION_SETS:
        raise ValueError(f"{name} is {value!r}, but this processor runs {', '.join(_vm.INSTRUCTION_SETS)}")
    return value


def _megabytes(name: str, value: Any, _: bool) -> float:
    try:
        if 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} must be a number of megabytes, not {value!r}")


def _folder(name: str, value: Any, _: bool) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a folder's path, not {value!r}")
    return os.path.abspath(os.path.expanduser(value)) if value else ""


@dataclass(frozen=True)
class Options:
    backend: ClassVar[str] = "dvm"

    mode: str = "default"
    check: str = setting("", _folder, "DVM_FUSION_CHECK")
    isa: str = setting(_vm.INSTRUCTION_SETS[0], _instruction_set, "DVM_FUSION_ISA")
    cpu_matmul: bool | None = setting(None, flag, "DVM_FUSION_CPU_MATMUL")
    npu_matmul: bool = setting(False, flag, "DVM_FUSION_NPU_MATMUL")
    arena_mb: float = setting(256.0, _megabytes, "DVM_FUSION_ARENA_MB")
    layout_optimization: bool | None = setting(None, flag)  # None: in inference alone
    freezing: bool = setting(False, flag)
    fallback_random: bool = setting(True, flag)

    def microkernel(self, *dtypes: torch.dtype) -> Microkernel:
        """Picks the best micro-kernel for these dtypes. That for float32 widens any as it packs."""
        wanted = {torch.int8 if dtype == torch.uint8 else dtype for dtype in dtypes}
        return next(
            row for row in MICROKERNELS[self.isa] if row.dtype == torch.float32 or wanted == {row.dtype}
        )

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether a micro-kernel takes bfloat16 as it is."""
        return any(row.dtype == torch.bfloat16 for row in MICROKERNELS.get(self.isa, ()))

    @property
    def matmul_dtypes(self) -> tuple[torch.dtype, ...]:
        """Those of our contractions. Torch's library wins where it has faster instructions than we use."""
        if self.cpu_matmul is not None:
            return (torch.float32, torch.bfloat16, torch.float16) * self.cpu_matmul
        has = torch.cpu.get_capabilities().get
        may_round = torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
        has_bfloat16 = has("avx512_bf16") or has("bf16")
        is_theirs = {
            # Apple's library runs on a matrix unit.
            torch.float32: (may_round and has_bfloat16) or (sys.platform == "darwin" and self.isa == "neon"),
            torch.bfloat16: has("amx_bf16") or (has_bfloat16 and not self.multiplies_bfloat16),
            torch.float16: has("amx_fp16"),
        }
        return tuple(dtype for dtype, theirs in is_theirs.items() if not theirs and self.isa != "baseline")

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.metadata]

    @classmethod
    def read(
        cls: type[_Options],
        given: Mapping[str, Any] | None = None,
        mode: str | None = None,
        others: Collection[str] = (),
    ) -> _Options:
        """From `options=` and `mode=`, and else from the environment. Keys in `others` are let be."""
        given, keys = given or {}, cls.names()
        # torch_npu's users ask for graph capture by Inductor's name for it.
        if flag(f"the option {CAPTURE_OPTION!r}", given.get(CAPTURE_OPTION, False), False):
            mode = mode or "reduce-overhead"
        for key in given:
            if key not in (*keys, CAPTURE_OPTION) and key not in others:
                nearest = difflib.get_close_matches(str(key), [*keys, *others], 1)
                hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
                raise ValueError(
                    f"{key!r} is not an option. {hint}The options are {', '.join(keys)}"
                    + ", and Inductor's settings" * bool(others)
                )
        values = {"mode": one_of(*MODES)("the mode", mode or "default", False)}
        for field in dataclasses.fields(cls):
            parse, variable = field.metadata.get("parse"), field.metadata.get("variable")
            if parse and given.get(field.name) is not None:
                values[field.name] = parse(f"the option {field.name!r}", given[field.name], False)
            elif parse and variable and (text := os.environ.get(variable)):
                values[field.name] = parse(variable, text, True)
        return cls(**values)
