"""Writing a reference plan and its arguments as a test that needs only torch and the backend."""

import inspect
import math
import operator
import re
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sympy
import torch

from .._ir.contractions import attention, filter_gradient, fold, grouped_matmul, input_gradient, unpack
from .._ir.philox import philox
from .._ir.plan import Call, Plan, Ref
from .._ir.quantization import integer_convolution, integer_matmul, quantized_matmul
from .._ir.reference import memory_of
from .._lowering.flex_mods import FLEX_ATTENTION
from .._torch import PythonPrinter

_TEST = """
import math
from math import inf, nan
from pathlib import Path

from torch import device


{unfused}


def tensor(file, dtype, shape, strides, device):
    data = bytearray(Path(__file__).with_name(file).read_bytes())
    memory = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return memory.to(device).as_strided(shape, strides)


def test_compiled_gives_eagers_answer():
    args = [
{arguments}
    ]
    for options in {options!r}:
        torch.compiler.reset()
        compiled = torch.compile(unfused, backend={backend!r}, options=options, dynamic={dynamic})
        problem = first_difference(compiled(*copies(args)), unfused, args)
        assert problem is None, (options, problem)


if __name__ == "__main__":
    test_compiled_gives_eagers_answer()
"""
_OWN_FUNCTIONS = (
    attention,
    filter_gradient,
    fold,
    input_gradient,
    grouped_matmul,
    integer_convolution,
    integer_matmul,
    philox,
    quantized_matmul,
    unpack,
)
_DEFINE_PT2E = "import torch.ao.quantization.fx._decomposed"
_TIERS: dict[str, list[dict[str, str]]] = {"dvm": [{}], "inductor_npu": [{"tier": "vm"}, {"tier": "native"}]}


class _Printer(PythonPrinter):
    def _print_Float(self, expr: sympy.Expr) -> str:
        return repr(float(expr))

    # sympy gives these a function's precedence, so that -Mod(2, n) would come out as -2 % n.
    def _print_Mod(self, expr: sympy.Expr) -> str:
        return f"(({self._print(expr.args[0])}) % ({self._print(expr.args[1])}))"

    def _print_FloorDiv(self, expr: sympy.Expr) -> str:
        return f"(({self._print(expr.args[0])}) // ({self._print(expr.args[1])}))"

    _print_PythonMod, _print_CleanDiv = _print_Mod, _print_FloorDiv


def _literal(value: Any) -> str:
    if isinstance(value, Ref):
        return f"v{value.value}"
    if isinstance(value, sympy.Basic):
        return str(_Printer().doprint(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else repr(value)


def _flex_as_python(step: Call) -> list[str]:
    """Dynamo takes the operator only with functions that capture their tensors themselves."""
    q, k, v, score_mod, (*blocks, mask_mod), scale, options, *captured = step.args
    lines, functions = [], []
    for name, body, tensors in zip(("score_mod", "mask_mod"), (score_mod, mask_mod), captured, strict=True):
        code = body.code.replace("def forward(self, ", f"def {name}(")
        for node in body.graph.find_nodes(op="get_attr"):
            constant = getattr(body, node.target)
            text = f"torch.tensor({_literal(constant.tolist())}, dtype={constant.dtype})"
            code = re.sub(rf"self\.{node.target}\b", text, code)
        lines.append(textwrap.indent(code, "    "))
        functions.append(f"lambda *place: {name}(*place, *{_literal(tensors)})")
    mask = f"(*{_literal(blocks)}, {functions[1]})"
    arguments = *map(_literal, (q, k, v)), functions[0], mask, _literal(scale), repr(options)
    return [*lines, f"    v{step.result} = torch.ops.higher_order.flex_attention({', '.join(arguments)})"]


def _as_python(plan: Plan) -> str:
    """Defines `unfused`, for a plan that only calls operators."""
    names = {binding.value: str(binding.symbol) for binding in plan.bindings}
    lines = [f"def unfused({', '.join(names.get(value, f'v{value}') for value in range(plan.inputs))}):"]
    for step in plan.steps:
        assert isinstance(step, Call)
        if step.target is FLEX_ATTENTION:
            lines += _flex_as_python(step)
            continue
        arguments = [
            *map(_literal, step.args),
            *(f"{key}={_literal(item)}" for key, item in step.kwargs.items()),
        ]
        is_item = step.target is operator.getitem
        is_ours = step.target in _OWN_FUNCTIONS
        name = step.target.__name__ if is_ours else f"torch.ops.{step.target}"
        call = "{}[{}]".format(*arguments) if is_item else f"{name}({', '.join(arguments)})"
        if is_ours and (source := inspect.getsource(step.target)) not in lines:
            lines[:0] = [source, ""]
        if name.startswith("torch.ops.quantized_decomposed") and _DEFINE_PT2E not in lines:
            lines[:0] = [_DEFINE_PT2E, ""]
        lines.append(f"    v{step.result} = {call}")
    return "\n".join([*lines, f"    return {_literal(plan.outputs)}"])


def write_test(
    folder: Path, name: str, reference: Plan, args: Sequence[Any], backend: str, options: dict[str, Any]
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    own = Path(tempfile.mkdtemp(prefix=f"{name}_", dir=folder))  # several ranks may fail at once
    lines = []
    for number, arg in enumerate(args):
        if isinstance(arg, torch.Tensor):
            file, memory = f"input{number}.bin", memory_of(arg).cpu().resolve_neg().view(torch.uint8)
            data = bytearray(len(memory))
            if data:
                torch.frombuffer(data, dtype=torch.uint8).copy_(memory)
            (own / file).write_bytes(data)
            lines.append(
                f"tensor({file!r}, {arg.dtype}, {tuple(arg.shape)}, {arg.stride()}, {str(arg.device)!r})"
            )
        else:
            lines.append(_literal(arg))
    test = _TEST.format(
        unfused=_as_python(reference),
        arguments="\n".join(f"        {line}," for line in lines),
        options=[options | tier for tier in _TIERS[backend]],
        backend=backend,
        dynamic=not all(isinstance(arg, torch.Tensor) for arg in args),
    )
    path = own / f"test_{own.name}.py"
    path.write_text(Path(__file__).with_name("judge.py").read_text() + test, encoding="utf-8")
    return path
