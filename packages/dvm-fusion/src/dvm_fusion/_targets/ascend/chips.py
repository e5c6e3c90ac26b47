"""What DVM can do on each chip. It accepts much more than this, and then computes wrongly or crashes."""

from dataclasses import dataclass
from typing import Any

import sympy
import torch

from ..._ir import tensor as ir
from ..._ir.primitives import HALVES, dtype_name
from ..._ir.sizes import surely_nonnegative
from ..._ir.tensor import Node, Unsupported
from ..._torch import outside_tracing
from .composed import COMPOSED
from .levels import is_joined

MAX_RANK = 8
MAX_MATMUL_ROW = 65_280  # elements, before the A5
MAX_EXPONENT = 2e9  # DVM expands a constant one into multiplications, without end if it is much larger

# DVM's method for each primitive, by the dtype of its operands.
_ORDERED = {"add": "add", "sub": "sub", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
_ORDERED["where"] = "select"
_ARITHMETIC = _ORDERED | {name: name for name in ("mul", "maximum", "minimum", "abs")}
_FLOAT_ONLY = "div pow sqrt log exp round floor ceil trunc sum max min"
METHODS = {
    torch.float32: _ARITHMETIC | {name: name for name in _FLOAT_ONLY.split()},
    torch.int32: _ARITHMETIC,
    torch.int64: _ORDERED,
    torch.bool: {"bit_and": "logical_and", "bit_or": "logical_or", "bit_not": "logical_not"},
}


def is_number(node: Node) -> bool:
    """It enters a kernel as a Python number, whatever its dtype."""
    return isinstance(node, ir.Scalar) or (isinstance(node, ir.Convert) and is_number(node.args[0]))


def number_of(node: Node) -> Any:
    """A constant with its casts applied, or an expression to evaluate at each launch."""
    value = node.value if isinstance(node, ir.Scalar) else number_of(node.args[0])
    if isinstance(value, sympy.Basic):
        return value
    wide = torch.float64 if isinstance(value, float) else torch.int64
    with outside_tracing():
        return torch.tensor(value, dtype=wide, device="cpu").to(node.dtype).item()


def fits_a_scalar(number: Any) -> bool:
    return type(number) is not int or -(2**31) <= number < 2**31


@dataclass(frozen=True)
class Chip:
    name: str
    has_int64: bool
    limits_matmul_rows: bool
    approximates_gelu: bool  # eager uses the tanh formula by default, whatever `approximate` says

    def check_dtype(self, dtype: torch.dtype) -> None:
        if dtype not in (*METHODS, *HALVES) or (dtype == torch.int64 and not self.has_int64):
            raise Unsupported(f"the {self.name}'s DVM has no {dtype_name(dtype)}")

    def check(self, node: Node) -> None:
        """Raise `Unsupported` unless an `AscendProgram` can run this node."""
        if is_number(node):
            if not fits_a_scalar(number_of(node)):
                raise Unsupported("DVM's scalars have 32 bits")
            return
        if node.rank > MAX_RANK:
            raise Unsupported(f"DVM's tensors have at most {MAX_RANK} dimensions")
        self.check_dtype(node.dtype)
        if isinstance(node, ir.Matmul):
            self._check_matmul(node)
        elif isinstance(node, ir.View):
            if not all(surely_nonnegative(c) for affine in node.index for _, c in affine.terms):
                raise Unsupported("DVM cannot read backwards")
        elif isinstance(node, ir.Apply | ir.Reduce):
            dtype = node.args[-1].dtype
            exponent = number_of(node.args[1]) if node.op == "pow" and is_number(node.args[1]) else 0
            if not isinstance(exponent, sympy.Basic) and not abs(exponent) <= MAX_EXPONENT:
                raise Unsupported(f"DVM has no power with the exponent {exponent}")
            composed = node.op in COMPOSED and dtype == torch.float32
            if not composed and node.op not in METHODS.get(dtype, ()):
                kind = " reduction" * isinstance(node, ir.Reduce)
                raise Unsupported(f"DVM has no {node.op}{kind} for {dtype_name(dtype)}")

    def _check_matmul(self, node: ir.Matmul) -> None:
        if node.dtype not in HALVES or node.rank > 4:
            raise Unsupported("DVM multiplies float16 and bfloat16 matrices of up to 4 dimensions")
        rows = [arg.shape[-1] for arg in node.args[:2]]
        if self.limits_matmul_rows and not all(type(n) is int and n <= MAX_MATMUL_ROW for n in rows):
            raise Unsupported(
                f"the {self.name}'s DVM needs a fixed innermost size of at most {MAX_MATMUL_ROW}"
            )
        if node.args[0].shape[-1 - node.swapped[0]] == 1:
            raise Unsupported("DVM has no matmul with an inner size of 1")


def chip_for(soc_version: int) -> Chip:
    if 220 <= soc_version < 240 or 250 <= soc_version < 260:
        return Chip(
            "A2" if soc_version < 240 else "A3",
            has_int64=True,
            limits_matmul_rows=True,
            approximates_gelu=True,
        )
    if 260 <= soc_version < 270:
        return Chip("A5", has_int64=False, limits_matmul_rows=False, approximates_gelu=False)
    raise Unsupported(f"DVM runs on the A2, A3 and A5 chips, and this one has SoC version {soc_version}")


@dataclass(frozen=True)
class AscendTarget:
    """What the partitioner may hand to an `AscendProgram`: only what kernels, not torch, would do."""

    chip: Chip
    fuses_matmul: bool

    def check(self, node: Node) -> None:
        if isinstance(node, ir.Gather | ir.Scan | ir.Scatter):
            raise Unsupported(f"DVM does not fuse a {type(node).__name__.lower()}")
        if isinstance(node, ir.Cat) and not is_joined(node):
            raise Unsupported(f"DVM does not fuse a cat of {dtype_name(node.dtype)}")
        if isinstance(node, ir.Matmul) and not self.fuses_matmul:
            raise Unsupported("a library kernel is used, unless DVM_FUSION_NPU_MATMUL=1")
        self.chip.check(node)
