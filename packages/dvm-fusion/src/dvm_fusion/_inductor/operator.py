"""dvm::fused, the operator that stands for a group.

The group's tensor graph is one of its arguments, so a call that comes out of Inductor's cache in
another process needs nothing from the process that compiled it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import lowering

from .._host.program import Program
from .._ir.serialize import from_json
from .._programs import AnyProgram, result_layouts
from .._targets import make_program

_library = torch.library.Library("dvm", "FRAGMENT")
_library.define(
    "fused(Tensor[] inputs, Scalar[] symbols, str graph, bool dynamic) -> Tensor[]",
    tags=torch.Tag.flexible_layout,
)
FUSED = torch.ops.dvm.fused.default


@functools.lru_cache(maxsize=4096)
def program_for(graph: str) -> AnyProgram:
    return make_program(from_json(graph))


def _run(inputs: Sequence[torch.Tensor], symbols: Sequence[Any], graph: str, dynamic: bool) -> Any:
    return program_for(graph).run(*inputs, *symbols)


def _fake(inputs: Sequence[torch.Tensor], symbols: Sequence[Any], graph: str, dynamic: bool) -> Any:
    parsed = from_json(graph)
    layouts = zip(result_layouts(parsed)(*symbols), parsed.outputs, strict=True)
    return [
        torch.empty_strided(*layout, dtype=out.node.dtype, device=parsed.device) for layout, out in layouts
    ]


def _lower(inputs: Sequence[Any], symbols: Sequence[Any], graph: str, dynamic: bool) -> Any:
    results = lowering.fallback_handler(FUSED)(inputs, symbols, graph, dynamic)
    program = program_for(graph)
    if not isinstance(program, Program):  # on Ascend, building a static kernel is its plan
        return results
    # Only now are the inputs' layouts final, and they need not be the traced ones.
    passed = results[0].data.data.inputs[0].inputs
    layouts = [(tensor.get_size(), tensor.get_stride()) for tensor in passed]
    if (
        not dynamic
        and not symbols
        and all(sympy.sympify(n).is_Integer for pair in layouts for ns in pair for n in ns)
    ):
        with torch.utils._python_dispatch._disable_current_modes():
            examples = [
                torch.empty_strided(
                    [*map(int, shape)], [*map(int, strides)], dtype=tensor.get_dtype(), device="meta"
                )
                for tensor, (shape, strides) in zip(passed, layouts, strict=True)
            ]
            program.plan(*examples)
    return results


_library.impl("fused", _run, "CompositeExplicitAutograd")
torch.library.register_fake(FUSED, _fake, lib=_library)
lowering.register_lowering(FUSED, type_promotion_kind=None)(_lower)
