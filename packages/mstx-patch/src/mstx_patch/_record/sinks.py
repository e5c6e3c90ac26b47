"""The tools that must hear of a range as it happens: MSTX, NVTX and torch.profiler."""

import functools
import itertools
from typing import Any, Protocol

import torch
from torch.autograd import profiler

from .._faults import report
from .._format import DEFAULT_DOMAIN

# MSTX's limits count C strings, so each leaves a byte for the terminator. torch_npu checks neither.
MSTX_MESSAGE_BYTES = 155
MSTX_DOMAIN_BYTES = 254


class Sink(Protocol):
    name: str

    def start(self, message: str, stream: Any, domain: str) -> Any: ...

    def end(self, handle: Any, domain: str) -> None: ...

    def mark(self, message: str, stream: Any, domain: str) -> None: ...


def _c_text(text: str) -> str:
    return text.replace("\0", " ").encode(errors="replace").decode()


def _with_domain(message: str, domain: str) -> str:
    return _c_text(message if domain == DEFAULT_DOMAIN else f"{domain}/{message}")


@functools.lru_cache(maxsize=1024)
def _cut(text: str, size: int) -> str:
    """Nothing else is changed: `mstx_domain_include` matches a domain's name exactly."""
    return _c_text(text).encode()[:size].decode(errors="ignore")


class Mstx:
    name = "MSTX"

    def __init__(self, npu: Any) -> None:
        self._npu, self._mstx = npu, npu.mstx

    def start(self, message: str, stream: Any, domain: str) -> Any:
        return self._function("range_start")(*self._arguments(message, stream, domain))

    def end(self, handle: Any, domain: str) -> None:
        if handle:  # It is 0 or None when nothing was collecting.
            self._function("range_end")(handle, _cut(domain, MSTX_DOMAIN_BYTES))

    def mark(self, message: str, stream: Any, domain: str) -> None:
        self._function("mark")(*self._arguments(message, stream, domain))

    def _function(self, name: str) -> Any:
        # torch_npu's wrapper logs and drops every exception, even that of a signal handler.
        function = getattr(self._mstx, name)
        return getattr(function, "__wrapped__", function)

    def _arguments(self, message: str, stream: Any, domain: str) -> tuple[str, Any, str]:
        # torch_npu drops a range on any stream but one of its own class, and torch.accelerator's are not.
        if isinstance(stream, torch.Stream) and not isinstance(stream, self._npu.Stream):
            place = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
            stream = self._npu.Stream(**place) if stream.device.type == "npu" else None
        return _cut(message, MSTX_MESSAGE_BYTES), stream, _cut(domain, MSTX_DOMAIN_BYTES)


class Nvtx:
    name = "NVTX"

    def start(self, message: str, stream: Any, domain: str) -> Any:
        return torch.cuda.nvtx.range_start(_with_domain(message, domain))

    def end(self, handle: Any, domain: str) -> None:
        torch.cuda.nvtx.range_end(handle)

    def mark(self, message: str, stream: Any, domain: str) -> None:
        torch.cuda.nvtx.mark(_with_domain(message, domain))


class Profiler:
    name = "torch.profiler"

    def __init__(self) -> None:
        # torch_npu's profiler takes the same records as torch's, but does not set torch's flag.
        self.on_npu = False
        # Either profiler is taken from the start of its warm-up, when it takes no records yet.
        self.is_prepared = False
        self._handles = itertools.count()
        self._records: dict[int, Any] = {}

    def start(self, message: str, stream: Any, domain: str) -> Any:
        if not (profiler._is_profiler_enabled or self.on_npu):
            return None
        # Unlike record_function, this is no operator: no tracer or dispatch mode can see it.
        record = torch._C._autograd._record_function_with_args_enter(_with_domain(message, domain))
        handle = next(self._handles)
        self._records[handle] = record
        return handle

    def end(self, handle: Any, domain: str) -> None:
        if (record := self._records.pop(handle, None)) is not None:
            torch._C._autograd._record_function_with_args_exit(record)

    def mark(self, message: str, stream: Any, domain: str) -> None:
        self.end(self.start(message, stream, domain), domain)

    def end_all(self) -> None:
        """Call before the profiler stops: a range ended in its next cycle would write to freed memory."""
        for handle in reversed(list(self._records)):
            self.end(handle, DEFAULT_DOMAIN)


def accelerator_in_use() -> Any:
    """torch.npu, torch.cuda or the like, if the job has initialised it. Asking initialises nothing."""
    device = torch.accelerator.current_accelerator()
    module = None if device is None else torch.get_device_module(device)
    return module if getattr(module, "is_initialized", bool)() else None


def is_capturing(device: Any) -> bool:
    """Whether a graph is being captured, which waiting for the device or asking about it would spoil."""
    return bool(getattr(device, "is_current_stream_capturing", bool)())


class DeviceWait:
    """Waits for the device at both ends of a range, so that the host's clock measures the device's work."""

    name = "the device"

    def start(self, message: str, stream: Any, domain: str) -> Any:
        self.wait(stream)
        return stream

    def end(self, handle: Any, domain: str) -> None:
        self.wait(handle)

    def mark(self, message: str, stream: Any, domain: str) -> None:
        self.wait(stream)

    @staticmethod
    def wait(stream: Any = None) -> None:
        device = accelerator_in_use()
        if device and not is_capturing(device):
            (stream if hasattr(stream, "synchronize") else device.current_stream()).synchronize()


Started = list[tuple[Sink, Any]]


class Sinks:
    """All of the tools at once. One that fails is dropped."""

    def __init__(self) -> None:
        self.profiler = Profiler()
        # Kept apart from the profiler, so that one test tells whether anything listens.
        self.attached: tuple[Sink, ...] = ()
        self._broken: set[Sink] = set()

    def start(self, message: str, stream: Any, domain: str, *, without: type | None = None) -> Started:
        started: Started = []
        for sink in self._working():
            if type(sink) is not without:
                try:
                    started.append((sink, sink.start(message, stream, domain)))
                except Exception as error:
                    self._drop(sink, error)
        return started

    def end(self, started: Started, domain: str) -> None:
        for sink, handle in started:
            try:
                sink.end(handle, domain)
            except Exception as error:
                self._drop(sink, error)

    def mark(self, message: str, stream: Any, domain: str) -> None:
        for sink in self._working():
            try:
                sink.mark(message, stream, domain)
            except Exception as error:
                self._drop(sink, error)

    def _working(self) -> list[Sink]:
        return [sink for sink in (*self.attached, self.profiler) if sink not in self._broken]

    def _drop(self, sink: Sink, error: Exception) -> None:
        report(f"reach {sink.name}, and has stopped trying", error)
        self._broken.add(sink)
