"""The grouped matmuls of a mixture of experts, as torch and transformers each write them."""

import operator
from typing import Any

import torch
from torch import fx

from .._ir.contractions import grouped_matmul
from .._ir.plan import target_name
from .._options import Options
from .._torch import is_strided
from .contractions import arguments_of
from .editing import insert
from .support import traced

# By name, because transformers defines its two only once it is imported.
_FORWARDS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
_BACKWARD = "transformers.grouped_mm_fallback_backward.default"


def _replace(node: fx.Node, a: fx.Node, b: fx.Node, ends: fx.Node, before: fx.Node) -> None:
    node.replace_all_uses_with(insert(before, grouped_matmul, a, b, ends, example=traced(node)))
    node.graph.erase_node(node)


def find_grouped_matmuls(graph: fx.Graph, options: Options) -> None:
    for node in [node for node in graph.nodes if target_name(node.target) in (*_FORWARDS, _BACKWARD)]:
        given: Any = arguments_of(node)
        a, b, ends, *others = given.values()
        examples = [traced(each) for each in (a, b)]
        if not ends or not all(
            is_strided(x) and x.is_cpu and x.dtype in options.matmul_dtypes for x in examples
        ):
            continue
        if examples[0].dim() != 2 or examples[0].dtype != examples[1].dtype:
            continue
        if target_name(node.target) in _FORWARDS:
            if not given.get("bias") and traced(node).dtype == examples[0].dtype:
                _replace(node, a, b, ends, node)
        elif all(user.target is operator.getitem for user in node.users):
            a_turned, b_turned = (insert(node, torch.ops.aten.transpose.int, each, -2, -1) for each in (a, b))
            for user in list(node.users):
                left, right = (a_turned, others[0]) if user.args[1] else (others[0], b_turned)
                _replace(user, left, right, ends, node)
            graph.erase_node(node)
