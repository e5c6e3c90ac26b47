"""A graph as Dynamo traced it, copied before the backend can change it, and ways to edit such copies."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from .._judge.reference import find_reference
from .._ops.facts import describe
from .._records import Frame, Stack

IS_TENSOR = "is_tensor"
_KEPT_META = ("nn_module_stack", "source_fn_stack", "stack_trace", IS_TENSOR)
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')


@dataclass(eq=False)
class Graph:
    module: fx.GraphModule
    backend: Any
    """As Dynamo calls it, with the user's mode and options."""
    attributes: list[torch.Tensor]
    """Tensors that the compiled graph holds itself, as an optimizer's does. `module` takes them last."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What its earlier calls have shown, and what was compiled for them."""

    @property
    def op(self) -> str:
        """The name under which its calls are recorded."""
        name = getattr(self.backend, "compiler_name", None) or getattr(self.backend, "__name__", "backend")
        return "torch.compile." + re.sub(r"\W+", "_", name.partition(" at 0x")[0]).strip("_")[:60]


def calls_of(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op.startswith("call")]


def inputs_of(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def subgraphs_of(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """Itself, and the bodies of its higher-order ops."""
    return (part for part in module.modules() if isinstance(part, fx.GraphModule))


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).removesuffix(".default")


def stack_of(node: fx.Node) -> Stack:
    frames = (Frame(file, int(line), name) for file, line, name in _FRAME.findall(node.stack_trace or ""))
    return tuple(frame for frame in frames if not frame.file.startswith(torch.__path__[0] + "/"))


def module_of(node: fx.Node, known_path: Callable[[int], str | None]) -> str:
    """The path of the innermost module that made the node. Dynamo keys the modules by their ids."""
    entries = list(node.meta.get("nn_module_stack", {}).items())
    if not entries:
        return ""
    (_, (root, kind)), (key, (path, _)) = entries[0], entries[-1]
    if (identity := key.partition("@")[0]).isdecimal() and (known := known_path(int(identity))):
        return known
    return f"{getattr(kind, '__name__', kind)}{path.removeprefix(root) * path.startswith(root)}"


def why_not_run_twice(module: fx.GraphModule) -> str | None:
    held = (
        getattr(part, str(node.target))
        for part in subgraphs_of(module)
        for node in part.graph.find_nodes(op="get_attr")
    )
    if not all(isinstance(value, fx.GraphModule) for value in held):
        return "holds objects that may have state"
    for node in (node for part in subgraphs_of(module) for node in calls_of(part)):
        target: Any = node.target
        if node.op == "call_module":
            return "holds objects that may have state"
        if "c10d" in str(target) or "distributed" in (getattr(target, "__module__", None) or ""):
            return "holds a collective, whose result depends on other ranks"
        if isinstance(target, torch._ops.OpOverloadPacket):
            target = getattr(target, target.overloads()[0])
        if isinstance(target, torch._ops.OpOverload):
            op = describe(target)
            if op.is_computing and find_reference(op) is None:
                return "holds a custom op with no reference; see register_reference"
    return None


class Editor:
    """Builds a graph from the nodes of others. Checkpointed regions are inlined, so that they can be seen."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.values: dict[fx.Node, Any] = {}
        self._attributes: dict[str, Any] = {}
        self._last_input: fx.Node | None = None

    def add_input(self, name: str) -> fx.Node:
        last, graph = self._last_input, self.graph
        with graph.inserting_after(last) if last else graph.inserting_before(None):
            node = self._last_input = graph.placeholder(name)
        node.target = node.name
        return node

    def call(self, function: Any, *args: Any) -> fx.Node:
        """A method, if it is given by name."""
        return (self.graph.call_method if isinstance(function, str) else self.graph.call_function)(
            function, args
        )

    def mapped(self, value: Any) -> Any:
        return fx.map_arg(value, self.values.__getitem__)

    def copy(self, node: fx.Node) -> Any:
        self.values[node] = self._copied(node)
        return self.values[node]

    def _copied(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            return self.add_input(node.name)
        if node.op in ("get_attr", "call_module"):
            value = operator.attrgetter(str(node.target))(node.graph.owning_module)
            name = f"attribute_{len(self._attributes)}"
            self._attributes[name] = copied(value) if isinstance(value, fx.GraphModule) else value
            return self.graph.create_node(node.op, name, self.mapped(node.args), self.mapped(node.kwargs))
        args = self.mapped(node.args)
        if name_of(node) == "tag_activation_checkpoint":
            body = self._attributes[args[0].target]
            self.values |= zip(inputs_of(body), args[1:], strict=True)
            return self.copy_all(node for node in body.graph.nodes if node.op != "placeholder")
        if node.target is operator.getitem and isinstance(args[0], tuple | list) and isinstance(args[1], int):
            return args[0][args[1]]
        new = self.graph.node_copy(node, self.values.__getitem__)
        new.type, new.meta = None, {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        new.meta.setdefault(IS_TENSOR, isinstance(node.meta.get("example_value"), torch.Tensor))
        return new

    def copy_all(self, nodes: Iterable[fx.Node], copy: Callable[[fx.Node], Any] | None = None) -> Any:
        """Returns what their graph returns. `copy` gives what is to stand for a node."""
        for node in nodes:
            if node.op == "output":
                return self.mapped(node.args[0])
            self.values[node] = (copy or self.copy)(node)
        return ()

    def finish(self, results: Any) -> fx.GraphModule:
        self.graph.output(tuple(results) if isinstance(results, Sequence) else results)
        for node in self.graph.find_nodes(op="get_attr"):
            if not node.users:
                self.graph.erase_node(node)
        return fx.GraphModule(self._attributes, self.graph)


def captured(module: fx.GraphModule, backend: Any) -> Graph:
    editor, lifted, attributes = Editor(), {}, []
    for node in inputs_of(module):
        editor.copy(node)

    def copy(node: fx.Node) -> Any:
        value = operator.attrgetter(str(node.target))(module) if node.op == "get_attr" else None
        if not isinstance(value, torch.Tensor):
            return editor.copy(node)
        if id(value) not in lifted:
            lifted[id(value)] = editor.add_input(f"l_{node.name}")
            attributes.append(value)
        return lifted[id(value)]

    results = editor.copy_all((node for node in module.graph.nodes if node.op != "placeholder"), copy)
    return Graph(editor.finish(results), backend, attributes)


def copied(module: fx.GraphModule) -> fx.GraphModule:
    editor = Editor()
    return editor.finish(editor.copy_all(module.graph.nodes))
