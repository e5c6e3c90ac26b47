"""Running the sampler, and giving each inspection its turn between steps."""

import threading

import torch

from .._faults import contained, report
from .._options import Options
from .._record.job import Job
from .._record.recorder import local
from .device import DeviceSteps
from .flops import Flops
from .inspection import NEVER, Inspection, Turn
from .names import Names
from .nodes import BackwardNodes
from .profiles import Profiles
from .sampler import Sampler

LONGEST_WAIT_NS = 2_000_000_000
REQUEST_WAIT_NS = 1_000_000_000


class Inspector:
    """It does nothing until it is started, which it never is if there is no trace to write to."""

    def __init__(self, options: Options, job: Job) -> None:
        self.names = Names()
        self._options, self._job = options, job
        self._make()

    def _make(self) -> None:
        # The moment from which the end of a step must call `between_steps`.
        self.due = NEVER
        self.nodes = BackwardNodes(self.names)
        self._flops = Flops(self._job)
        self._profiles = Profiles(self._options.directory or "", self._job)
        self._inspections: list[Inspection] = [self._flops, self.nodes, self._profiles]
        if not self._options.sync:
            self._inspections.append(DeviceSteps(self._job))
        self._sampler: Sampler | None = None
        self._next_request = 0
        self._taking_turns = threading.RLock()

    def start(self, turn: Turn) -> None:
        if self._options.directory is None:
            return
        if self._sampler is None:
            self._job.threads = torch.get_num_threads()
            self._sampler = Sampler(self._job, self.names, self.nodes, self._chores)
            self._sampler.start()
        self.between_steps(turn)

    def start_again(self) -> None:
        """What were taken for steps were only a model's calls before training."""
        if self._sampler is not None:
            with contained(self._flops.action):
                self._flops.stop()
            self._flops = self._inspections[0] = Flops(self._job)
            self.due = self.nodes.due = 0

    def follow_this_thread(self) -> None:
        if self._sampler is not None:
            self._sampler.thread = local.thread

    def between_steps(self, turn: Turn) -> None:
        if self._sampler is None:
            return
        with self._taking_turns:  # A server's threads end steps at the same time.
            # OpenMP keeps the number for each thread, so the sampler cannot ask for it.
            self._job.threads = torch.get_num_threads()
            # Our own use of anomaly mode does not check for NaN.
            self._job.detects_anomalies = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
            for each in self._inspections:
                if each.due <= turn.moment:
                    try:
                        each.between_steps(turn)
                    except Exception as error:
                        report(f"{each.action}, and has stopped trying", error)
                        self._stop(each)
            self.due = min(turn.moment + LONGEST_WAIT_NS, *(each.due for each in self._inspections))

    def _chores(self, moment: int) -> None:
        try:
            self._flops.attend()
        except Exception as error:
            report(self._flops.action, error)
        if moment >= self._next_request:
            self._next_request = moment + REQUEST_WAIT_NS
            if self._profiles.look_for_request():
                self.due = 0

    def unusual_step(self, *_: object) -> None:
        """The job has begun to evaluate, so the FLOPs of this step are not those of others."""
        self._flops.abandon_step()

    def compile_begins(self, *_: object) -> None:
        """The compiler must find torch as the job left it."""
        self._flops.abandon_step()
        self.nodes.stop()

    # The job is about to use one of torch's tools that we may be using, and has the right of way.

    def yield_anomaly_mode(self, *_: object) -> None:
        self.nodes.stop()

    def yield_observer(self, *_: object) -> None:
        self._stop(self._flops)

    def yield_profiler(self, *_: object) -> None:
        self._profiles.stop()

    def before_fork(self) -> None:
        """The child would write to the observer's file."""
        self._flops.stop()

    def forget_parent(self) -> None:
        self.nodes.stop()
        self._job.profile = None
        self._make()

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.stop()
        for each in self._inspections:
            self._stop(each)
        self._sampler, self.due = None, NEVER

    @staticmethod
    def _stop(inspection: Inspection) -> None:
        with contained(inspection.action):
            inspection.stop()
        inspection.due = NEVER
