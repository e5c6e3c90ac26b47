"""The alarms of a watched run, of all its ranks, as text."""

import shlex
from dataclasses import dataclass

from .._console import counted
from .._records import STAGES, Alarm

_SHOWN = 10


def command_for(alarm: Alarm, program: list[str]) -> str:
    """How to check the alarm's step op by op."""
    if alarm.kept:
        return f"To check that step: online-dispatch run --kept-step {shlex.join([alarm.kept, *program])}"
    return (
        f"The step was not kept. To check it: online-dispatch run --steps {alarm.step} {shlex.join(program)}"
    )


def _earliness(alarm: Alarm) -> tuple[int, int, int, int]:
    stage = STAGES.index(alarm.stage) if alarm.stage in STAGES else len(STAGES)
    return alarm.step, stage, alarm.position, alarm.rank


@dataclass
class WatchSummary:
    program: list[str]
    steps: int
    alarms: list[Alarm]
    processes: int = 0
    """How many that the job started were watched too."""

    def origins(self) -> list[tuple[Alarm, list[int]]]:
        """For each step, the alarm of the rank where it began, and the other ranks that show it."""
        found: dict[tuple[int, str], tuple[Alarm, list[int]]] = {}
        for alarm in sorted(self.alarms, key=_earliness):
            first, others = found.setdefault((alarm.step, alarm.kind), (alarm, []))
            others += [alarm.rank] * (alarm.rank != first.rank)
        return list(found.values())

    def first_stage(self) -> str:
        return min(self.alarms, key=_earliness).stage if self.alarms else ""

    def headline(self) -> str:
        if not (self.steps or self.processes):
            return "NOTHING WAS WATCHED: the job called no torch.nn.Module and stepped no optimizer"
        parts = [counted(self.steps, "step")] * bool(self.steps)
        what = " and ".join(parts + [f"{self.processes:,} of the job's processes"] * bool(self.processes))
        verdict = counted(len(self.origins()), "alarm") if self.alarms else "no NaN and no spike"
        return f"{what} watched: {verdict}"

    def text(self) -> str:
        lines, origins = [f"online-dispatch: {self.headline()}"], self.origins()
        first_nan = next((entry for entry in origins if entry[0].kind == "nan"), None)
        shown = [entry for number, entry in enumerate(origins) if number < _SHOWN or entry is first_nan]
        for alarm, others in shown:
            lines += ["", f"Step {alarm.step}, rank {alarm.rank}: {alarm.reason}.", f"  {alarm.detail}."]
            if others:
                lines.append(
                    f"  It also shows on rank{'s' * (len(others) > 1)} {', '.join(map(str, others))}."
                )
            lines.append(f"  {command_for(alarm, self.program)}")
        return "\n".join(lines + [f"\nand {len(origins) - len(shown):,} more"] * (len(origins) > len(shown)))
