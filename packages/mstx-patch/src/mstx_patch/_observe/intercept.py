"""Observing calls of other people's functions, with an undo.

A plain function is changed in place: it gets code that calls our observer, which calls a copy of the
original. So it is seen however it was imported or captured (`from torch import save`, the `step` that an
LR scheduler keeps), it keeps its identity (`P2POp` and Dynamo compare collectives by it), and other tools
may wrap and unwrap it in any order.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any, Protocol

from torch.compiler import is_dynamo_compiling

from .._faults import contained, report
from .._format import DEFAULT_DOMAIN, PHASE
from .._record.device import device_clock
from .._record.dynamo import never_compiled, transparent
from .._record.memory import memory
from .._record.recorder import Label, local, recorder
from .._record.span import Span, span_of

Args = Sequence[Any]
Keywords = dict[str, Any]


class Block(Protocol):
    """A span, or something that stands in for one."""

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: object, traceback: object, /) -> object: ...


_MISSING = object()
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_serial = itertools.count()


@dataclass(slots=True)
class Probe:
    """What to do around a call. The usual case needs no callback, which keeps a step's cost low."""

    span: Span | None = None
    # Sets of bits from `groups`. While this call runs, no call whose `group` is in either set is observed.
    group: int = 0
    hides: int = 0
    # Gets the arguments, and may change them. It may answer with another span, or False to have none.
    before: Callable[[list[Any], Keywords], Block | bool | None] | None = None
    # Gets the result while the span is still open.
    result: Callable[[Any], object] | None = None
    # Runs however the call ends, even if `before` was cut short.
    cleanup: Callable[[], object] | None = None
    # Gets the arguments and the result of a call that returned. Any answer but None replaces the result.
    after: Callable[[Args, Any], Any] | None = None
    # Which calls may skip `before` and `cleanup` on the thread in `recorder.routine`: True for all of them,
    # or the id of an object, for the calls that have it as their only argument. A step runs our code with
    # cold caches, so each function that is skipped saves it some microseconds.
    routine: int | bool = False


def timed(name: str, group: int, category: str = PHASE, **more: Any) -> Probe:
    return Probe(span_of(Label(name, DEFAULT_DOMAIN, category)), group, **more)


@never_compiled
def _tell(callback: Callable[..., Any], *args: Any) -> Any:
    try:
        return callback(*args)
    except Exception as error:
        report(f"run {callback.__qualname__}", error)
        return None


@never_compiled
def _take_readings() -> None:
    """At either end of a phase, in the steps that get them."""
    if device_clock.timing:
        device_clock.mark()
    if memory.wanted:
        memory.read_peak()


def is_callback(frame: FrameType) -> bool:
    """Whether the frame does a probe's own work, and not the observed function's."""
    return frame.f_back is not None and frame.f_back.f_code is _tell.__code__


class Observed:
    """`function`, with a probe around it."""

    def __init__(self, function: Callable[..., Any], probe: Probe) -> None:
        self.function = function
        self.probe = probe

    @transparent
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.function(*args, **kwargs)
        probe, thread = self.probe, local.thread
        outer = thread.inside
        if outer & probe.group:
            return self.function(*args, **kwargs)
        span: Block | None = probe.span
        arguments: Args = args
        routine = recorder.routine is thread and (
            probe.routine is True or (len(args) == 1 and id(args[0]) == probe.routine and not kwargs)
        )
        try:
            thread.inside = outer | probe.group | probe.hides
            if not routine and probe.before is not None:
                span, arguments = None, [*args]
                answer = _tell(probe.before, arguments, kwargs)
                span = probe.span if answer is None or answer is True else answer or None
            if span is not None:
                if not routine and (memory.wanted or device_clock.timing):
                    _take_readings()
                span.__enter__()
            result = self.function(*arguments, **kwargs)
            if probe.result is not None:
                _tell(probe.result, result)
        finally:
            thread.inside = outer  # First, as Ctrl-C may land in any call.
            try:
                if not routine and probe.cleanup is not None:
                    _tell(probe.cleanup)
                if not routine and span is not None and (memory.wanted or device_clock.timing):
                    _take_readings()
            finally:
                if span is not None:
                    span.__exit__(None, None, None)
        if probe.after is None or (replacement := _tell(probe.after, arguments, result)) is None:
            return result
        return replacement

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle sends a script's classes by value. They arrive as they were without us.
        return SimpleNamespace, (), {"call": self.function}


