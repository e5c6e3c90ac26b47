"""The CPU quota of the process's container. The runtime reads the affinity mask itself."""

import contextlib
import functools
import math
from pathlib import Path, PurePosixPath

NO_QUOTA = 1 << 30


@functools.cache
def cpu_quota(groups: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that the process may keep busy, rounded up: the least that any of its cgroups allows."""
    quotas = [NO_QUOTA]
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 of cgroups names no controller. A container may see its own group at the top of the mount.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (own := PurePosixPath(path.lstrip("/")), *own.parents):
            with contextlib.suppress(OSError, ValueError):  # it has no such file, or its quota is "max"
                text = " ".join((mount / controllers / group / name).read_text() for name in files)
                quota, period = map(int, text.split())
                quotas += [math.ceil(quota / period)] * (quota > 0)
    return min(quotas)
