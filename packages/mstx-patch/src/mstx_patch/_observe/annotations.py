"""Ranges and marks of the user's own."""

import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from time import perf_counter_ns as now
from typing import Any, TypeVar, cast, overload

from torch.compiler import is_dynamo_compiling

from .._format import DEFAULT_DOMAIN, event_head
from .._record.dynamo import never_compiled, transparent
from .._record.recorder import Label, local, recorder
from .._record.span import Span

F = TypeVar("F", bound=Callable[..., Any])

MAX_LABELS = 4096
# By message alone, which is the quickest key. A message that is used in two domains is made anew each time.
_labels: dict[str, Label] = {}


def _label(message: str, domain: str, stacklevel: int) -> Label | None:
    """Bad text only warns, as in torch_npu: a job that ran unrecorded must not fail once it is recorded."""
    for role, text in (("message", message), ("domain", domain)):
        if not isinstance(text, str) or not text:
            complaint = f"mstx-patch ignores a range whose {role} is {text!r}: it must be a non-empty str"
            warnings.warn(complaint, stacklevel=stacklevel + 1)
            return None
    if (label := _labels.get(message)) is None or label.domain != domain:
        if len(_labels) >= MAX_LABELS:
            _labels.clear()
        label = _labels[message] = Label(message, domain)
    return label


class Annotation(Span):
    __slots__ = ("_domain", "_message")
    _domain: str
    _message: str

    def _late_label(self) -> Label | None:
        return _label(self._message, self._domain, stacklevel=3)

    def _may_change_thread(self) -> bool:
        return True  # In a generator that another thread resumes.

    @never_compiled
    def __call__(self, function: F) -> F:
        label, stream = self._label, self._stream
        message, domain = (label.message, label.domain) if label else (self._message, self._domain)
        message = message or getattr(function, "__name__", type(function).__name__)

        def call(*args: Any, **kwargs: Any) -> Any:
            with annotate(message, stream, domain):
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            with annotate(message, stream, domain):
                return (yield from function(*args, **kwargs))

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with annotate(message, stream, domain):
                return await function(*args, **kwargs)

        wrapper: Callable[..., Any] = call
        if inspect.iscoroutinefunction(function):
            wrapper = wait
        elif inspect.isgeneratorfunction(function):
            wrapper = generate
        return cast(F, functools.wraps(function)(transparent(wrapper)))


@overload
def annotate(message: str = "", stream: Any = None, domain: str = DEFAULT_DOMAIN) -> Annotation: ...
@overload
def annotate(message: F, /) -> F: ...
@never_compiled
def annotate(message: Any = "", stream: Any = None, domain: str = DEFAULT_DOMAIN) -> Any:
    """A range around a `with` block or, as a decorator, around each call of a function.

    As a decorator, the message defaults to the function's name. With a `torch_npu.npu.Stream`, MSTX times
    the range on that stream too. Nothing is recorded without the patch, nor inside a compiled graph.
    """
    if is_dynamo_compiling():
        # Dynamo can resume inside a nullcontext after a graph break, but not inside a class of ours.
        # Asking only for a str's type keeps it from guarding on the text.
        return message if not isinstance(message, str) and callable(message) else nullcontext()
    annotation = Annotation()
    annotation._stream = stream
    annotation._entered = False
    # A known name needs no checks.
    if type(message) is str and (label := _labels.get(message)) is not None and label.domain == domain:
        annotation._label = label
        return annotation
    if callable(message):
        return annotate("", stream, domain)(message)
    annotation._label, annotation._message, annotation._domain = None, message, domain
    return annotation


@never_compiled
def mark(message: str, stream: Any = None, domain: str = DEFAULT_DOMAIN) -> None:
    """Record an instant."""
    if is_dynamo_compiling() or not recorder.on:
        return
    if label := _label(message, domain, stacklevel=2):
        recorder.sinks.mark(label.message, stream, label.domain)
        recorder.emit(event_head("i", label.message, label.category, s="t"), local.thread.track, now(), 0)


@never_compiled
def range_start(message: str, stream: Any = None, domain: str = DEFAULT_DOMAIN) -> int:
    """Open a range that any thread may end. Returns its id, or 0 if nothing is being recorded."""
    if is_dynamo_compiling() or not recorder.on:
        return 0
    label = _label(message, domain, stacklevel=2)
    return recorder.start_range(label, stream) if label else 0


@never_compiled
def range_end(range_id: int, domain: str = DEFAULT_DOMAIN) -> None:
    """End a range, in the domain that it started in whatever `domain` says. An id not open is ignored."""
    if is_dynamo_compiling():
        return
    if isinstance(range_id, int):
        recorder.end_range(range_id)
    else:
        warnings.warn(
            f"mstx-patch ignores range_end({range_id!r}): pass the id from range_start", stacklevel=2
        )
