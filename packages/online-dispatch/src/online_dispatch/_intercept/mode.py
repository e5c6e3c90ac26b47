"""The dispatch mode: it runs each op as the user asked, and gathers the evidence around it."""

import os
import threading
import weakref
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _python_dispatch as modes

from .._config import Config
from .._console import first_line
from .._judge.reference import find_reference
from .._ops.facts import Op, describe, has_kernel
from .evidence import Evidence, Uncheckable, capture_inputs, capture_outputs
from .selection import Selection, op_matches
from .sites import Locator, Site, in_nested_optimizer_step

_Self = TypeVar("_Self", bound="CheckingMode")

INTERNAL_ERROR = "hit an error in online-dispatch"
# torch_npu has kernels of its own for these composite ops, which call other ops and rely on their autograd.
_NEEDING_AUTOGRAD = ("adaptive_avg_pool2d", "batch_norm", "log_softmax", "nll_loss", "to")
_set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded
_CONJUGATE, _NEGATIVE = DispatchKey.Conjugate, DispatchKey.Negative


class CheckingMode(modes.TorchDispatchMode):
    """Subclasses decide what becomes of the evidence."""

    supports_higher_order_operators = True

    def __init__(self, selection: Selection, config: Config, max_op_bytes: float) -> None:
        super().__init__()
        self._selection = selection
        self._config = config
        self._max_op_bytes = max_op_bytes
        self._adjust_autograd = (*_NEEDING_AUTOGRAD, *config.adjust_autograd)
        self._step = 0
        self._steps_by_hand = 0
        self._stepped_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._is_checking = False
        self._is_open = False
        self._pending_error: BaseException | None = None
        # Each device runs backward on a thread of its own.
        self._lock = threading.RLock()

    def _examine(self, evidence: Evidence, site: Site) -> None:
        raise NotImplementedError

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
        self._hook = register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer_step))
        super().__enter__()
        self._go_to_step(self._step)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_open = self._is_checking = False
        self._hook.remove()
        self._move(onto_stack=False)
        modes._push_mode(self)
        super().__exit__(kind, error, traceback)
        if self._owner[0] == os.getpid():
            self._close()
        if error is None:
            self._raise_pending_error()

    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """With several optimizers, a step ends when the first of them has stepped."""
        if self._steps_by_hand or in_nested_optimizer_step():
            return
        if not self._stepped_optimizers or optimizer in self._stepped_optimizers:
            self._stepped_optimizers.clear()
            self._go_to_step(self._step + 1)
        self._stepped_optimizers.add(optimizer)

    def _go_to_step(self, step: int) -> None:
        self._step = step
        self._is_checking = self._is_open and self._selection.has_step(step)
        # Even an idle mode costs a Python call for each op, so it leaves the stack. The stack belongs to
        # one thread, and autograd restores it after backward.
        if self._is_open and self._on_own_thread() and torch._C._current_graph_task_id() == -1:
            self._move(onto_stack=self._is_checking)

    def _on_own_thread(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def _move(self, *, onto_stack: bool) -> None:
        """Leave the mode stack, or take our old place in it, below the modes that were entered later."""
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

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # A forked data loader inherits the mode, but must not write to our files.
        is_checking = self._is_checking and self._owner[0] == os.getpid()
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
            if not is_checking:
                result = self._call(op, args, kwargs)
            elif op.is_composite and not types and _would_decompose(op, args, kwargs):
                result = self._decompose(op, args, kwargs)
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
            and op_matches(op.name, self._adjust_autograd)
            and not has_kernel(op.function, "Autograd")
        )

    def _check(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        evidence = None
        with Aside(self, op) as other_modes:
            if site := self._select(op, other_modes):
                arguments = op.bind(args, kwargs)
                tensors = op.tensors(arguments)
                evidence = capture_inputs(op, arguments, tensors, len(args), self._max_op_bytes)
        result = self._call(op, args, kwargs)
        if evidence and site:
            with Aside(self, op):
                capture_outputs(evidence, arguments, tensors, result, self._max_op_bytes)
                self._examine(evidence, site)
        return result

    def _select(self, op: Op, other_modes: list[modes.TorchDispatchMode]) -> Site | None:
        """The call's site, if it is to be checked."""
        selection = self._selection
        if op.skip_reason:
            reason = op.skip_reason
        elif other_modes and any(mode.is_infra_mode() for mode in other_modes):
            reason = "ran on fake tensors, or while being traced"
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

    def __init__(self, mode: CheckingMode, op: Op) -> None:
        self._mode = mode
        self._op = op

    def __enter__(self) -> list[modes.TorchDispatchMode]:
        self._mode._lock.acquire()
        self._others = []
        while torch._C._len_torch_dispatch_stack():
            self._others.append(modes._pop_mode())
        return self._others

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        try:
            if isinstance(error, Uncheckable):
                self._mode._skip(self._op.name, error.reason, error.detail)
            elif isinstance(error, Exception):
                self._mode._skip(
                    self._op.name, INTERNAL_ERROR, f"{type(error).__name__}: {first_line(error)}"
                )
        finally:
            while self._others:
                modes._push_mode(self._others.pop())
            self._mode._lock.release()
        return isinstance(error, Exception)


def _would_decompose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the dispatcher would run the composite kernel, for want of one made for these tensors."""
    tensors = op.tensors(op.bind(args, kwargs)).values()
    if op.namespace != "aten" or any(item.layout != torch.strided or item.is_nested for item in tensors):
        return False
    keys = {torch._C._dispatch_key_for_device(tensor.device.type) for tensor in tensors}
    keys |= {"CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}
    return not any(has_kernel(op.function, key) for key in keys)