class Patches:
    """A set of changes that are undone together. Each undo leaves alone what another tool has put on top."""

    def __init__(self) -> None:
        self._undos: list[Callable[[], object]] = []
        self._observed: set[Callable[..., Any]] = set()
        self._undone = False

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undos.append(undo)

    def undo(self) -> None:
        self._undone = True
        while self._undos:
            with contained("undo one of its patches"):
                self._undos.pop()()

    def replace(self, owner: Any, name: str, value: Any) -> None:
        previous = vars(owner).get(name, _MISSING)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return
            if previous is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)

        setattr(owner, name, value)
        self.on_undo(undo)

    def observe(
        self, owner: Any, name: str, probe: Probe, *, down_to: Callable[[Any], bool] = callable
    ) -> None:
        """Put `probe` around `owner.name`, on the innermost of its layers that satisfies `down_to`."""
        outermost = inspect.getattr_static(owner, name, None)
        if self._undone or not callable(outermost):
            return

        def is_innermost(layer: Any) -> bool:
            return not down_to(layer.__wrapped__)

        with contained(f"observe {name}"):
            function = inspect.unwrap(outermost, stop=is_innermost)
            if function in self._observed or outermost in self._observed:
                return
            if type(function) is FunctionType and not function.__code__.co_flags & _SUSPENDS:
                observed = self._observe_in_place(function, probe)
            elif isinstance(outermost, FunctionType) or not isinstance(owner, type):
                observed = Observed(outermost, probe)
                function = _as_function(observed)
                self.replace(owner, name, function)
            else:
                return  # A descriptor that we could not bind as it binds itself.
            self._observed.add(function)
            self.on_undo(lambda: setattr(observed, "probe", Probe()))

    def _observe_in_place(self, function: FunctionType, probe: Probe) -> Observed:
        code, namespace = function.__code__, function.__globals__
        copy = FunctionType(code, namespace, function.__name__, function.__defaults__, function.__closure__)
        copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
        global_name = f"_mstx_patch_{next(_serial)}"
        forwarding = _forwarding_code(code, f"{global_name}.call")

        def undo() -> None:
            if function.__code__ is forwarding:
                function.__code__ = code
                # A thread that has just entered the function has yet to look the name up.
                if all(frame.f_code is not forwarding for frame in sys._current_frames().values()):
                    del namespace[global_name]

        observed = namespace[global_name] = Observed(copy, probe)
        function.__code__ = forwarding
        transparent(function)
        self.on_undo(undo)
        return observed


def _as_function(observed: Observed) -> Callable[..., Any]:
    @functools.wraps(observed.function)
    @transparent
    def forward(*args: Any, **kwargs: Any) -> Any:
        return observed.call(*args, **kwargs)

    return forward


def _forwarding_code(code: CodeType, target: str) -> CodeType:
    """Code that can stand in for `code`, and passes its arguments to `target`, a global expression.

    It has the same parameters, free variables and place in the source, which is what `inspect` reads and
    what Dynamo goes by when it decides whether to trace a function.
    """
    names, rest, keywords = inspect.getargs(code)
    positional, keyword_only = names[: code.co_argcount], names[code.co_argcount :]
    parameters, arguments = list(positional), list(positional)
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    if rest or keyword_only:
        parameters += [f"*{rest or ''}", *keyword_only]
        arguments += [f"*{rest}"] * bool(rest) + [f"{name}={name}" for name in keyword_only]
    if keywords:
        parameters.append(f"**{keywords}")
        arguments.append(f"**{keywords}")
    free = ", ".join(code.co_freevars)
    source = (
        f"def enclosing({free}):\n"
        f"  def forward({', '.join(parameters)}): return {target}({', '.join(arguments)}); ({free})\n"
        f"  return forward"
    )
    scope: dict[str, Any] = {}
    exec(compile(source, code.co_filename, "exec"), scope)
    forwarding: CodeType = scope["enclosing"](*code.co_freevars).__code__
    identity: dict[str, Any] = {"co_name": code.co_name, "co_firstlineno": code.co_firstlineno}
    if sys.version_info >= (3, 11):
        identity["co_qualname"] = code.co_qualname
    return forwarding.replace(**identity)
