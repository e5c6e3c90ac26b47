"""`fuse`, for functions and for modules."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from ..._options import Options
from .caches import Caches
from .internals import count_dispatch_modes, is_transforming
from .recorder import Recorder, Report
from .recording import record
from .watched import this_thread

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

# What recording is taken to cost, and the share of eager's time that fusing is taken to save.
_SECONDS_TO_START, _SECONDS_A_FLUSH, _SECONDS_A_CALL, _SAVED_SHARE = 20e-6, 40e-6, 3e-6, 0.5
_MOST_SECONDS_LOST = 5e-3
_CALLS_BETWEEN_TRIES = 256
_SILENT = Report()


class Fusion:
    """What one call of `fuse` shares among the methods that it wraps."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        self.given = dict(given or {})
        Options.read(self.given)  # a mistake is reported where it was made

    @functools.cached_property
    def caches(self) -> Caches:
        """Made at the first call, because a decorator runs before a script has set its environment."""
        return Caches(Options.read(self.given))


def _elements(args: Any, kwargs: Any) -> int:
    return sum([x.numel() for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)])


class _Account:
    """Tells when a function's tensors are too small for deferring to pay."""

    def __init__(self) -> None:
        self.seconds_lost = 0.0
        self.calls_to_skip = self.most_elements = 0

    def skips(self, args: Any, kwargs: Any) -> bool:
        self.calls_to_skip -= 1
        return _elements(args, kwargs) <= 2 * self.most_elements

    def enter(self, recorder: Recorder, args: Any, kwargs: Any) -> None:
        cost = _SECONDS_TO_START + _SECONDS_A_FLUSH * recorder.flushes + _SECONDS_A_CALL * recorder.calls
        lost = cost - _SAVED_SHARE * recorder.eager_seconds
        self.seconds_lost = min(max(self.seconds_lost + lost, 0), _MOST_SECONDS_LOST)
        if self.seconds_lost == _MOST_SECONDS_LOST and not recorder.caches.plans.must_plan:
            self.calls_to_skip, self.most_elements = _CALLS_BETWEEN_TRIES, _elements(args, kwargs)
        else:
            self.calls_to_skip = 0


def _fused_function(function: Callable[..., Any], fusion: Fusion, wrapped: Any) -> Any:
    """`wrapped` gives the result its name and signature."""
    account = _Account()

    @functools.wraps(wrapped, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_dynamo_compiling()
            or this_thread.modes
            or (account.calls_to_skip > 0 and account.skips(args, kwargs))
            or count_dispatch_modes()  # its owner wants to see each operator run
            or is_transforming()
        ):
            return function(*args, **kwargs)
        result = record(recorder := Recorder(fusion.caches, _SILENT), function, args, kwargs)
        account.enter(recorder, args, kwargs)
        return result

    fused._dvm_fusion = fusion  # type: ignore[attr-defined]
    return fused


def _runs_later(function: Any) -> bool:
    tests = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return any(test(function) for test in tests)


def _with_class(module: torch.nn.Module, kind: type) -> Any:
    """Another object with the very same attributes, so that a change to either shows in both."""
    other: Any = object.__new__(kind)
    object.__setattr__(other, "__dict__", module.__dict__)
    return other


def _fused_module(module: torch.nn.Module, fusion: Fusion) -> Any:
    plain = type(module).__base__ if fusion_of(module) else type(module)
    assert plain
    names = (name for name in dir(plain) if not name.startswith("_") and not hasattr(torch.nn.Module, name))
    methods = {name: inspect.getattr_static(plain, name) for name in ("__call__", "forward", *names)}

    def inherited(name: str) -> Any:
        """It is looked up at each call, since the class may be patched later."""
        return lambda *args, **kwargs: getattr(plain, name)(*args, **kwargs)

    members: dict[str, Any] = {
        name: _fused_function(inherited(name), fusion, method)
        for name, method in methods.items()
        if inspect.isfunction(method) and not _runs_later(method)
    }
    # Libraries save a model's class by its name, and look things up by that.
    members.update({name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")})
    members["__reduce_ex__"] = lambda self, _: (fuse, (_with_class(self, plain), fusion.given))
    return _with_class(module, type(plain)(plain.__name__, (plain,), members))


def fusion_of(function: Any) -> Fusion | None:
    """Of a fused function, a fused module or one of its methods."""
    method = type(function).__call__ if isinstance(function, torch.nn.Module) else function
    return getattr(method, "_dvm_fusion", None)


def fuse(fn_or_module: _Callable | None = None, options: Mapping[str, Any] | None = None) -> _Callable:
    """Defers the operators that a function or a module calls, and runs them as fused kernels.

    The result takes the same arguments, and gives eager's answer. For a module it is a module of the same
    class, with the same parameters, whose every public method is fused. `@fuse` and `@fuse(options=...)`
    work too.
    """
    fused: Any
    if fn_or_module is None:
        fused = functools.partial(fuse, options=options)
    elif isinstance(fn_or_module, torch.nn.Module):
        fused = _fused_module(fn_or_module, Fusion(options))
    elif not callable(fn_or_module):
        raise TypeError(f"fuse takes a function or a module, not {type(fn_or_module).__name__}")
    elif _runs_later(fn_or_module):
        raise TypeError(
            "a generator or a coroutine runs after it has returned: fuse the functions that it calls"
        )
    else:
        fused = _fused_function(fn_or_module, Fusion(options), fn_or_module)
    return fused  # type: ignore[no-any-return]
