"""dvm::fused, the operator that stands for a group.

The group's tensor graph is one of its arguments, so a call that comes out of Inductor's cache in
another process needs nothing from the process that compiled it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._ir.evaluate import evaluated
from ..._ir.serialize import from_json
from ..._loader import LoadedPlan, load_tensor_graph
from ..._options import Options

_library = torch.library.Library("dvm", "FRAGMENT")
_library.define(
    "fused(Tensor[] inputs, Scalar[] symbols, str group) -> Tensor[]", tags=torch.Tag.flexible_layout
)
FUSED = torch.ops.dvm.fused.default


@functools.lru_cache(maxsize=4096)
def _loaded(group: str) -> LoadedPlan:
    graph, options = from_json(group)
    return load_tensor_graph(graph, Options(**options))


def _fake(inputs: Sequence[torch.Tensor], symbols: Sequence[Any], group: str) -> Any:
    graph, _ = from_json(group)
    values = dict(zip(graph.symbols, symbols, strict=True))
    return [
        torch.empty_strided(*evaluated((node.shape, strides), values), dtype=node.dtype, device=graph.device)
        for node, strides, _ in graph.outputs
    ]


_library.impl(
    "fused", lambda inputs, symbols, group: _loaded(group)(*inputs, *symbols), "CompositeExplicitAutograd"
)
torch.library.register_fake(FUSED, _fake, lib=_library)
