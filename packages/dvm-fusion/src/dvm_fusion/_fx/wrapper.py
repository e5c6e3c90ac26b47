"""The Python function that runs a partitioned graph: fused programs, and ATen calls between them."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
from torch import fx

from .._aten.lower import traced_size
from .._host.products import product_kernel
from .._ir.sizes import canonical
from .._source import Source
from .._torch import SYMBOLIC, expression, reinterpret_tensor, without_python_frame
from .support import Role, Support, traced


class FusedCall(NamedTuple):
    function: Callable[..., Any]
    inputs: Sequence[fx.Node]
    symbols: Sequence[sympy.Symbol]
    outputs: Sequence[fx.Node]


class _Writer:
    def __init__(self, module: fx.GraphModule, support: Support) -> None:
        self.module, self.support = module, support
        self.source = Source("graph", ["arguments"])
        self.names = {node: f"v{number}" for node, number in support.symbols.position.items()}
        self.used: list[fx.Node] = []  # the variables that the current statement reads

    def text(self, value: Any, *, true_views: bool = False) -> str:
        return self.source.value(value, functools.partial(self._leaf, true_views=true_views))

    def _leaf(self, value: Any, true_views: bool) -> str | None:
        if isinstance(value, SYMBOLIC):
            return self.source.value(expression(value))
        if not isinstance(value, fx.Node):
            return None
        role = self.support.roles[value]
        if role is Role.DERIVED:
            return self.source.value(traced_size(traced(value)))
        if role is Role.VIEW:
            return self._view(value) if not true_views else self._replayed(value)
        self.used.append(value)
        return self.names[value]

    def call(self, node: fx.Node, args: Sequence[str]) -> str:
        if node.target is operator.getitem:
            return f"{args[0]}[{args[1]}]"
        keywords = [f"**{self.text(dict(node.kwargs))}"] if node.kwargs else []
        function = product.run if (product := product_kernel(node)) else without_python_frame(node.target)
        return f"{self.source.constant(function)}({', '.join([*args, *keywords])})"

    def _replayed(self, view: fx.Node) -> str:
        chain = []
        while self.support.roles[view] is Role.VIEW:
            chain.append(view)
            view = view.all_input_nodes[0]
        text = self.text(view)
        for number, step in enumerate(reversed(chain)):
            text = self.call(step, [text, *map(self.text, step.args[1:])])
            if number % 16 == 15:  # Python's parser limits nesting
                self.source.line(f"{self.names[step]} = {text}")
                text = self.names[step]
        return text

    def _view(self, view: fx.Node) -> str:
        """One cheap call for a whole chain of views, if the base has the strides that tracing saw."""
        base = self.support.base(view)
        example, base_example = traced(view), traced(base)
        if isinstance(example, list | tuple) or example.is_neg() or not example.is_cpu:
            return self._replayed(view)
        numbers = [*example.shape, *example.stride(), *base_example.stride()]
        offset = canonical(traced_size(example.storage_offset()) - traced_size(base_example.storage_offset()))
        symbols = self.support.symbols
        if not symbols.known_for(numbers, view) or symbols.unknown(getattr(offset, "free_symbols", ()), view):
            return self._replayed(view)
        layout = ", ".join(map(self.text, (base, tuple(example.shape), example.stride(), offset)))
        as_traced = f"{self.text(base)}.stride() == {self.text(base_example.stride())}"
        reinterpret = self.source.constant(reinterpret_tensor)
        return f"({reinterpret}({layout}) if {as_traced} else {self._replayed(view)})"

    def statement(self, item: fx.Node | FusedCall) -> tuple[str, Sequence[fx.Node]]:
        """A line, and the variables that it defines."""
        if isinstance(item, FusedCall):
            arguments = ", ".join(map(self.text, (*item.inputs, *item.symbols)))
            targets = "".join(f"{self.names[node]}, " for node in item.outputs)
            return f"({targets}) = {self.source.constant(item.function)}({arguments})", item.outputs
        if item.op == "output":
            return f"return {self.text(item.args[0], true_views=True)}", ()
        if item.op == "get_attr":
            value = self.source.constant(operator.attrgetter(str(item.target))(self.module))
        elif item.op == "call_function":
            value = self.call(item, [self.text(arg) for arg in item.args])
        else:
            raise ValueError(f"an ATen graph has no {item.op} nodes")
        return f"{self.names[item]} = {value}", [item]

    def run(self, items: Sequence[fx.Node | FusedCall]) -> Source:
        placeholders = list(self.module.graph.find_nodes(op="placeholder"))
        items = [item for item in items if isinstance(item, FusedCall) or item.op != "placeholder"]
        bound_by: dict[fx.Node, list[str]] = defaultdict(list)
        for symbol, (node, method, dim) in self.support.symbols.bindings.items():
            bound_by[node].append(f"{symbol} = {self.names[node]}" + (f".{method}({dim})" if method else ""))

        last_use: dict[fx.Node, int] = {}
        ends: list[int] = []  # of each statement's lines

        def finish(defined: Sequence[fx.Node]) -> None:
            for node in defined:
                for line in bound_by[node]:
                    self.source.line(line)
            last_use.update(dict.fromkeys((*defined, *self.used), len(ends)))
            ends.append(self.source.reserve_line())
            self.used.clear()

        self.source.line(f"({''.join(f'{self.names[node]}, ' for node in placeholders)}) = arguments")
        self.source.line("arguments.clear()")  # so that each saved tensor is freed after its last use
        finish(placeholders)
        for item in items:
            line, defined = self.statement(item)
            self.source.line(line)
            finish(defined)
        dying = defaultdict(list)
        for node, number in last_use.items():
            dying[number].append(self.names[node])
        for number, names in dying.items():
            self.source.fill_line(ends[number], f"del {', '.join(names)}")
        return self.source


def write_wrapper(module: fx.GraphModule, support: Support, items: Sequence[fx.Node | FusedCall]) -> Source:
    """The function takes one list of arguments, and empties it."""
    return _Writer(module, support).run(items)
