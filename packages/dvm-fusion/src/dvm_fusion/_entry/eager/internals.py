"""The private parts of torch that recording uses. Most are bound here once, since each call counts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

_C: Any = torch._C
_KEYS = _C.DispatchKey

TensorBase = _C.TensorBase
DisableTorchFunction = _C.DisableTorchFunction
# Unlike torch's own context of this name, it takes effect only when entered, and so can be used many times.
DisableTorchDispatch = functools.partial(
    _C._ExcludeDispatchKeyGuard, _C.DispatchKeySet(_KEYS.Python) | _C.DispatchKeySet(_KEYS.PythonTLSSnapshot)
)
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
storage_of: Callable[[torch.Tensor], torch.UntypedStorage] = TensorBase.untyped_storage
empty_on_cpu: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cpu  # skips the dispatcher
# Until the storage gets other memory, C++ code that asks for a plain pointer gets an error instead.
refuse_pointers: Callable[[torch.Tensor], None] = _C._set_throw_on_mutable_data_ptr
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
count_function_modes: Callable[[], int] = _C._len_torch_function_stack
is_autocast_on: Callable[[], bool] = _C._is_any_autocast_enabled
is_flash_attention_on: Callable[[], bool] = _C._get_flash_sdp_enabled
_in_functorch, _in_jit_trace = _C._are_functorch_transforms_active, _C._is_tracing
# What `is_transforming` asks, as functions that run no Python.
TRANSFORMS = _in_functorch, _in_jit_trace, functools.partial(getattr, forward_ad, "_current_level")

_ORDINARY = "ADInplaceOrView AutogradCPU AutocastCPU AutogradPrivateUse1 AutocastPrivateUse1 CPU PrivateUse1"
_ORDINARY_KEYS = 0
for _name in _ORDINARY.split():
    _ORDINARY_KEYS |= _C.DispatchKeySet(_C._parse_dispatch_key(_name)).raw_repr()


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is dense, on the CPU or an NPU, and neither a wrapper nor lazily negated or zero."""
    return not _C._dispatch_keys(tensor).raw_repr() & ~_ORDINARY_KEYS


def is_transforming() -> bool:
    """Whether torch.func, forward-mode AD or torch.jit.trace is at work."""
    return bool(_in_functorch() or forward_ad._current_level >= 0 or _in_jit_trace())


skips_dispatch_modes = functools.partial(_C._dispatch_tls_is_dispatch_key_excluded, _KEYS.Python)


class ModeStack:
    """One of this thread's stacks of modes.

    A mode's own `with` also sets flags for the whole process, which several threads would leave wrong.
    """

    def __init__(self, count: Callable[[], int], push: Callable[[Any], None], pop: Callable[[], Any]) -> None:
        self._count, self.push, self._pop = count, push, pop

    def remove(self, mode: Any) -> int | None:
        """Returns how many modes lay above it, or None if it was not there."""
        above = []
        while (is_found := self._count() > 0) and (top := self._pop()) is not mode:
            above.append(top)
        for other in reversed(above):
            self.push(other)
        return len(above) if is_found else None

    def insert(self, mode: Any, depth: int) -> None:
        for each in [mode, *reversed([self._pop() for _ in range(depth)])] if depth else [mode]:
            self.push(each)

    @contextlib.contextmanager
    def without(self, mode: Any) -> Iterator[None]:
        depth = self.remove(mode)
        try:
            yield
        finally:
            if depth is not None:
                self.insert(mode, depth)


DISPATCH_MODES = ModeStack(
    count_dispatch_modes, _C._push_on_torch_dispatch_stack, lambda: _C._pop_torch_dispatch_stack(None)
)
FUNCTION_MODES = ModeStack(
    count_function_modes, _C._push_on_torch_function_stack, _C._pop_torch_function_stack
)


@contextlib.contextmanager
def below_everything() -> Iterator[None]:
    """Operators reach their kernels at once, whatever modes, autograd and autocast the caller has on."""
    with (
        DisableTorchFunction(),
        DisableTorchDispatch(),
        _C._DisableFuncTorch(),
        _C._DisableAutocast(),
        _C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The C++ function that computes an operator from others, if the CPU has no kernel for it."""
    has = _C._dispatch_has_kernel_for_dispatch_key
    if not has(op.name(), _KEYS.CompositeImplicitAutograd) or has(op.name(), _KEYS.CPU):
        return None
    return lambda *args, **kwargs: op._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


def schema_arguments(op: Any) -> list[Any]:
    return list(op._schema.arguments)


def element_kind(argument: Any) -> str:
    """The kind of a schema's argument, or that of its elements if it is a list or optional."""
    kind = argument.real_type
    while inner := kind.containedTypes():
        kind = inner[0]
    return str(kind.kind())
