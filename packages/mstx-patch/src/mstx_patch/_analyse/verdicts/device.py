"""A device that waits for its host."""

from collections.abc import Iterator

from ..._format import BACKWARD, FORWARD, OPTIMIZER
from ..hotspots import at, hottest_line
from ..owners import DERIVED_FORWARD
from ..recording import Recording
from .verdict import Verdict, amount, verdict, worst

_LAUNCHING = (
    "The host launches work more slowly than the device does it, or waits for results as with .item(). "
    "Try a larger batch, torch.compile or a fused optimizer."
)
_OTHER_WORK = "Try doing that work ahead of time, less often, or on another thread."


def host_bound(recording: Recording) -> Iterator[Verdict]:
    shares = {
        rank: 1 - times.busy_share for rank, times in recording.devices.items() if times.bound == "host"
    }
    if not shares:
        return
    rank = worst(shares)
    idle = recording.devices[rank].idle
    phase = max(idle, key=idle.__getitem__)
    line = hottest_line([row for row in recording.steady_hotspots[rank] if row.phase == phase])
    message = (
        f"Bound by the host: the device has caught up with it for {amount(shares, recording)}, "
        f"mostly in {phase}{at(line)}. "
        + (_LAUNCHING if phase in (FORWARD, DERIVED_FORWARD, BACKWARD, OPTIMIZER) else _OTHER_WORK)
    )
    yield verdict("host_bound", shares, message, phase=phase, line=line and line._asdict())
