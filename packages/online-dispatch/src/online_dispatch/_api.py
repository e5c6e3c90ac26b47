"""The functions that begin a run."""

import math
import os
from pathlib import Path
from typing import Any, TypeVar

from ._checker import MAX_OP_MB
from ._children import follow_forks
from ._errors import InputError
from ._intercept.selection import Patterns, Steps, op_patterns
from ._run import Run, make_run
from ._unchecked import Unchecked
from ._watch.watch import Watch

_Run = TypeVar("_Run", bound=Run)


def _require_megabytes(name: str, value: object) -> None:
    if not isinstance(value, int | float) or math.isnan(value) or value < 0:
        raise InputError(f"{name} must be a number of 0 or more, not {value!r}")


def checker(kind: type[_Run], out_dir: str | os.PathLike[str], **given: Any) -> _Run:
    """With the options of `check()`."""
    options = (check.__kwdefaults__ or {}) | given
    for name in ("dump_budget_mb", "max_op_mb"):
        _require_megabytes(name, options[name])
    options |= {name: bool(options[name]) for name in ("stop_on_failure", "quiet")}
    options["config"] = None if options["config"] is None else os.path.abspath(options["config"])
    options["fallback"] = op_patterns(options["fallback"])
    follow_forks()
    return make_run(kind, Path(out_dir).absolute(), **options)


def check(
    out_dir: str | os.PathLike[str],
    *,
    steps: Steps = None,
    ops: Patterns = None,
    skip_ops: Patterns = None,
    modules: Patterns = None,
    sample: float = 1.0,
    stop_on_failure: bool = False,
    config: str | os.PathLike[str] | None = None,
    dump_budget_mb: float = 256,
    max_op_mb: float = MAX_OP_MB,
    quiet: bool = False,
    fallback: Patterns = None,
) -> Run:
    """Check each op in a `with` block against a CPU rerun that is one precision wider.

    Args:
        out_dir: Where results go, in a new folder for each rank and run.
        steps: The steps to check, from 0: `3`, `range(10)`, `[0, 100]` or `"0,10-12,100-"`. A step ends
            with `optimizer.step()`, or with `run.step()` if you call that. With no optimizer, each call
            of the model is a step.
        ops: Check only these: `"mm"`, `"aten.mm.default"`, `"*norm*"`, or Python's names, as `"linear"`.
        skip_ops: Do not check these.
        modules: Check only inside these modules, forward and backward: `"h.0.attn"` or `"*_proj"`.
        sample: The share of calls to check.
        stop_on_failure: Raise `OpFailedError` at the first failure, or when NaN or inf reach the loss.
        config: A YAML file with a blacklist and tolerances.
        dump_budget_mb: How much disk each rank may use for the inputs of failed calls. 0 saves none.
        max_op_mb: Skip a call whose inputs or outputs are larger, so that the host's memory suffices.
        quiet: Print no summary.
        fallback: Ops that go on with the CPU's result, in every step; `"failed"` is any call that fails.
    """
    return checker(
        Run,
        out_dir,
        steps=steps,
        ops=ops,
        skip_ops=skip_ops,
        modules=modules,
        sample=sample,
        stop_on_failure=stop_on_failure,
        config=config,
        dump_budget_mb=dump_budget_mb,
        max_op_mb=max_op_mb,
        quiet=quiet,
        fallback=fallback,
    )


def fallback(ops: Patterns, *, quiet: bool = False) -> Unchecked:
    """In a `with` block, have these ops go on with the CPU's result. Nothing is checked or written.

    Args:
        ops: As `check()` takes them: `"mm"`, `"layer_norm,softmax"` or a list.
        quiet: Do not say at the end how many calls fell back.
    """
    follow_forks()
    return Unchecked(ops, quiet=quiet)


def watch(out_dir: str | os.PathLike[str], *, keep_mb: float = 1024, quiet: bool = False) -> Watch:
    """In a `with` block, keep a few figures for each step and module, and raise an alarm at a NaN or a spike.

    Args:
        out_dir: Where results go, in a new folder for each rank and run.
        keep_mb: How much disk each rank may use for the batches and weights of steps with an alarm.
        quiet: Print neither alarms nor a summary.
    """
    _require_megabytes("keep_mb", keep_mb)
    follow_forks()
    return Watch(Path(out_dir).absolute(), keep_mb, bool(quiet))
