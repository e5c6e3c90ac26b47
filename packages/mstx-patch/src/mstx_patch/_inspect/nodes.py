"""Learning which module and line each node of the backward pass belongs to, and how long it takes.

Autograd's engine runs its nodes in C++, where a sample of the stack sees nothing. So now and then one step is
measured: each node is told the place in the forward pass that made it, and is timed as it runs. A sample that
finds the engine at work is then given to one of those places, in proportion to their times.
"""

import bisect
import itertools
import sys
import threading
from collections import Counter, defaultdict
from time import perf_counter_ns as now
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx import traceback

from .._faults import report
from .._record.dynamo import never_compiled
from .._record.recorder import recorder
from .inspection import Inspection, Turn, golden_sequence
from .names import Names
from .places import Place, Stack, read_stack

FIRST_STEPS = 2
SHORTEST_WAIT_NS = 1_000_000_000
# Measuring a node costs some 50 microseconds, so this wait keeps the cost to a thousandth of the job's time.
WAIT_NS_FOR_A_NODE = 50_000_000
MAX_NODES = 50_000

_NOWHERE = Place(None, None)
# A custom function's name, or None for the engine's own nodes.
_Kind = str | None


class _Origin(list[str]):
    """What torch keeps as a node's `traceback_`, which must be a list of lines."""

    place: Place


class _Timer:
    __slots__ = ("key", "start", "times")

    def __init__(self, key: tuple[_Kind, Place], times: Counter[tuple[_Kind, Place]]) -> None:
        self.key, self.times, self.start = key, times, 0

    @never_compiled
    def before(self, _gradients: object) -> None:
        self.start = now()

    @never_compiled
    def after(self, _inputs: object, _outputs: object) -> None:
        self.times[self.key] += now() - self.start


class BackwardNodes(Inspection):
    action = "find the modules of the backward pass"

    def __init__(self, names: Names) -> None:
        # A device's nodes run on a thread of the engine's.
        self.thread: int | None = None
        self._names = names
        self._measuring = False
        self._steps = self._nodes = 0
        self._origins: dict[Place, _Origin] = {}
        self._hooks: list[Any] = []
        self._times: Counter[tuple[_Kind, Place]] = Counter()
        self._earlier: Counter[tuple[_Kind, Place]] = Counter()
        self._places: dict[_Kind, tuple[list[Place], list[int]]] = {}
        self._draws = golden_sequence()
        # Set while nodes are told their origin: torch's own `format_stack`, and its setting of `check_nan`.
        self._replaced: tuple[Any, bool] | None = None

    def between_steps(self, turn: Turn) -> None:
        if self._measuring:
            self._finish(turn.moment)
        if not turn.trains:
            self.due = turn.moment + SHORTEST_WAIT_NS
        elif turn.recorded and self.due <= turn.moment:
            self._measuring, self._nodes, self._times = True, 0, Counter()
            recorder.routine = None
            self._mark_origins()

    def stop(self) -> None:
        self._stop_marking()
        self._remove_hooks()
        self._times = Counter()
        self._nodes = MAX_NODES

    def _finish(self, moment: int) -> None:
        times, nodes = self._times, self._nodes * bool(self._times)
        self.stop()
        self._measuring, self._origins = False, {}
        self._steps += 1
        if self._steps >= FIRST_STEPS + 2 * (not self._places and not times):
            self.due = moment + max(SHORTEST_WAIT_NS, nodes * WAIT_NS_FOR_A_NODE)
        if not times:
            return
        # The lesser of two measurements leaves out a cold start, and time for which the thread had no core.
        kinds: dict[_Kind, dict[Place, int]] = defaultdict(dict)
        for key, time in times.items():
            kinds[key[0]][key[1]] = min(time, self._earlier.get(key, time))
        self._earlier = times
        self._places = {
            kind: ([*each], [*itertools.accumulate(each.values())]) for kind, each in kinds.items()
        }

    def _mark_origins(self) -> None:
        """In anomaly mode, each new node keeps what `format_stack` returns. With `check_nan` off, and the
        mode itself off during the backward pass, it does nothing else."""
        if self._measuring and self._nodes < MAX_NODES and not torch.is_anomaly_enabled():
            self._replaced = traceback.format_stack, torch.is_anomaly_check_nan_enabled()
            traceback.format_stack = self._origin
            torch.set_anomaly_enabled(True, False)

    def _stop_marking(self) -> None:
        if (replaced := self._replaced) is None:
            return
        # Any other setting is one that the job has made since.
        if torch.is_anomaly_enabled() and not torch.is_anomaly_check_nan_enabled():
            torch.set_anomaly_enabled(False, replaced[1])
        traceback.format_stack, self._replaced = replaced[0], None

    @never_compiled
    def _origin(self) -> list[str]:
        self._nodes += 1
        if self._nodes > MAX_NODES or torch.is_anomaly_check_nan_enabled():
            self._stop_marking()
            return traceback.format_stack() if self._replaced is None else []
        try:
            place = read_stack(sys._getframe().f_back, self._names).place
            if (origin := self._origins.get(place)) is None:
                origin = self._origins[place] = _Origin([f"  {place.line}\n"])
                origin.place = place
        except Exception as error:
            report(self.action, error)
            return []
        return origin

    def backward_begins(self, roots: list[Any]) -> None:
        if self._replaced is None:
            return
        self._stop_marking()
        waiting, seen = list(roots), set(roots)
        if roots:
            self._hooks.append(roots[0].register_prehook(self._note_thread))
        while waiting:
            node = waiting.pop()
            following = {each for each, _ in node.next_functions if each is not None}
            waiting += following - seen
            seen |= following
            if following:  # The others only store a parameter's gradient.
                self._time(node)

    def _time(self, node: Any) -> None:
        line, module = getattr(node.metadata.get("traceback_"), "place", _NOWHERE)
        name = node.name().rpartition("::")[2]
        place = Place(line and line._replace(within=name), module)
        timer = _Timer(
            (type(node).__name__ if isinstance(node, BackwardCFunction) else None, place), self._times
        )
        self._hooks += [node.register_prehook(timer.before), node.register_hook(timer.after)]

    @never_compiled
    def _note_thread(self, _gradients: object) -> None:
        self.thread = threading.get_ident()

    def backward_ended(self) -> None:
        if self._measuring:
            self._remove_hooks()
            self._mark_origins()

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def locate(self, stack: Stack) -> Place:
        """For the sampler: the place that a sample of the backward pass stands for."""
        if not stack.in_node or (measured := self._places.get(stack.node)) is None:
            return stack.place
        places, sums = measured
        drawn = places[bisect.bisect_left(sums, next(self._draws) * sums[-1])]
        if stack.line_in_node:
            return Place(stack.place.line, stack.place.module or drawn.module)
        return Place(drawn.line or stack.place.line, stack.place.module or drawn.module)
