"""The dispatch mode: it runs each op as the user asked, and gathers the evidence around it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from functools import partial
from types import TracebackType
from typing import Any, ClassVar, TypeVar

import torch
from torch._C import DispatchKey
from torch.utils import _python_dispatch as modes

from .._config import Config
from .._console import first_line, say
from .._judge.expectation import Expectation
from .._judge.reference import find_reference
from .._ops.facts import Op, describe, has_kernel
from .._ops.names import is_named
from .._records import TRACED
from . import processes
from .compiled import CompiledWork
from .evidence import Evidence, LiveCall, Uncheckable, capture_inputs, capture_outputs
from .fallback import Fallback
from .modules import AFTER_MODULES, BEFORE_MODULES, without_hook_warning
from .selection import Selection
from .sites import Locator, Site, is_outermost_module
from .steps import Steps
from .threads import surrounding_new_threads

_Self = TypeVar("_Self", bound="CheckingMode")

INTERNAL_ERROR = "hit an error in online-dispatch"
# torch_npu has kernels of its own for these composite ops, which call other ops and rely on their autograd.
_NEEDING_AUTOGRAD = ("adaptive_avg_pool2d", "batch_norm", "log_softmax", "nll_loss", "to")
_set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded
_CONJUGATE, _NEGATIVE = DispatchKey.Conjugate, DispatchKey.Negative
_NO_LOCK = contextlib.nullcontext()
_open_modes: list["CheckingMode"] = []


class CheckingMode(modes.TorchDispatchMode):
    """Subclasses decide what becomes of the evidence."""

    supports_higher_order_operators = True

    _keeps_evidence = False
    _imports: ClassVar[list[str]] = []
    """Modules that the job's processes are to import first."""

    def __init__(
        self, selection: Selection, config: Config, max_op_bytes: float, fallback: Fallback | None = None
    ) -> None:
        super().__init__()
        self._selection = selection
        self._config = config
        self._max_op_bytes = max_op_bytes
        self._fallback = fallback
        self._adjust_autograd = (*_NEEDING_AUTOGRAD, *config.adjust_autograd)
        self._step = 0
        self._steps = Steps(self._go_to_step)
        self._counts_steps = True
        self._is_checking = False
        self._is_open = False
        self._pending_error: BaseException | None = None
        self._invitation: processes.Invitation | None = None
        # The job may have threads, and each device runs backward on one of its own.
        self._lock = threading.RLock()

    def _examine(self, evidence: Evidence, site: Site, live: LiveCall) -> Expectation | None:
        """Returns what was expected, if the job is to go on with that."""
        raise NotImplementedError

    def _module_returned(self, result: Any) -> None:
        pass

    def _step_ended(self) -> None:
        pass

    def _invitation_settings(self) -> dict[str, Any] | None:
        """What the processes that the job starts need to do the same, if they are to."""
        return None

    def _skip(self, op: str, reason: str, detail: str = "") -> None:
        raise NotImplementedError

    def _open(self) -> None:
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would silently run eagerly, which is not the user's run."""
        return True

    def __enter__(self: _Self) -> _Self:
        if self._is_open:
            raise RuntimeError("this checker is already active; make another one to nest them")
        self._open()
        self._is_open = True
        self._owner = (os.getpid(), threading.get_ident())
        self._locator = Locator()
        self._modes_beneath = modes._get_current_dispatch_mode_stack()
        self._compiled = CompiledWork(lambda: self._is_checking)
        self._patches = contextlib.ExitStack()
        for patch in self._wanted_patches():
            self._patches.enter_context(patch)
        self._invite_processes()
        _open_modes.append(self)
        self._go_to_step(self._step)
        return self

    def _wanted_patches(self) -> Iterator[contextlib.AbstractContextManager[None]]:
        if self._fallback:
            yield self._fallback.kernels()
        if self._counts_steps:
            yield from (self._steps.watching(), self._compiled.watching(), without_hook_warning())
        if self._counts_steps or (self._fallback and self._fallback.needs_mode):
            yield from (surrounding_new_threads(self._on_new_thread), _seeing_higher_order_ops(type(self)))

    def _invite_processes(self) -> None:
        try:
            if settings := self._invitation_settings():
                self._invitation = processes.Invitation(settings | {"imports": self._imports})
        except OSError as error:
            say(f"online-dispatch: processes that the job starts will not be checked: {error}")

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        was_open = self._is_open
        self._stand_down()
        if was_open:  # Not in a forked child, which must leave its parent's files alone.
            if self._invitation:
                self._invitation.withdraw()
            with self._lock:
                self._close()
        if error is None:
            self._raise_pending_error()

    def _stand_down(self) -> None:
        self._is_open = self._is_checking = False
        if self in _open_modes:
            _open_modes.remove(self)
        BEFORE_MODULES.switch(self._before_module, False)
        AFTER_MODULES.switch(self._after_module, False)
        self._patches.close()
        self._move(onto_stack=False)

    @contextlib.contextmanager
    def _on_new_thread(self) -> Iterator[None]:
        modes._push_mode(self)
        try:
            yield
        finally:
            self._move(onto_stack=False)

    def _before_module(self, module: torch.nn.Module) -> None:
        if is_outermost_module() and not torch.compiler.is_compiling():
            self._steps.before_outermost_call(module)

    def _after_module(self, module: torch.nn.Module, result: Any) -> None:
        with Aside(self, "a module's output") as other_modes:
            if self._is_checking and not any(mode.is_infra_mode() for mode in other_modes):
                self._module_returned(result)

    def _has_step(self, step: int) -> bool:
        return self._selection.has_step(step)

    def _go_to_step(self, step: int) -> None:
        has_moved, self._step = step != self._step, step
        if not self._is_open:
            return
        if has_moved:
            with Aside(self, "a step's end"):
                self._step_ended()
            if self._invitation:
                self._invitation.announce(step)
        self._is_checking = self._has_step(step)
        BEFORE_MODULES.switch(self._before_module, self._counts_steps and self._steps.counts_calls)
        AFTER_MODULES.switch(self._after_module, self._is_checking)
        # Even an idle mode costs a Python call for each op, so it leaves the stack. The stack belongs to
        # one thread, and autograd restores it after backward.
        if self._on_own_thread() and torch._C._current_graph_task_id() == -1:
            self._move(onto_stack=self._is_checking or bool(self._fallback and self._fallback.needs_mode))

    def _on_own_thread(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def _move(self, *, onto_stack: bool) -> None:
        """Leave the mode stack, or take our old place in it, below the modes that were entered later."""
        if self._owner[1] == threading.get_ident():
            self._compiled.expect_mode(onto_stack)
        stack = modes._get_current_dispatch_mode_stack()
        if (self in stack) == onto_stack:
            return
        above = []
        for mode in reversed(stack):
            if onto_stack and (mode in self._modes_beneath or mode.is_infra_mode()):
                break
            modes._pop_mode()
            if mode is self:
                break
            above.append(mode)
        for mode in [self] * onto_stack + above[::-1]:
            modes._push_mode(mode)

    def _stop(self, error: BaseException) -> None:
        """Check no more, and raise the error from the user's code."""
        self._pending_error = error
        self._selection = Selection(steps=())
        self._is_checking = False

    def _raise_pending_error(self) -> None:
        error, self._pending_error = self._pending_error, None
        if error is not None:
            raise error

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Only newer versions of torch do that for us, so it is done below."""
        return False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_checking = self._is_checking
        if not isinstance(func, torch._ops.OpOverload):
            if is_checking:
                self._skip(f"higher_order.{func.name()}", "is a higher-order op, whose body is not seen")
            return func(*args, **kwargs)
        if types and any(map(modes.is_traceable_wrapper_subclass_type, types)):
            # DTensor and its kin turn this into ops on plain tensors, which come back here.
            return NotImplemented
        op = describe(func)
        # Under any mode these are off, so a kernel that calls conj(), as pinv does, would get wrong results.
        _set_excluded(_CONJUGATE, False)
        _set_excluded(_NEGATIVE, False)
        # __torch_function__ has had its turn.
        with torch._C.DisableTorchFunction():
            if not (is_checking or self._fallback):
                result = self._call(op, args, kwargs)
            elif op.is_composite and not types and _would_decompose(op, args, kwargs):
                result = self._decompose(op, args, kwargs)
            elif self._fallback:
                result = self._call_with_fallback(self._fallback, op, args, kwargs)
            else:
                result = self._check(op, args, kwargs)
        # An exception on a device's backward thread can abort the process, so it waits for the main one.
        if self._pending_error is not None and self._on_own_thread():
            self._raise_pending_error()
        return result

    def _decompose(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under inference_mode composite ops arrive whole. Their parts say more, and may be random."""
        modes._push_mode(self)
        try:
            return op.function._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            modes._pop_mode()

    def _call(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._needs_autograd(op, args):
            with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False):
                return op.function(*args, **kwargs)
        return op.function(*args, **kwargs)

    def _needs_autograd(self, op: Op, args: tuple[Any, ...]) -> bool:
        """A mode runs with autograd off, which would cut the graph inside a kernel that relies on it."""
        return (
            (op.is_composite or bool(self._config.adjust_autograd))
            and torch.is_grad_enabled()
            and any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
            and any(is_named(op.name, name) for name in self._adjust_autograd)
            and not has_kernel(op.function, "Autograd")
        )

    def _call_with_fallback(
        self, fallback: Fallback, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not self._is_checking:
            return self._call_unchecked(op, args, kwargs)
        with fallback.looking_after():
            return self._check(op, args, kwargs)

    def _call_unchecked(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._fallback and self._is_open and self._fallback.covers(op):
            return self._fallback.run(op, args, kwargs, partial(self._call, op, args, kwargs))
        return self._call(op, args, kwargs)

    def _check(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        evidence = expected = None
        with Aside(self, op.name) as other_modes:
            if site := self._select(op, other_modes):
                arguments = op.bind(args, kwargs)
                live = LiveCall(arguments, op.tensors(arguments))
                evidence = capture_inputs(op, arguments, live.tensors, len(args), self._max_op_bytes)
        # A reference on another thread may have borrowed the random generator.
        with self._lock if op.is_random else _NO_LOCK:
            if not (evidence and site):
                return self._call_unchecked(op, args, kwargs)
            live.result = self._call(op, args, kwargs)
        with Aside(self, op.name):
            capture_outputs(evidence, live, self._max_op_bytes, is_kept=self._keeps_evidence)
            if self._is_open:
                expected = self._examine(evidence, site, live)
        if self._fallback and (expected or self._fallback.covers(op)):
            with self._lock:
                self._fallback.replace(live, evidence, expected)
        if not self._keeps_evidence:
            evidence.outputs.clear()  # Autograd copies a gradient that anything else still refers to.
        return live.result

    def _select(self, op: Op, other_modes: list[modes.TorchDispatchMode]) -> Site | None:
        """The call's site, if it is to be checked."""
        selection = self._selection
        self._compiled.seen.calls += op.is_computing
        if op.skip_reason:
            reason = op.skip_reason
        elif other_modes and any(mode.is_infra_mode() for mode in other_modes):
            reason = TRACED
        elif not selection.has_op(op.name):
            reason = "is filtered out"
        elif find_reference(op) is None:
            reason = "is a custom op with no reference; see register_reference"
        elif selection.is_sampled() and selection.has_module((site := self._locator.locate()).module):
            return site
        else:
            reason = "is filtered out"
        self._locator.note_autograd_node()
        self._skip(op.name, reason)
        return None


class Aside:
    """Our own work: hidden from the other modes, and never the cause of an exception in the user's code."""

    def __init__(self, mode: CheckingMode, subject: str) -> None:
        self._mode = mode
        self._subject = subject

    def __enter__(self) -> list[modes.TorchDispatchMode]:
        self._mode._lock.acquire()
        self._others = []
        while torch._C._len_torch_dispatch_stack():
            self._others.append(modes._pop_mode())
        return self._others

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        try:
            if isinstance(error, Uncheckable):
                self._mode._skip(self._subject, error.reason, error.detail)
            elif isinstance(error, Exception):
                self._mode._skip(
                    self._subject, INTERNAL_ERROR, f"{type(error).__name__}: {first_line(error)}"
                )
        finally:
            while self._others:
                modes._push_mode(self._others.pop())
            self._mode._lock.release()
        return isinstance(error, Exception)


def _after_fork() -> None:
    """The child has copies of our modes, whose files are its parent's. It gets a checker of its own."""
    inherited = _open_modes.copy()
    for mode in inherited[::-1]:
        mode._lock, mode._pending_error = threading.RLock(), None
        mode._stand_down()
    if inherited and processes.VARIABLE in os.environ:
        from .._children import join_parent

        # The references have used OpenMP, whose threads are gone: a parallel op would wait for them for ever.
        torch.set_num_threads(1)
        join_parent()


os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def _seeing_higher_order_ops(kind: type[CheckingMode]) -> Iterator[None]:
    """Before torch 2.8, a higher-order op raises under a mode for which it has no rule."""
    is_needed = not hasattr(modes.TorchDispatchMode, "supports_higher_order_operators")
    ops = [
        op for op in torch._ops._higher_order_ops.values() if is_needed and kind not in op.python_key_table
    ]
    for op in ops:
        op.py_impl(kind)(lambda mode, *args, _op=op, **kwargs: mode.__torch_dispatch__(_op, (), args, kwargs))
    try:
        yield
    finally:
        for op in ops:
            del op.python_key_table[kind]


def _would_decompose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the dispatcher would run the composite kernel, for want of one made for these tensors."""
    tensors = op.tensors(op.bind(args, kwargs)).values()
    if op.namespace != "aten" or any(item.layout != torch.strided or item.is_nested for item in tensors):
        return False
    keys = {torch._C._dispatch_key_for_device(tensor.device.type) for tensor in tensors}
    keys |= {"CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}
    return not any(has_kernel(op.function, key) for key in keys)
