"""Weight-only quantization: a matmul reads the codes, and decodes them in its registers.

Codes are read in place if each output's lie side by side. If their order within a group is not the kernel's,
the activations are put into that order instead. Any other layout is repacked once, as a constant.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ... import _vm
from ..._ir import contractions as ir
from ..._ir.graph import CONSTANT, INPUT, Graph, Node, is_on_host
from ..._ir.primitives import FLOAT8, HALVES, dtype_name
from ..._ir.quantization import CODE_BLOCK, Quantization, quantized_matmul
from ..._ir.tensor import Unsupported
from ..._lowering.contractions import PACKED_MATMULS, contraction, with_note
from ..._lowering.views import cast, reshaped, selected, transposed
from ..._options import Options
from .arithmetic import Dequantization, Recogniser
from .code_order import kernel_order, positions
from .fields import (
    RIGHT_SHIFTS,
    Digit,
    Field,
    bounds,
    by_k_and_n,
    cut_at,
    gathered,
    is_static,
    merged,
    name_of,
)
from .group_indices import with_sorted_groups
from .repacking import folded_factors, repacked_codes, repacked_int4pack

aten = torch.ops.aten
_CODE_DTYPES = torch.int8, torch.uint8, torch.int16, torch.int32, *FLOAT8
_FACTOR_DTYPES = torch.float32, *HALVES, torch.int8, torch.uint8


def is_worth_decoding(matmul: Node, options: Options) -> bool:
    """Whether quantized weights, which we multiply in float32, beat the processor's own half precision."""
    dtype, rows = matmul.type.dtype, matmul.type.shape[-2]
    if dtype not in (torch.float32, *HALVES) or not options.matmul_dtypes:
        return False
    is_best = dtype in options.matmul_dtypes and not (dtype == torch.bfloat16 and options.multiplies_bfloat16)
    return is_best or (type(rows) is int and rows <= _vm.QUANTIZED_GEMV_COLUMNS)


def _group_of(k: Sequence[Digit]) -> int:
    """How many neighbours along K share a factor."""
    return k[-1].size if k and not k[-1].stride else 1


def _reordered(x: Node, order: Node) -> Node:
    return Node(aten.index_select.default, (x, -1, order), x.type.new(x.type.shape), source=x.source)


def _plain_text(quantization: Quantization, dtype: torch.dtype, given: tuple[bool, ...]) -> str:
    name = dtype_name(dtype) if dtype in FLOAT8 else f"int{quantization.bits}"
    factors = [word for word, has in zip(("a scale", "a zero point", "an offset"), given, strict=True) if has]
    unit = f"each {quantization.group}" if quantization.group else "each output"
    return f"{name} weights" + f" with {' and '.join(factors)} for {unit}" * bool(factors)


