"""DVM_FUSION_CHECK under inductor-npu: a call after each group compares what its kernels made of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._checking.checker import Checker
from .._fx.partition import Group, lower_group, partition
from .._fx.support import Support

_library = torch.library.Library("dvm", "FRAGMENT")
_library.define(
    "check(Tensor[] outputs, Tensor[] inputs, Scalar[] symbols, str[] checker) -> ()",
    tags=torch.Tag.flexible_layout,
)
CHECK = fx.node.has_side_effect(torch.ops.dvm.check.default)


def _check(outputs: Sequence[Any], inputs: Sequence[Any], symbols: Sequence[Any], checker: Any) -> None:
    Checker(*checker).check([*outputs, *inputs], [*inputs, *symbols])


_library.impl("check", _check, "CompositeExplicitAutograd")
torch.library.register_fake("dvm::check", lambda *args: None, lib=_library)


def insert_checks(graph: fx.Graph, backend: str) -> None:
    support = Support(graph, owns_wrapper=False)
    groups = [item for item in partition(graph, support) if isinstance(item, Group) and item.outputs]
    for group, lowered in [(group, lower_group(group, support)) for group in groups]:
        checker = Checker.of(backend, group, lowered)
        with graph.inserting_before(group.nodes[-1].next):
            symbols = [support.symbols.read(symbol) for symbol in lowered.graph.symbols]
            call = graph.call_function(CHECK, (list(group.outputs), lowered.inputs, symbols, list(checker)))
        call.meta["val"] = None
