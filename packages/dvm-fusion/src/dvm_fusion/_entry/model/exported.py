"""Reading a program that `torch.export` has made."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ..._ir.evaluate import symbols_in
from ..._ir.graph import COPY_INTO, INPUT, Graph, Node, TensorType, is_strided, without_unused
from ..._lowering.decompositions import decompositions
from ..._lowering.from_fx import Reader
from ..._lowering.views import copied
from ..._torch import composite_decompositions, guards_of, remove_effect_tokens
from ..tracing.operators import operators_as_in_eager
from . import constraints
from .graph_format import Unsavable
from .program import Argument, Program, Signature, Tree, paths_of

aten = torch.ops.aten
_UPDATES = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION


def _tree(spec: Any) -> Tree:
    if spec.is_leaf():
        return Tree()
    children, context = tuple(map(_tree, spec.children())), spec.context
    if spec.type in (tuple, list):
        return Tree(spec.type.__name__, tuple(range(len(children))), children)
    if hasattr(context, "_fields"):
        return Tree("namedtuple", context._fields, children)
    if spec.type.__module__ == "torch.return_types":
        return Tree("namedtuple", spec.type.__match_args__, children)
    # A dataclass lists its fields, and then those that are None.
    keys = context[0] if context and isinstance(context[0], list) else context
    if not isinstance(keys, list) or len(keys) != len(children):
        raise Unsavable(f"it takes or returns a {spec.type.__name__}, whose fields have no names")
    return Tree(
        "dict" if spec.type.__module__ in ("builtins", "collections") else "record", tuple(keys), children
    )


def _arguments(program: ExportedProgram) -> tuple[Argument, ...]:
    positional, named = _tree(program.call_spec.in_spec).children
    call = program.module_call_graph[0].signature
    names = (call and call.forward_arg_names) or [f"arg_{at}" for at in positional.keys]
    return (
        *(Argument(name, tree, False) for name, tree in zip(names, positional.children, strict=False)),
        *(Argument(name, tree, True) for name, tree in zip(named.keys, named.children, strict=True)),
    )


def _in_aten(program: ExportedProgram) -> ExportedProgram:
    """With the operators that torch.compile would give us, and no update before its end."""
    with (
        operators_as_in_eager(),
        composite_decompositions() as composites,
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", FutureWarning)  # torch warns of its own use of its trees
        made: ExportedProgram = program.run_decompositions(composites | decompositions())
    remove_effect_tokens(made)
    for module in made.graph_module.modules():
        for check in module.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
            module.graph.erase_node(check)
        for node in module.graph.nodes:
            # While it is traced, transformers puts an operator of its own in place of this one.
            if str(node.target) == "transformers.grouped_mm_fallback.default":
                node.target = aten._grouped_mm.default
    return made


def _guards(program: ExportedProgram, decomposed: ExportedProgram) -> list[str]:
    """Decomposing asks whether sizes are 1, or equal, only to take a shortcut, so those guards can go."""
    own = guards_of(program)
    return [
        each for each in guards_of(decomposed) if each in own or not (" != " in each or each.endswith(" > 1"))
    ]


def _unshared(outputs: Sequence[Any], tensors: Sequence[Node]) -> list[Any]:
    """The caller may change a result, so none may be a view of the model's own tensors."""
    storages = {node.storage for node in tensors}
    return [copied(x) if isinstance(x, Node) and x.storage in storages else x for x in outputs]


def from_exported(exported: ExportedProgram) -> Program:
    program = _in_aten(exported)
    reader, specs = Reader(program.graph_module), program.graph_signature
    graph, values = reader.read(program.graph), {**program.state_dict, **program.constants}
    given, own, by_name, leaves = [], {}, {}, []
    for node, spec in zip(graph.inputs, specs.input_specs, strict=True):
        by_name[spec.target or spec.arg.name] = node
        if spec.kind == InputKind.USER_INPUT:
            given.append(node)
            leaves.append(getattr(spec.arg, "value", node.type))
        elif is_strided(node.type):
            own[spec.target] = node
        else:
            raise Unsavable(f"its input {spec.target or spec.arg.name} is not a dense tensor")

    results, updates = [], {}
    for value, output in zip(graph.output.args[0], specs.output_specs, strict=True):
        if output.kind in _UPDATES:
            updates[by_name[output.target]] = value
        elif output.kind == OutputKind.USER_OUTPUT:
            results.append(value)
        else:
            raise Unsavable(
                f"it has an output of the kind {output.kind.name}, and only inference can be saved"
            )
    state = {name: node for name, node in own.items() if node in updates}
    # A weight that is tied to another has a name and an input of its own, but only one of them is used.
    weights = {name: node for name, node in own.items() if node not in updates and graph.users[node]}
    results, calls = _unshared(results, list(own.values())), graph.nodes[len(graph.inputs) : -1]
    clones = [x for x in results if isinstance(x, Node) and x not in graph.position]
    copies = [Node(COPY_INTO, (x, new), x.type, storage=x.storage) for x, new in updates.items()]

    symbols = symbols_in([leaf.shape if isinstance(leaf, TensorType) else leaf for leaf in leaves])
    numbers = {symbol: Node(INPUT, (), symbol) for symbol in symbols}
    tensors = [node for node in given if isinstance(node.type, TensorType)]
    others = {node: leaf for node, leaf in zip(given, leaves, strict=True) if node not in tensors}
    inputs = [*numbers.values(), *tensors, *state.values(), *weights.values()]
    whole = Graph.of([*inputs, *others], [*calls, *clones, *copies], tuple(results), graph.examples)
    # An argument that is no tensor is a constant, or follows from the symbols.
    whole = _with_values(whole, others)

    arguments = _arguments(exported)
    paths = paths_of(arguments)
    conditions = (
        *constraints.from_ranges(exported.range_constraints, paths, leaves),
        *constraints.from_guards(_guards(exported, program), paths, leaves),
    )
    written = tuple(at for at, node in enumerate(given) if node in updates)
    signature = Signature(
        arguments, tuple(leaves), written, symbols, conditions, _tree(exported.call_spec.out_spec)
    )
    first_state, first_weights = ({name: values[name].detach() for name in each} for each in (state, weights))
    return Program(whole, signature, first_state, first_weights)


def _with_values(graph: Graph, values: dict[Node, Any]) -> Graph:
    """The graph in which these inputs give way to their values."""
    new = dict(values)
    for node in graph.nodes:
        new.setdefault(node, node.with_operands(new.__getitem__) if node.op is not INPUT else node)
    return Graph(without_unused([new[node] for node in graph.nodes if node not in values]), graph.examples)
