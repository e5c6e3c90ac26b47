"""GPTQ's `g_idx`, which gives each value of K its group. Sorting K by it puts the groups side by side."""

from collections.abc import Collection, Sequence

import torch

from ..._ir.graph import Node, pick
from ..._ir.tensor import Unsupported
from ..._lowering.promotion import dimension
from .arithmetic import Dequantization
from .fields import Digit, Field, by_k_and_n, is_cast, keeps_values, merged, name_of
from .repacking import sorted_groups


def _lookup(field: Field, shape: Sequence[int]) -> tuple[Node, int, Node] | None:
    """If each value of K looks its factors up: the matrix, its dimension of groups, and the index."""
    gather = field.source
    if name_of(gather) == "index_select":
        table, dim, index = gather.args
    elif name_of(gather) == "index" and len(gather.operands) == 2:
        table, index = gather.operands
        dim = gather.args[1].index(index)
    else:
        return None
    if table.type.rank != 2 or index.type.shape != (shape[-2],) or index.type.dtype.itemsize < 4:
        return None
    dim, (k, n), width = dimension(dim, 2), by_k_and_n(field, shape), field.width
    strides = (width, width * shape[-2]) if dim else (width * shape[-1], width)
    if [merged(k), merged(n)] != [merged([digit]) for digit in map(Digit, shape[-2:], strides)]:
        return None
    while is_cast(index) and keeps_values(index) and index.args[0].type.dtype == torch.int32:
        index = index.args[0]
    return table, dim, index


def with_sorted_groups(
    form: Dequantization, shape: Sequence[int], determined: Collection[Node]
) -> tuple[Dequantization, Node | None, Node | None]:
    """Returns the factors as if the groups were even and in order, the sorted groups, and that order of K."""
    given = {name: field for name in ("scales", "zero_points", "offsets") if (field := getattr(form, name))}
    lookups = {name: found for name, field in given.items() if (found := _lookup(field, shape))}
    if not lookups:
        return form, None, None
    (k, n), uses = shape[-2:], {(index, table.type.shape[dim]) for table, dim, index in lookups.values()}
    (index, count), *others = uses
    if others or len(lookups) < len(given) or k % count or index not in determined:
        raise Unsupported(
            "its factors are looked up by several indices, by one that may change, or in uneven groups"
        )
    for name, (table, dim, _) in lookups.items():
        field = Field.of(table)
        group, output = (field.bits, field.bits * count) if dim else (field.bits * n, field.bits)
        digits = merged(
            [
                Digit(shape[0] if len(shape) > 2 else 1, 0),
                Digit(count, group),
                Digit(k // count, 0),
                Digit(n, output),
            ]
        )
        form = form._replace(**{name: field._replace(digits=digits)})  # type: ignore[arg-type]
    wraps = all(name_of(field.source) == "index" for field in given.values())
    kinds = tuple(index.type.new([k], dtype=dtype) for dtype in (torch.int32, torch.int64))
    ascending = Node(sorted_groups, (index, count, wraps), kinds)
    return form, pick(ascending, 0), pick(ascending, 1)
