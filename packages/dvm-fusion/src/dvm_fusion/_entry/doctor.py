"""`python -m dvm_fusion doctor`: runs each supported op once against the CPU's eager, and writes a report."""

import contextlib
import faulthandler
import functools
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from .._checking.judge import copies, first_difference
from .._ir.primitives import dtype_name
from .._loader import LoadedPlan
from .._options import Options
from .._torch import tree_leaves
from .pipeline import make_plan
from .timing import timings

F = torch.nn.functional
FLOATS, INTEGERS = (torch.float32, torch.float16, torch.bfloat16), (torch.int32, torch.int64)


def _stacked(x: torch.Tensor, y: torch.Tensor) -> Any:
    return x[:3] + 1, y[:, :8] * 2


# Each takes two tensors of 32 by 48.
_PROGRAMS: list[tuple[tuple[torch.dtype, ...], dict[str, Callable[..., Any]]]] = [
    (
        FLOATS + INTEGERS,
        {name: getattr(torch, name) for name in "add sub mul maximum minimum eq ne lt le".split()}
        | {"abs": lambda x, y: x.abs(), "where": lambda x, y: torch.where(x < y, x, y)},
    ),
    (
        FLOATS,
        {n: lambda x, y, n=n: getattr(x, n)() for n in "exp round floor ceil trunc tanh sigmoid erf".split()}
        | {n: lambda x, y, n=n: getattr(x.abs(), n)() for n in ("sqrt", "rsqrt", "log")}
        | {n: lambda x, y, n=n: getattr(x, n)(1) for n in ("sum", "amax", "amin", "var", "softmax")}
        | {
            "div": torch.div,
            "pow": lambda x, y: x.abs() ** y,
            "layer_norm": lambda x, y: F.layer_norm(x, (48,)),
        }
        | {"sum of columns": lambda x, y: x.sum(0), "matmul": lambda x, y: (x @ y.t()).relu()}
        | {"broadcast": lambda x, y: x * y[0] + y[:, :1], "full": lambda x, y: torch.full_like(x, 1.5)}
        | {"view_load": lambda x, y: x[:, 8:] + y[:, :40], "transposed": lambda x, y: x.t().contiguous()}
        | {"cat": lambda x, y: torch.cat([x, -y], 1), "stack": _stacked, "in place": torch.Tensor.add_},
    ),
    (
        (*FLOATS, *INTEGERS, torch.bool),
        {
            f"to {dtype_name(t)}": lambda x, y, t=t: x.to(t, copy=True)
            for t in (*FLOATS, *INTEGERS, torch.bool)
        },
    ),
    ((torch.bool,), {"and": torch.logical_and, "or": torch.logical_or, "not": lambda x, y: ~x}),
]


class Case(NamedTuple):
    name: str
    fn: Callable[..., Any]
    dtype: torch.dtype
    is_dynamic: bool


def _cases() -> Iterator[Case]:
    for dtypes, programs in _PROGRAMS:
        for name, fn in programs.items():
            yield from (Case(f"{name}, {dtype_name(dtype)}", fn, dtype, False) for dtype in dtypes)
            yield Case(f"{name}, {dtype_name(dtypes[0])}, dynamic", fn, dtypes[0], True)


def _run(case: Case, device: str) -> str:
    """Its verdict, which begins with "FAILED" if it is a fault."""
    generator = torch.Generator().manual_seed(0)
    args = [(torch.randn(32, 48, generator=generator) * 2).to(case.dtype) for _ in "xy"]
    if case.dtype == torch.bool:
        args = [torch.rand(32, 48, generator=generator) < 0.5 for _ in "xy"]

    def flat(x: torch.Tensor, y: torch.Tensor) -> list[torch.Tensor]:
        return list(tree_leaves(case.fn(x, y)))

    given = [arg.to(device, copy=True) for arg in args]
    mode: Any = "symbolic" if case.is_dynamic else "fake"
    module = make_fx(torch.func.functionalize(flat), tracing_mode=mode)(*given)
    options = Options.read({"npu_matmul": True})
    plan = make_plan(module, options, is_training=False)
    if not any(plan.kernels()):
        return f"left to ATen: {next(plan.fallbacks(), ('', 'it only views'))[1]}"
    problem = first_difference(LoadedPlan(plan, options)(*given), flat, copies(args))
    return f"FAILED: {problem}" if problem else "ok"


@contextlib.contextmanager
def _working_in(folder: str) -> Iterator[None]:
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def examine(device: str, report: TextIO, *, is_timed: bool) -> int:
    """Returns the exit status."""
    # Each line is written before its op runs, so that a crash leaves its culprit's name.
    write, verdicts = functools.partial(print, file=report, flush=True), []
    faulthandler.enable(report)
    for case in _cases():
        write(f"{case.name}:", end=" ")
        try:
            verdicts.append(_run(case, device))
        except Exception:
            verdicts.append(f"FAILED: {traceback.format_exc()}")
        write(verdicts[-1])
        if verdicts[-1].startswith("FAILED"):
            print(f"{case.name}: {verdicts[-1].splitlines()[-1]}")
    if is_timed:
        print("Timing a few kernels and a small model. Each figure is the time of one call.")
        # torch_npu's backend leaves files in the working directory.
        with tempfile.TemporaryDirectory() as folder, _working_in(folder):
            for text in timings(device):
                print(text, end="", flush=True)
                write(text, end="")
    faulthandler.disable()
    right, failed = verdicts.count("ok"), sum(verdict.startswith("FAILED") for verdict in verdicts)
    summary = f"On {device}: {right} ok, {failed} failed, {len(verdicts) - right - failed} left to ATen."
    write(summary)
    print(f"{summary} The report is {report.name}" + ": please attach it to a bug" * bool(failed))
    return int(failed > 0 or not right)
