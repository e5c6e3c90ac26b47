"""Recording the function that a user has registered for an operator, as a graph of ATen's calls."""

from typing import Any

import torch
from torch import fx

from .._ir.graph import INPUT, Graph, Node, pick
from .._ir.tensor import Unsupported
from .._torch import TorchDispatchMode, tree_leaves, tree_map
from .registry import DVM_OP_REGISTRY, DvmOpInfo
from .traced_types import TracedTypes


class _Recorder(TorchDispatchMode):
    """Runs a function on fake tensors, and makes a node of each operator that it calls."""

    def __init__(self, op: Any, types: TracedTypes) -> None:
        super().__init__()
        self._op, self._types = op, types
        self._by_id: dict[int, tuple[torch.Tensor, Node]] = {}  # holding the tensor keeps its id in use
        self.nodes: list[Node] = []

    def add(self, value: Any, node: Node) -> Node:
        self.nodes.append(node)
        if isinstance(value, torch.Tensor):
            self._by_id[id(value)] = value, node
        elif isinstance(value, list | tuple):
            for position, item in enumerate(value):
                self.add(item, pick(node, position))
        return node

    def arguments(self, values: Any) -> Any:
        def argument(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and id(value) not in self._by_id:
                raise Unsupported("its decomposition uses a tensor that is not an argument")
            return self._by_id[id(value)][1] if isinstance(value, torch.Tensor) else self._types.number(value)

        return tree_map(argument, values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is self._op:
            raise Unsupported("its decomposition calls the operator itself")
        info = DVM_OP_REGISTRY.get(func)
        if info and info._decomposes:
            _ask_rule(info, args, kwargs, f"its decomposition calls {func}: ")
            with self:
                return info._function(*args, **kwargs)
        if not info and func.namespace != "prim":
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            self.add(result, Node(func, self.arguments(args), self._types.of(result), self.arguments(kwargs)))
        return result


def _ask_rule(info: DvmOpInfo, args: Any, kwargs: Any, prefix: str = "") -> None:
    if info._rule and (reason := info._rule(*args, **kwargs)) is not None:
        if not isinstance(reason, str):
            raise TypeError(f"a rule must return None or a reason, not {reason!r}")
        raise Unsupported(prefix + reason)


def decomposition_of(call: fx.Node, info: DvmOpInfo, types: TracedTypes) -> Graph:
    """Its inputs are the call's tensors, in order. Raises `Unsupported` if the call is left to ATen."""
    if not all("val" in node.meta for node in call.all_input_nodes):
        raise Unsupported("tracing left no example value")
    args, kwargs = fx.map_arg((call.args, call.kwargs), lambda node: node.meta["val"])
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    recorder = _Recorder(call.target, types)
    for tensor in tensors:
        recorder.add(tensor, Node(INPUT, (), types.of(tensor)))
    example: Any = next(x for x in tree_leaves((tensors, call.meta["val"])) if isinstance(x, torch.Tensor))
    try:
        _ask_rule(info, args, kwargs)
        with torch.no_grad(), torch.autocast(example.device.type, enabled=False), example.fake_mode, recorder:
            results = info._function(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise Unsupported(f"these arguments are not handled: {error}") from error
    return Graph.of((), recorder.nodes, recorder.arguments(results))
