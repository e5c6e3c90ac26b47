"""Reading a traced fx graph into ours. Past this module and its helpers, nothing knows fx or fake tensors."""

import functools
import itertools
import operator
import re
from typing import Any

import sympy
import torch
from torch import fx

from .._ir.graph import CONSTANT, INPUT, OUTPUT, PICK, Graph, Node
from .._ir.tensor import Unsupported
from .._torch import SYMBOLIC, expression, is_strided, storage_identity, tree_leaves
from .flex_mods import FLEX_ATTENTION, retraced_mods
from .registry import info_of
from .symbols import readable_symbols
from .traced_types import TracedTypes
from .user_ops import decomposition_of

# Those that only call their bodies. Others, such as flex_attention, trace or transform them.
_CONTROL_FLOW = frozenset("cond while_loop while_loop_stack_output invoke_subgraph scan map_impl".split())


@functools.lru_cache(maxsize=4096)
def _source_line(stack_trace: str) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', stack_trace)
    return ":".join(frames[-1]) if frames else ""


def _storage(example: Any) -> object:
    """Several results count as lying in a storage if they all do, as those of `split`."""
    tensors = example if isinstance(example, list | tuple) else [example]
    found = {storage_identity(x) if is_strided(x) else object() for x in tensors}
    return found.pop() if len(found) == 1 else object()


def _saved_count(output: fx.Node) -> int:
    """How many of the last outputs are only saved for the backward."""
    roles = [type(role).__name__ for role in tree_leaves(output.meta["desc"])]
    fits = len(roles) == len(tree_leaves(output.args[0]))
    return (
        len(list(itertools.takewhile(lambda role: role.startswith("SavedForBackwards"), roles[::-1]))) * fits
    )


class Reader:
    """Reads one module. With `keeps_every_node`, `nodes` maps each of fx's nodes to one of ours."""

    def __init__(self, module: fx.GraphModule, *, keeps_every_node: bool = False) -> None:
        self.module, self.keeps_every_node = module, keeps_every_node
        self.types = TracedTypes()
        self.nodes: dict[fx.Node, Any] = {}
        self._known: set[sympy.Symbol] = set()
        self._bodies: dict[fx.GraphModule, Graph] = {}

    def read(self, graph: fx.Graph) -> Graph:
        order = []
        for traced in graph.nodes:
            self.nodes[traced], is_new = self._read_node(traced)
            if is_new:
                order.append(node := self.nodes[traced])
                if self.types.has_symbols:
                    self._known.update(symbol for symbol, *_ in readable_symbols(node))
        inputs = [node for node in order if node.op is INPUT]
        return Graph((*inputs, *(node for node in order if node.op is not INPUT)), self.types.examples)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self.nodes[value]
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(
                [x if type(x) is int else self._argument(x) for x in value]
            )
        if isinstance(value, dict):
            return {key: self._argument(item) for key, item in value.items()}
        return self.types.number(value) if isinstance(value, SYMBOLIC) else value

    def _attribute(self, traced: fx.Node) -> Any:
        value = operator.attrgetter(str(traced.target))(self.module)
        callers = (getattr(user.target, "__name__", "") for user in traced.users)
        if (
            self.keeps_every_node
            or not isinstance(value, fx.GraphModule)
            or not _CONTROL_FLOW.issuperset(callers)
        ):
            return value
        if value not in self._bodies:
            self._bodies[value] = from_fx(value)
        return self._bodies[value]

    @staticmethod
    def _with_constant_settings(flex: fx.Node, args: Any) -> Any:
        """Flex attention's scale and block sizes become constants, and a symbol among them gets a guard."""
        own: Any = flex.args
        scale, height, width = fx.map_arg((own[5], *own[4][-3:-1]), lambda node: node.meta["val"])
        return *args[:4], (*args[4][:-3], int(height), int(width), args[4][-1]), float(scale), *args[6:]

    def _is_known(self, kind: Any) -> bool:
        return not isinstance(kind, sympy.Basic) or self._known.issuperset(kind.free_symbols)

    def _read_node(self, traced: fx.Node) -> tuple[Any, bool]:
        """What stands for the node among arguments, and whether that is a new node of ours."""
        example, target = traced.meta.get("val"), traced.target
        kind, source = self.types.of(example), _source_line(traced.meta.get("stack_trace") or "")
        storage = _storage(example)
        if traced.op == "placeholder":
            return Node(INPUT, (), kind, storage=storage), True
        if traced.op == "get_attr":
            value = self._attribute(traced)
            if not self.keeps_every_node and not isinstance(value, torch.Tensor):
                return value, False
            return Node(CONSTANT, (value,), kind, storage=storage), True
        if not self.keeps_every_node:
            # A size that follows from the symbols needs no node: the runtime evaluates it.
            is_size = isinstance(example, torch.SymInt) or (
                type(example) is int and target is torch.ops.aten.sym_size.int
            )
            if is_size and self._is_known(kind):
                return kind, False
            if (
                target is PICK
                and not traced.users
                and isinstance(example, torch.Tensor)
                and all(map(self._is_known, kind.shape))
            ):
                return None, False
        args, kwargs = self._argument(traced.args), self._argument(traced.kwargs)
        if traced.op == "output" and "desc" in traced.meta:
            kwargs = {"saved": _saved_count(traced)}
        node = Node(OUTPUT if traced.op == "output" else target, args, kind, kwargs, source, storage)
        try:
            if target is FLEX_ATTENTION and not self.keeps_every_node:
                node = node.but(args=self._with_constant_settings(traced, args))
                mods = retraced_mods(traced)
                node.bodies = tuple(from_fx(mod) if mod else None for mod in mods)
            elif (info := info_of(target)) and info._decomposes:
                node.bodies = (decomposition_of(traced, info, self.types),)
        except Unsupported as refusal:
            node.refusal = str(refusal)
        return node, True


def from_fx(module: fx.GraphModule) -> Graph:
    return Reader(module).read(module.graph)


def is_fx_dynamic(gm: fx.GraphModule) -> bool:
    """Whether a traced graph has a symbolic size or number."""
    values = (leaf for node in gm.graph.nodes for leaf in tree_leaves(node.meta.get("val")))
    numbers = (n for value in values for n in (value.shape if isinstance(value, torch.Tensor) else [value]))
    return any(isinstance(number, SYMBOLIC) and expression(number).free_symbols for number in numbers)
