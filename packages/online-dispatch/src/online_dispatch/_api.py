"""The functions that begin a run."""

import math
import os
from pathlib import Path

from ._checker import MAX_OP_MB
from ._children import follow_forks
from ._errors import InputError
from ._intercept.selection import Patterns, Steps, op_patterns
from ._run import Run, make_run
from ._unchecked import Unchecked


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
    for name, megabytes in (("dump_budget_mb", dump_budget_mb), ("max_op_mb", max_op_mb)):
        if not isinstance(megabytes, int | float) or math.isnan(megabytes) or megabytes < 0:
            raise InputError(f"{name} must be a number of 0 or more, not {megabytes!r}")
    follow_forks()
    return make_run(
        Run,
        Path(out_dir).absolute(),
        steps=steps,
        ops=ops,
        skip_ops=skip_ops,
        modules=modules,
        sample=sample,
        stop_on_failure=bool(stop_on_failure),
        config=None if config is None else os.path.abspath(config),
        dump_budget_mb=dump_budget_mb,
        max_op_mb=max_op_mb,
        quiet=bool(quiet),
        fallback=op_patterns(fallback),
    )


def fallback(ops: Patterns, *, quiet: bool = False) -> Unchecked:
    """In a `with` block, have these ops go on with the CPU's result. Nothing is checked or written.

    Args:
        ops: As `check()` takes them: `"mm"`, `"layer_norm,softmax"` or a list.
        quiet: Do not say at the end how many calls fell back.
    """
    follow_forks()
    return Unchecked(ops, quiet=quiet)
