"""A stand-alone script for a compiled graph that is wrong. It needs torch, NumPy and the backend."""

import ast
import inspect
import pprint
import textwrap
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import fx

from .._graphs.noise import Experiment
from .._graphs.trials import copies_of, cotangent
from .._ops.tensors import dtype_name
from .._store.dumps import Encoder
from .repro import filled, packed


def _is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, RuntimeError):
        return False


def _definitions(name: str, value: Any, done: dict[str, str]) -> None:
    """Code that gives this global. Raises TypeError or OSError if there is none."""
    if name in done:
        return
    done[name] = ""
    home, own_name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if isinstance(value, ModuleType):
        code = f"{name} = importlib.import_module({value.__name__!r})"
    elif isinstance(value, float):
        code = f"{name} = float({str(value)!r})"
    elif value is type(None):
        code = f"{name} = type(None)"
    elif _is_literal(value):
        code = f"{name} = {value!r}"
    elif isinstance(value, FunctionType) and (home == "__main__" or "<" in own_name):
        code = _source_of(name, value, done)
    elif home and home != "__main__" and own_name:
        code = f"{name} = pkgutil.resolve_name({f'{home}:{own_name}'!r})"
    else:
        raise TypeError(f"{name} cannot be written as code")
    done[name] = done.pop(name) + code  # After all that it needs.


def _source_of(name: str, function: FunctionType, done: dict[str, str]) -> str:
    """The job's script cannot be imported without running it, so its functions are copied."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    if not isinstance(tree, ast.FunctionDef):
        raise TypeError(f"{name} is a lambda")
    tree.decorator_list, tree.returns = [], None
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
    codes, known = [function.__code__], function.__globals__ | {**inspect.getclosurevars(function).nonlocals}
    for code in codes:
        codes += [item for item in code.co_consts if isinstance(item, CodeType)]
    for used in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & known.keys()):
        if any(used in (*code.co_names, *code.co_freevars) for code in codes):
            _definitions(used, known[used], done)
    tree.name = name
    return f"\n\n{ast.unparse(tree)}\n\n"


def _backend_code(backend: Any) -> str:
    options = getattr(backend, "kwargs", None) or {"options": getattr(backend, "config", None) or None}
    options = {name: value for name, value in options.items() if value and _is_literal(value)}
    function, name = getattr(backend, "compiler_fn", backend), getattr(backend, "compiler_name", None)
    done: dict[str, str] = {}
    is_the_jobs = getattr(function, "__module__", None) == "__main__"
    try:
        is_registered = name in torch.compiler.list_backends(exclude_tags=()) and not is_the_jobs
        _definitions("BACKEND", name if is_registered else function, done)
    except (TypeError, OSError, SyntaxError):
        done = {"BACKEND": "BACKEND = None  # Name it on the command line."}
    return "\n".join([*done.values(), f"OPTIONS = {options!r}"])


def _graph_code(module: fx.GraphModule, name: str, done: dict[str, str]) -> None:
    code, members = module.graph.python_code("self"), []
    for node in module.graph.find_nodes(op="get_attr"):
        body = getattr(module, node.target)
        _graph_code(body, f"{name}_{node.target}", done)
        members.append(f"        self.{node.target} = torch.fx.symbolic_trace({name}_{node.target}())\n")
    function = ast.parse(code.src).body[-1]
    for used in sorted({node.id for node in ast.walk(function) if isinstance(node, ast.Name)} - {"torch"}):
        if used in code.globals:
            _definitions(used, code.globals[used], done)
    start = (
        "    def __init__(self):\n        super().__init__()\n" + "".join(members) + "\n" if members else ""
    )
    lines = (
        line.partition(";  ")[0] for line in code.src[code.src.index("def forward") :].strip().splitlines()
    )
    done[name] = (
        f"\nclass {name}(torch.nn.Module):\n{start}" + textwrap.indent("\n".join(lines), "    ") + "\n"
    )


def write_graph_script(
    part: Experiment, backend: Any, finding: str, imports: list[str], path: Path, budget: float
) -> list[Path]:
    encoder, graph = Encoder(), {}  # type: ignore[var-annotated]
    tensors = [item for item in part.inputs if isinstance(item, torch.Tensor)]
    if sum(item.nbytes for item in tensors) > budget:
        return []
    _graph_code(part.module, "Graph", graph)

    def encode(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        facts = {"device": str(item.device), "requires_grad": item.requires_grad, "is_leaf": item.is_leaf}
        return encoder.encode(item.detach()) | facts

    with part.conditions.again():
        outputs = list(enumerate(part.module.forward(*copies_of(part.inputs))))
    devices = sorted({item.device.type for item in tensors})
    call = {
        "inputs": list(map(encode, part.inputs)),
        "gradients": {
            i: encoder.encode(cotangent(i, y)) for i, y in outputs if getattr(y, "requires_grad", False)
        },
        "grad_enabled": part.conditions.is_grad_enabled,
        "autocast": {
            name: dtype_name(torch.get_autocast_dtype(name))
            for name in devices
            if torch.is_autocast_enabled(name)
        },
        "allowed": {name: part.allowed(name) for name in part.eager},
    }
    if sum(array.nbytes for array in encoder.arrays.values()) * 4 / 3 > budget:
        return []
    path.parent.mkdir(exist_ok=True)
    archive, written = packed(path, encoder)
    source = filled(
        "graph_repro.py.in",
        imports=repr(imports),
        finding=pprint.pformat(finding, width=100),
        graph="\n".join(graph.values()),
        backend=_backend_code(backend),
        call=pprint.pformat(call, width=110, sort_dicts=False),
        tensors=archive,
    )
    path.write_text(source, "utf-8")
    return written
