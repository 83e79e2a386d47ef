"""Read what the control groups allow this process, and how busy the machine is. Outside Linux, most is unknown."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from unstall.runfile.codes import UNKNOWN

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_THROTTLING = re.compile(r"nr_periods (\d+)\nnr_throttled (\d+)")
_SHARED_MEMORY = "/dev/shm"
# The first columns of a core's line in /proc/stat. The later ones are already counted in these.
_CPU_STATES = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")
_IDLE_STATES = ("idle", "iowait")


class CpuQuota(NamedTuple):
    """A limit on CPU time, and the control group that sets it."""

    cores: float
    group: Path


class MachineReading(NamedTuple):
    """One row of the `machine` table, without its time. The first three fields are running totals."""

    busy_ns: int
    quota_periods: int
    throttled_periods: int
    shared_used_bytes: int
    shared_size_bytes: int


def read_system_file(path: Path) -> str:
    """Return the stripped text of a small file under /proc or /sys, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def allowed_cores() -> set[int]:
    """Return the numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 0))


def cpu_quota() -> CpuQuota | None:
    """Return the tightest CPU quota among this process's control groups, if any has one."""
    quotas = []
    for group in _list_control_groups("cpu"):
        version_1 = (read_system_file(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
        match (read_system_file(group / "cpu.max") or " ".join(version_1)).split():
            case [quota, period] if quota.isdecimal() and period.isdecimal() and int(quota) and int(period):
                quotas.append(CpuQuota(int(quota) / int(period), group))
    return min(quotas, default=None)


def memory_limit_bytes() -> int | None:
    """Return the machine's memory, or the tightest limit of a control group if that is lower."""
    files = ("memory.max", "memory.limit_in_bytes")
    limits = [read_system_file(group / name) for group in _list_control_groups("memory") for name in files]
    sizes = [int(limit) for limit in limits if limit.isdecimal()]
    if "SC_PHYS_PAGES" in os.sysconf_names:
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(sizes, default=None)


def _list_control_groups(controller: str) -> list[Path]:
    """Return this process's group and those above it, in cgroup version 1 or 2. A container may see only the top."""
    groups = []
    for line in read_system_file(_MEMBERSHIP).splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            top, group = _ROOT / (controller if controllers else ""), Path(name.lstrip("/"))
            groups += [top / level for level in (group, *group.parents) if ".." not in level.parts]
    return groups


class MachineMeter:
    """Reads the load of this process's cores, the throttling of its CPU quota, and the use of shared memory."""

    def __init__(self) -> None:
        self._core_names = {f"cpu{number}" for number in allowed_cores()}
        self._quota = cpu_quota()

    def read(self) -> MachineReading:
        throttling = _THROTTLING.search(read_system_file(self._quota.group / "cpu.stat")) if self._quota else None
        periods, throttled = map(int, throttling.groups()) if throttling else (UNKNOWN, UNKNOWN)
        return MachineReading(self._read_busy_ns(), periods, throttled, *_read_shared_memory())

    def _read_busy_ns(self) -> int:
        busy_ticks = []
        for name, *ticks in map(str.split, read_system_file(Path("/proc/stat")).partition("\nintr")[0].splitlines()):
            if name in self._core_names:
                ticks_by_state = zip(_CPU_STATES, ticks, strict=False)
                busy_ticks += [int(count) for state, count in ticks_by_state if state not in _IDLE_STATES]
        return sum(busy_ticks) * 1_000_000_000 // os.sysconf("SC_CLK_TCK") if busy_ticks else UNKNOWN


def _read_shared_memory() -> tuple[int, int]:
    """Return the used and the total bytes of /dev/shm."""
    try:
        status = os.statvfs(_SHARED_MEMORY)
    except OSError:
        return UNKNOWN, UNKNOWN
    return (status.f_blocks - status.f_bfree) * status.f_frsize, status.f_blocks * status.f_frsize or UNKNOWN
