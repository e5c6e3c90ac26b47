"""Timing torch.compile, with the reason for each recompile."""

import re
from collections.abc import Callable
from typing import Any

from .._format import COMPILE, DEFAULT_DOMAIN, PHASE, event_head
from .._record.memory import memory
from .._record.recorder import MAX_NAME_LENGTH, Label, local
from .._record.span import Span, span_of
from .groups import COMPILES
from .intercept import Args, Keywords, Patches, Probe

# Compilers trace models, run backward passes on fake tensors and save their caches. None of it is the job's.
_EVERYTHING = -1


class Compiles:
    def __init__(
        self, patches: Patches, starting: Callable[[], object], resuming: Callable[[], object]
    ) -> None:
        """`starting` is called before each frame is compiled, and `resuming` before a backward graph is."""
        self._patches = patches
        self._starting, self._resuming = starting, resuming
        # Dynamo compiles one frame at a time.
        self._frame: tuple[Label, dict[str, Any]] | None = None
        self._late = span_of(Label(COMPILE, DEFAULT_DOMAIN, PHASE))

    def attach(self, convert_frame: Any) -> None:
        observe = self._patches.observe
        frame = Probe(self._late, COMPILES, hides=_EVERYTHING, before=self._compiling, cleanup=self._compiled)
        observe(convert_frame, "_compile", frame)
        observe(convert_frame, "get_and_maybe_log_recompilation_reasons", Probe(after=self._explained))

    def attach_to_callbacks(self, callback: Any) -> None:
        """For a backward graph, which is compiled when it first runs. Registered callbacks would not outlast
        `torch.compiler.reset()`."""
        handler = callback.CompilationCallbackHandler
        self._patches.observe(handler, "run_start_callbacks", Probe(after=self._late_start))
        self._patches.observe(handler, "run_end_callbacks", Probe(after=self._late_end))

    def _compiling(self, args: Args, _: Keywords) -> Span:
        self._starting()
        memory.look_closely()
        code = args[0]
        details = {"function": code.co_name, "file": code.co_filename, "line": code.co_firstlineno}
        label = Label(COMPILE, DEFAULT_DOMAIN, PHASE, details)
        self._frame = label, details
        return span_of(label)

    def _explained(self, _args: Args, reasons: list[str]) -> None:
        if self._frame is not None:
            label, details = self._frame
            reason = _plain(reasons[0]) if reasons else "unknown"
            label.head = event_head("X", COMPILE, PHASE, args=details | {"reason": reason})

    def _compiled(self) -> None:
        self._frame = None

    def _late_start(self, *_: object) -> None:
        if not local.thread.inside & COMPILES:
            self._resuming()
            self._late.__enter__()

    def _late_end(self, *_: object) -> None:
        if not local.thread.inside & COMPILES:
            self._late.__exit__(None, None, None)


def _plain(reason: str) -> str:
    """The failed guard, without the compile's number before it and the stack after it."""
    guard = re.sub(r"^\S*\d+/\d+\S*: ", "", reason.strip()).partition("\n")[0]
    return re.split(r"\s+# ", guard)[0][:MAX_NAME_LENGTH]
