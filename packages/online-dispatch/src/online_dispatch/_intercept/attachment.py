"""A dispatch mode's hold on a job: its place on the mode stack, and the steps, threads and processes."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, ClassVar, TypeVar

import torch
from torch.utils import _python_dispatch as modes

from .._console import first_line, say
from .._graphs.graph import Graph
from .._ops.evidence import Uncheckable
from .._threads import surrounding_new_threads
from . import processes
from .compiled import EagerStance, catching_graphs
from .fallback import Fallback
from .modules import AFTER_MODULES, BEFORE_MODULES, without_hook_warning
from .selection import Selection
from .sites import Locator, is_outermost_module
from .steps import Steps

_Self = TypeVar("_Self", bound="AttachedMode")

INTERNAL_ERROR = "hit an error in online-dispatch"
_open_modes: list["AttachedMode"] = []


class AttachedMode(modes.TorchDispatchMode):
    supports_higher_order_operators = True

    _imports: ClassVar[list[str]] = []
    """Modules that the job's processes are to import first."""

    def __init__(self, selection: Selection, fallback: Fallback | None) -> None:
        super().__init__()
        self._selection = selection
        self._fallback = fallback
        self._step = 0
        self._steps = Steps(self._go_to_step)
        self._counts_steps = True
        self._is_checking = False
        self._is_open = False
        self._pending_error: BaseException | None = None
        self._invitation: processes.Invitation | None = None
        # The job may have threads, and each device runs backward on one of its own.
        self._lock = threading.RLock()

    def _module_returned(self, result: Any) -> None:
        pass

    def _run_graph(self, graph: Graph, compiled: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        return compiled(*inputs)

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
        self._stance = EagerStance()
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
            yield from (self._steps.watching(), catching_graphs(self._run_graph), without_hook_warning())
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
            is_traced = torch._C._get_tracing_state() or any(mode.is_infra_mode() for mode in other_modes)
            if self._is_checking and not is_traced:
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
        BEFORE_MODULES.switch(
            self._before_module, self._counts_steps and self._steps.counts_calls, is_first=True
        )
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
            self._stance.expect_mode(onto_stack)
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

    def _raise_pending_error(self) -> None:
        error, self._pending_error = self._pending_error, None
        if error is not None:
            raise error


class Aside:
    """Our own work: hidden from the other modes, and never the cause of an exception in the user's code."""

    def __init__(self, mode: AttachedMode, subject: str) -> None:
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
    """The child has copies of our modes, whose files are its parent's."""
    for mode in _open_modes[::-1]:
        mode._lock, mode._pending_error = threading.RLock(), None
        mode._stand_down()


os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def _seeing_higher_order_ops(kind: type[AttachedMode]) -> Iterator[None]:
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
