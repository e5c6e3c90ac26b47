"""Where in the user's program an op is called: its line, module and phase.

All of it is read from the Python stack, which also shows a `forward` that is called directly.
"""

import bisect
import os
import sys
import threading
import weakref
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from .._records import Frame, Stack

_MAX_STACKS = 1 << 13
_MAX_NODES = 1 << 16
_OURS = os.path.dirname(os.path.dirname(__file__))
HIDDEN = (os.path.dirname(torch.__file__) + os.sep, _OURS + os.sep, "<frozen runpy>")
MODULE_CALL = torch.nn.Module._call_impl.__code__
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
# torch.compile wraps a module, and keeps it in this attribute.
_COMPILED = "_orig_mod"
_OPTIMIZERS = os.path.join(os.path.dirname(torch.__file__), "optim", "")


class Site(NamedTuple):
    module: str
    phase: str
    stack: Stack
    forward_stack: Stack = ()


class _Trace(NamedTuple):
    """What follows from the code positions on the stack alone."""

    stack: Stack
    module_depths: list[int]
    """The frames that may be a module's, outermost first."""
    in_optimizer: bool
    calls_backward: bool
    codes: list[CodeType]
    """Kept alive, because their ids are the key to this."""


class _History(threading.local):
    """Which site made each of a thread's latest autograd nodes."""

    def __init__(self) -> None:
        self.nodes: tuple[list[int], list[Site]] = ([], [])
        self.newest = torch.autograd._get_sequence_nr() - 1


def own_class(module: torch.nn.Module) -> str:
    """Not that of torch.compile's wrapper. A scripted module's table of children has no `get`."""
    return type(module._modules[_COMPILED] if _COMPILED in module._modules else module).__name__  # noqa: SIM401


class ModuleNames:
    """Each module's path: the outermost module's class, then the attributes down to it."""

    def __init__(self) -> None:
        # By id, as a module may define equality. The weak reference drops the entry with the module.
        self._paths: dict[int, tuple[weakref.ref[torch.nn.Module], str]] = {}

    def of(self, identity: int) -> str | None:
        entry = self._paths.get(identity)
        return entry[1] if entry else None

    def name(self, module: torch.nn.Module, parent: torch.nn.Module | None = None) -> str:
        """For a module that this parent has called."""
        if parent is not None and id(module) not in self._paths:
            self.name_tree(parent, self.name(parent))  # It may have been added since.
        if id(module) not in self._paths:
            prefix = "" if parent is None else f"{self.name(parent)}."
            self.name_tree(module, prefix + own_class(module))
        return self._paths[id(module)][1]

    def name_tree(self, root: torch.nn.Module, prefix: str) -> None:
        paths = self._paths
        for path, module in root.named_modules(prefix=prefix):
            key = id(module)
            reference = weakref.ref(module, lambda _, key=key: paths.pop(key, None))  # type: ignore[misc]
            paths[key] = (reference, path.replace(f".{_COMPILED}", ""))


class Locator:
    def __init__(self) -> None:
        self._traces: dict[tuple[int, ...], _Trace] = {}
        self.names = ModuleNames()
        self._history = _History()
        self._forward_nodes = self._history.nodes

    def note_autograd_node(self) -> None:
        """For an op that is not checked: its backward may be."""
        if torch.autograd._get_sequence_nr() - 1 != self._history.newest:
            self.locate()

    def locate(self) -> Site:
        positions: list[int] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            positions += (id(frame.f_code), frame.f_lasti)
            frame = frame.f_back
        key = tuple(positions)
        trace = self._traces.get(key) or self._trace(key, sys._getframe())
        module = self._module_path(trace.module_depths) if trace.module_depths else ""
        node = torch._C._current_autograd_node()
        if node is None:
            site = Site(module, "optimizer" if trace.in_optimizer and not module else "forward", trace.stack)
            self._forward_nodes = self._history.nodes
        else:
            # A device runs backward on a thread of its own, for nodes that the job's thread made.
            origin = _origin(node, self._history.nodes if trace.calls_backward else self._forward_nodes)
            if origin is None or (module and torch.is_grad_enabled()):  # A checkpoint is being recomputed.
                site = Site(module, "backward", trace.stack)
            else:
                site = Site(origin.module, "backward", trace.stack, origin.forward_stack or origin.stack)
        self._remember(site)
        return site

    def _remember(self, site: Site) -> None:
        # Autograd makes an op's node, and numbers it, before the op reaches a dispatch mode.
        history, number = self._history, torch.autograd._get_sequence_nr() - 1
        if number != history.newest:
            history.newest = number
            numbers, sites = history.nodes
            if len(numbers) >= _MAX_NODES:
                del numbers[: _MAX_NODES // 4], sites[: _MAX_NODES // 4]
            numbers.append(number)
            sites.append(site)

    def _trace(self, key: tuple[int, ...], frame: FrameType | None) -> _Trace:
        frames, codes = [], []
        while frame is not None:
            code = frame.f_code
            codes.append(code)
            if not code.co_filename.startswith(HIDDEN):
                frames.append(Frame(code.co_filename, frame.f_lineno or 0, code.co_name))
            frame = frame.f_back
        if len(self._traces) >= _MAX_STACKS:
            self._traces.clear()
        in_optimizer = any(code.co_filename.startswith(_OPTIMIZERS) for code in codes)
        depths = [
            depth
            for depth, (code, caller) in enumerate(zip(codes, [*codes[1:], None], strict=True))
            # People also call `forward` directly.
            if code is MODULE_CALL or (code.co_name == "forward" and caller is not MODULE_CALL)
        ]
        trace = _Trace(tuple(frames[::-1]), depths[::-1], in_optimizer, _RUN_BACKWARD in codes, codes)
        self._traces[key] = trace
        return trace

    def _module_path(self, depths: list[int]) -> str:
        """The outermost module's class, then the attributes down to the innermost: `GPT.blocks.0.mlp`."""
        # Depths count from `locate`, which is one frame up.
        outermost = self.names.of(id(sys._getframe(depths[0] + 1).f_locals.get("self")))
        innermost = self.names.of(id(sys._getframe(depths[-1] + 1).f_locals.get("self")))
        if outermost and innermost:
            return innermost
        parent, path = None, ""
        for depth in depths:
            module = sys._getframe(depth + 1).f_locals.get("self")
            if isinstance(module, torch.nn.Module):
                parent, path = module, self.names.name(module, parent)
        return path


def _origin(node: torch.autograd.graph.Node, nodes: tuple[list[int], list[Site]]) -> Site | None:
    numbers, sites = nodes
    number = node._sequence_nr()
    if node.name().endswith("CopySlices"):
        number -= 1  # Wraps the node of an in-place op on a view, once that op has run.
    position = bisect.bisect_right(numbers, number) - 1
    # Some ops make several nodes. AccumulateGrad has the highest number there is, and no origin.
    return sites[position] if position >= 0 and number - numbers[position] < 4 else None


def is_outermost_module() -> bool:
    """Called from a module's hook: whether the job itself has called that module."""
    calls = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        calls += frame.f_code is MODULE_CALL
        if calls > 1 or (
            frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), torch.nn.Module)
        ):
            return False
        frame = frame.f_back
    return torch._C._current_graph_task_id() == -1  # Or a checkpoint is being recomputed.
