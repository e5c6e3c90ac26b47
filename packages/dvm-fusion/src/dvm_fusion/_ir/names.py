"""The names under which kernels appear in profiles and reports."""

import re
from collections.abc import Iterable, Sequence

from .tensor import Apply, Graph, Node, Reduce, Scan

_NAMED_OPS = 4


def kernel_name(prefix: str, ops: Iterable[str]) -> str:
    words = list(dict.fromkeys(re.sub(r"\W", "_", op).strip("_") for op in ops if op)) or ["copy"]
    return "_".join([prefix, *words[:_NAMED_OPS], *["etc"] * (len(words) > _NAMED_OPS)])


def name_for(prefix: str, graph: Graph, nodes: Sequence[Node]) -> str:
    """After the ATen ops that these nodes came from, or else after their own."""
    origins = sorted({graph.origins[node] for node in nodes if node in graph.origins})
    own = (node.op for node in reversed(nodes) if isinstance(node, Apply | Reduce | Scan))
    return kernel_name(prefix, [graph.labels[origin] for origin in origins] or own)
