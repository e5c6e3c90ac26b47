"""The dispatch mode: it runs each op as the user asked, and gathers the evidence around it."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.utils import _python_dispatch as modes

from .._config import Config
from .._judge.expectation import Expectation
from .._judge.reference import find_reference
from .._ops.arguments import Arguments
from .._ops.evidence import Evidence, LiveCall, capture_inputs, capture_outputs
from .._ops.facts import Op, describe, has_kernel
from .._ops.kinds import COLLECTIVE
from .._ops.names import is_named
from .._records import FILTERED, TRACED
from .attachment import Aside, AttachedMode
from .fallback import Fallback
from .selection import Selection
from .sites import Site

# torch_npu has kernels of its own for these composite ops, which call other ops and rely on their autograd.
_NEEDING_AUTOGRAD = ("adaptive_avg_pool2d", "batch_norm", "log_softmax", "nll_loss", "to")
_set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded
_CONJUGATE, _NEGATIVE = DispatchKey.Conjugate, DispatchKey.Negative
_NO_LOCK = contextlib.nullcontext()


class CheckingMode(AttachedMode):
    """Subclasses decide what becomes of the evidence."""

    _keeps_evidence = _stopped = False

    def __init__(
        self, selection: Selection, config: Config, max_op_bytes: float, fallback: Fallback | None = None
    ) -> None:
        super().__init__(selection, fallback)
        self._config = config
        self._max_op_bytes = max_op_bytes
        self._adjust_autograd = (*_NEEDING_AUTOGRAD, *config.adjust_autograd)

    def _examine(self, evidence: Evidence, site: Site, live: LiveCall) -> Expectation | None:
        """Returns what was expected, if the job is to go on with that."""
        raise NotImplementedError

    def _send(self, op: Op, arguments: Arguments) -> Callable[[Any], None]:
        """Before a collective. Afterwards, what this returns gets its arguments and results."""
        raise NotImplementedError

    def _stop(self, error: BaseException) -> None:
        """Check no more, and raise the error from the user's code."""
        self._pending_error, self._stopped = error, True
        self._selection = Selection(steps=())
        self._is_checking = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Only newer versions of torch do that for us, so it is done below."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # As `torch.compiler.disable` does, at a fraction of its cost.
        dynamo = set_eval_frame(None)
        try:
            return self._dispatch(func, types, args, kwargs or {})
        finally:
            set_eval_frame(dynamo)

    def _dispatch(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
        if op.skip_reason is COLLECTIVE and op.stem != "wait_tensor":
            return self._call_collective(op, args, kwargs)
        if not op.is_computing:
            # Views are a third of all calls, and need no hiding from other modes.
            with self._lock:
                self._locator.note_autograd_node()
                self._skip(op.name, op.skip_reason or "")
            return self._call(op, args, kwargs)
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

    def _call_collective(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        receive = None
        with Aside(self, op.name) as other_modes:
            self._select(op, other_modes)
            if not any(mode.is_infra_mode() for mode in other_modes):
                receive = self._send(op, op.bind(args, kwargs))
        result = self._call(op, args, kwargs)
        if receive:
            with Aside(self, op.name):
                receive((args, kwargs, result))
        return result

    def _select(self, op: Op, other_modes: list[modes.TorchDispatchMode]) -> Site | None:
        """The call's site, if it is to be checked."""
        selection = self._selection
        if op.skip_reason:
            reason = op.skip_reason
        elif other_modes and any(mode.is_infra_mode() for mode in other_modes):
            reason = TRACED
        elif not selection.has_op(op.name):
            reason = FILTERED
        elif find_reference(op) is None:
            reason = "is a custom op with no reference; see register_reference"
        elif selection.is_sampled() and selection.has_module((site := self._locator.locate()).module):
            return site
        else:
            reason = FILTERED
        self._locator.note_autograd_node()
        self._skip(op.name, reason)
        return None


skip_code(CheckingMode.__torch_dispatch__.__code__)


def _would_decompose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the dispatcher would run the composite kernel, for want of one made for these tensors."""
    tensors = op.tensors(op.bind(args, kwargs)).values()
    if op.namespace != "aten" or any(item.layout != torch.strided or item.is_nested for item in tensors):
        return False
    keys = {torch._C._dispatch_key_for_device(tensor.device.type) for tensor in tensors}
    keys |= {"CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}
    return not any(has_kernel(op.function, key) for key in keys)
