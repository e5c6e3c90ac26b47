"""Going on with the CPU's result.

The device's kernel still runs, and its results are then overwritten. So they have the device's dtype and
strides, and what the kernel saves for its backward in a private format is there.
"""

import contextlib
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import _disable_current_modes

from .._config import Config
from .._console import counted, first_line
from .._judge.expectation import Expectation
from .._judge.reference import find_reference, rerun
from .._ops.evidence import Evidence, LiveCall, Uncheckable, capture_inputs, capture_outputs
from .._ops.facts import Op, describe, has_kernel
from .._ops.names import any_selects, selects
from .._ops.tensors import as_tensor

FAILED = "failed"
# Every call passes this key on its way to a device's kernel, and only factories have a kernel there.
_KEY = "BackendSelect"
_FOR_ANY_DEVICE = (
    DispatchKey.CompositeExplicitAutogradNonFunctional,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeImplicitAutograd,
)


class _Busy(threading.local):
    """Whether this thread's calls are already being looked after, or are our own."""

    now = False


class Fallback:
    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.on_failure = FAILED in patterns
        self.patterns = tuple(pattern for pattern in patterns if pattern != FAILED)
        self.covers: Callable[[Op], bool] = cache(
            lambda op: not op.skip_reason and any_selects(self.patterns, op.name)
        )
        self.needs_mode = False
        """Whether kernels of ours cannot see every call, so that a dispatch mode has to."""
        self.busy = _Busy()
        self.replaced: Counter[str] = Counter()
        self.missed: dict[str, str] = {}
        self._seeds = random.Random(torch.initial_seed())

    @contextlib.contextmanager
    def kernels(self) -> Iterator[None]:
        """Take over the named ops in the dispatcher. Unlike a mode, that costs other ops nothing."""
        ops = [op for op in map(_described, self._names_of_known_ops()) if op and self.covers(op)]
        free = [op for op in ops if not has_kernel(op.function, _KEY)]
        # A name may be that of a custom op which the job has yet to define.
        are_known = all(any(selects(pattern, op.name) for op in ops) for pattern in self.patterns)
        self.needs_mode = bool(self.patterns) and (_is_device_emulated() or not are_known or free != ops)
        with contextlib.ExitStack() as libraries:
            for op in () if self.needs_mode else free:
                library = libraries.enter_context(torch.library._scoped_library(op.namespace, "IMPL"))
                library.impl(
                    op.function, torch.compiler.disable(partial(self._kernel, op)), _KEY, with_keyset=True
                )
            yield

    def _names_of_known_ops(self) -> Iterator[str]:
        for name in torch._C._dispatch_get_all_op_names() if self.patterns else ():
            dotted = name.replace("::", ".") + ("" if "." in name else ".default")
            if dotted.count(".") == 2 and any_selects(self.patterns, dotted):
                yield dotted

    def _kernel(self, op: Op, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(_devices_kernel(op, keys.remove(DispatchKey.BackendSelect), args), *args, **kwargs)
        return call() if self.busy.now else self.run(op, args, kwargs, call)

    @contextlib.contextmanager
    def looking_after(self) -> Iterator[None]:
        was_busy, self.busy.now = self.busy.now, True
        try:
            yield
        finally:
            self.busy.now = was_busy

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        """A call that is not being checked."""
        with self.looking_after():
            evidence = None
            arguments = op.bind(args, kwargs)
            live = LiveCall(arguments, op.tensors(arguments))
            with self._aside(op):
                if find_reference(op) is None:
                    raise Uncheckable("is a custom op with no reference; see register_reference")
                evidence = capture_inputs(op, arguments, live.tensors, len(args), torch.inf)
            live.result = call()
            if evidence:
                with self._aside(op):
                    capture_outputs(evidence, live, torch.inf)
                self.replace(live, evidence, None)
            return live.result

    @contextlib.contextmanager
    def _aside(self, op: Op) -> Iterator[None]:
        try:
            with (
                _disable_current_modes(),
                torch._C.DisableTorchFunction(),
                torch._C._DisableAutocast(),
                torch._C._AutoDispatchBelowADInplaceOrView(),
            ):
                yield
        except Exception as error:
            is_known = isinstance(error, Uncheckable)
            reason = error.args[0] if is_known else f"could not be replaced ({first_line(error)})"
            if "meta or fake" not in reason:
                self.missed.setdefault(op.name, reason)

    def replace(self, live: LiveCall, evidence: Evidence, expected: Expectation | None) -> None:
        op = evidence.op
        with self._aside(op):
            expected = expected or Expectation(evidence, Config())
            theirs = op.outputs(live.arguments, live.result)
            for name, value in self._right_values(expected).items():
                target, right = theirs.get(name), as_tensor(value)
                if not isinstance(value, torch.Tensor):
                    live.result = _with_output(live.result, name, value)
                elif (
                    isinstance(target, torch.Tensor)
                    and target.shape == right.shape
                    and (
                        target.dtype is right.dtype is torch.bool
                        or expected.has_right_dtype(name, target.dtype, right.dtype)
                    )
                ):
                    target.copy_(right.to(target.dtype))
                else:
                    moved = right.to(getattr(target, "device", evidence.device), expected.right_dtype(name))
                    live.result = _with_output(live.result, name, moved)
            for path in evidence.clobbered:
                live.tensors[path].copy_(evidence.tensors[path])
            self.replaced[op.name] += 1

    def _right_values(self, expected: Expectation) -> dict[str, Any]:
        evidence = expected.evidence
        mask = evidence.outputs.get("output[1]") if expected.op.stem == "native_dropout" else None
        if expected.is_random or (mask is not None and mask.dtype is torch.bool):
            # The reference that is compared is always the same sample.
            return rerun(evidence, None, seed=self._seeds.getrandbits(63))
        return expected.right_values()

    def notes(self) -> list[str]:
        notes = [f"{op} did not fall back: it {reason}." for op, reason in self.missed.items()]
        if self.replaced:
            each = ", ".join(f"{counted(calls, 'call')} of {op}" for op, calls in self.replaced.most_common())
            notes.insert(0, f"the job went on with the CPU's result in {each}.")
        return notes


def _devices_kernel(op: Op, keys: Any, args: tuple[Any, ...]) -> Callable[..., Any]:
    # `redispatch` refuses the number in `x * 2`. `_op_dk` takes it, but crashes on a key that has no kernel.
    if any(isinstance(op.bind(args, {}).get(name), int | float | complex) for name in op.tensor_names):
        for key in (keys.highestPriorityTypeId(), *_FOR_ANY_DEVICE):
            if has_kernel(op.function, key):
                return partial(op.function._op_dk, key)
    return partial(op.function.redispatch, keys)


def _described(name: str) -> Op | None:
    namespace, bare, overload = name.split(".")
    function = getattr(getattr(getattr(torch.ops, namespace), bare, None), overload, None)
    return function and describe(function)


def _is_device_emulated() -> bool:
    """A device that is written in Python, as a mode or a tensor subclass, acts before any kernel."""
    has_backend = torch._C._get_privateuse1_backend_name() != "privateuseone"
    has_kernels = has_kernel(torch.ops.aten.as_strided.default, "PrivateUse1")
    return bool(torch._C._len_torch_dispatch_stack()) or (has_backend and not has_kernels)


def _with_output(result: Any, name: str, value: Any) -> Any:
    """`name` is a path such as `output[2][0]`."""
    root, *positions = name.replace("]", "").split("[")
    if root != "output":
        raise Uncheckable(f"left `{name}` with a wrong shape or dtype")
    if not positions:
        return value
    items, first = list(result), int(positions[0])
    items[first] = _with_output(items[first], "[".join(["output", *positions[1:]]), value)
    return type(result)(items)