class _Rewriter:
    def __init__(self, graph: Graph, determined: Collection[Node]) -> None:
        self.determined = determined
        self.stored = {node.storage for node in graph.find(INPUT)}
        self.positions, self.reordered = functools.cache(positions), functools.cache(_reordered)

    def in_place(self, x: Node, field: Field, shape: Sequence[int], groups: int) -> tuple[Node, Node] | None:
        """The activations, and the codes as a matrix with a column for each output."""
        (k, n), row_bits = by_k_and_n(field, shape), shape[-2] * field.bits
        covers = field.source.type.numel * field.width == row_bits * shape[-1] and not row_bits % field.width
        if not covers or field.source.storage not in self.stored or any(digit.stride <= 0 for digit in n):
            return None
        if field.bits == field.width:
            codes = (
                gathered(field.source, [*k, *n], shape[-2:]) if all(digit.stride > 0 for digit in k) else None
            )
        elif merged(n) == merged([Digit(shape[-1], row_bits)]) and (found := kernel_order(k, field, groups)):
            codes = transposed(reshaped(field.source, [shape[-1], row_bits // field.width]))
            order = self.positions(tuple(found[0]), tuple(found[1]))
            x = self.reordered(x, order) if order else x
        else:
            return None
        is_view = codes and codes.storage == field.source.storage and field.bits in (4, 8)
        return (
            (x, codes)
            if codes and is_view and (codes.type.strides[0] == 1 or codes.type.shape[0] == 1)
            else None
        )

    def repacked(self, field: Field, shape: Sequence[int], order: Node | None) -> tuple[Node, int, int]:
        """The codes, their bits, and the value that a code of 0 has in them."""
        low, high = bounds(field.source)
        if (field.bits, field.is_signed) != (field.width, field.source.type.dtype.is_signed):
            low = -(1 << field.bits - 1) * field.is_signed
            high = low + (1 << field.bits) - 1
        is_float8 = field.source.type.dtype in FLOAT8
        if high - low > 255 and not is_float8:
            raise Unsupported("its codes may have more than 8 bits")
        if field.source not in self.determined:
            raise Unsupported(
                "its codes would have to be repacked, and are no parameter or buffer in inference"
            )
        k, n = by_k_and_n(field, shape)
        bits = 4 if high - low < 16 and shape[-2] % CODE_BLOCK == 0 else 8
        zero = 0 if is_float8 else int(low) + 128 * (bits == 8)
        digits = tuple(map(tuple, cut_at([*n, *k], field.width)))
        last_bit = field.offset + sum(
            (size - 1) * max(stride, 0) for size, stride in digits if stride % field.width
        )
        if last_bit + field.bits > field.width:
            raise Unsupported("its outputs' codes do not begin with a word")
        dtype = field.source.type.dtype if is_float8 else torch.uint8 if bits == 4 else torch.int8
        kind = field.source.type.new([shape[-1], shape[-2] * bits // 8], dtype=dtype)
        settings = digits, field.offset, field.bits, field.is_signed, shape[-1], bits, zero
        return transposed(Node(repacked_codes, (field.source, order, *settings), kind)), bits, zero

    def factors(self, field: Field, shape: Sequence[int], group: int, *, folds: bool) -> Node:
        """As a matrix of groups by outputs. Either size is 1 if the factors are the same along it."""
        k, n = by_k_and_n(field, shape)
        k = k[:-1] if _group_of(k) > 1 else k
        rows, columns = (math.prod(digit.size for digit in digits if digit.stride) for digits in (k, n))
        if rows not in (1, shape[-2] // group) or columns not in (1, shape[-1]):
            raise Unsupported("its scales and zero points are for different groups, or for several outputs")
        matrix = gathered(field.source, [digit for digit in (*n, *k) if digit.stride], [columns, rows])
        dtype = matrix.type.dtype if matrix.type.dtype in _FACTOR_DTYPES else torch.float32
        if folds and field.source in self.determined:
            return transposed(
                Node(folded_factors, (matrix, dtype), matrix.type.new(matrix.type.shape, dtype=dtype))
            )
        return transposed(cast(matrix, dtype))

    def rewritten(self, node: Node, form: Dequantization) -> Node:
        (x, b, bias), field = node.args[:3], form.codes
        shape, k = b.type.shape, b.type.shape[-2]
        form, groups, order = with_sorted_groups(form, shape, self.determined)
        if order:
            x = _reordered(x, order)
        group = min((_group_of(by_k_and_n(each, shape)[0]) for each in form[1:4] if each), default=k)
        if group < k and group % CODE_BLOCK:
            raise Unsupported(f"its groups of {group} are no multiple of {CODE_BLOCK}")
        how = Quantization(
            field.bits, field.is_signed, group * (group < k), form.zero_point, dtype_name(form.rounding)
        )
        if found := not order and self.in_place(x, field, shape, k // group):
            x, codes = found
        else:
            codes, bits, zero = self.repacked(field, shape, order)
            how = how._replace(bits=bits, is_signed=bits == 8, zero_point=how.zero_point - zero)
        factors: list[Any] = [
            each and self.factors(each, shape, group, folds=not found) for each in form[1:4]
        ]
        if form.subtracts_offsets:
            wide = cast(factors[2], torch.float32)
            factors[2] = Node(aten.neg.default, (wide,), wide.type.new(wide.type.shape), source=node.source)
        return quantized_contraction(node, how, x, codes, bias, *factors, groups, is_repacked=not found)


def quantized_contraction(node: Node, how: Quantization, *operands: Any, is_repacked: bool = False) -> Node:
    call = Node(quantized_matmul, (*operands, *how), node.type, source=node.source, storage=node.storage)
    text = (
        _plain_text(how, operands[1].type.dtype, tuple(map(bool, operands[3:6])))
        + ", repacked once" * is_repacked
    )
    return contraction(call, ir.Matmul(quantization=how), *operands, replaces=node.function, note=text)


def _from_packed_matmul(node: Node, determined: Collection[Node]) -> Node | None:
    """Of torch's own operators for int8 and int4 weights."""
    x, codes, *group, factors = node.args
    if not is_on_host(x.type) or 0 in x.type.shape or not is_static(codes) or not is_static(factors):
        return None
    if not group:
        scales = reshaped(factors, [1, factors.type.numel])
        fits = codes.type.strides[1] == 1
        return (
            quantized_contraction(node, Quantization(), x, transposed(codes), None, scales, None, None, None)
            if fits
            else None
        )
    (outputs, half), how = codes.type.shape, Quantization(4, False, group[0], 8)
    if (
        not (codes in determined and factors in determined)
        or group[0] not in (32, 64, 128, 256)
        or 2 * half % group[0]
    ):
        return None
    by_output = factors.type.new([outputs, factors.type.shape[0]])
    scales, offsets = (
        transposed(Node(folded_factors, (transposed(selected(factors, 2, at)), by_output.dtype), by_output))
        for at in (0, 1)
    )
    repacked = transposed(Node(repacked_int4pack, (codes,), codes.type.new(codes.type.shape)))
    return quantized_contraction(node, how, x, repacked, None, scales, None, offsets, None, is_repacked=True)


def _comes_from_codes(node: Node, depth: int = 8) -> bool:
    if not is_on_host(node.type) or node.operation is not None:
        return False
    return node.type.dtype in _CODE_DTYPES or (
        depth > 0 and any(_comes_from_codes(x, depth - 1) for x in node.operands)
    )


def has_codes(graph: Graph) -> bool:
    return any(
        is_on_host(node.type) and node.type.dtype in _CODE_DTYPES for node in graph.find(INPUT, CONSTANT)
    )


def inputs_worth_repacking(graph: Graph) -> list[int]:
    """The positions of those that look like a checkpoint's codes, since `fuse` cannot tell buffers."""
    words = {x for x in graph.inputs if is_static(x) and x.type.dtype == torch.int32}
    is_unpacked = any(x.type.rank == 2 for x in words) and any(
        name_of(x) in RIGHT_SHIFTS for x in graph.nodes
    )
    packed = {x for node in graph.find(aten._weight_int4pack_mm_for_cpu.default) for x in node.operands[1:]}
    return [at for at, x in enumerate(graph.inputs) if x in packed or (is_unpacked and x in words)]


def read_quantized_weights(graph: Graph, determined: Collection[Node], options: Options) -> Graph:
    """`determined` are the nodes that follow from the model's weights alone."""
    rewriter, replacements = _Rewriter(graph, determined), {}
    for node in graph.find(ir.Matmul):
        if (
            node.operation != ir.Matmul()
            or not node.type.dtype.is_floating_point
            or not _comes_from_codes(node.args[1])
        ):
            continue
        try:
            if not is_worth_decoding(node, options):
                raise Unsupported(
                    "this processor multiplies its dtype faster than float32, or has none of our kernels"
                )
            replacements[node] = rewriter.rewritten(node, Recogniser(node.type.dtype).read(node.args[1]))
        except Unsupported as reason:
            replacements[node] = with_note(node, f"not read as quantized: {reason}")
    for node in graph.find(*PACKED_MATMULS):
        if is_worth_decoding(node, options) and (made := _from_packed_matmul(node, determined)):
            replacements[node] = made
    return graph.replace(replacements)
