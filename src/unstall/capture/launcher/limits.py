"""What the control groups allow this process, and how busy the machine is. Linux only; elsewhere all is unknown."""

from __future__ import annotations

import os
import re
from pathlib import Path

from unstall.runfile.codes import UNKNOWN

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_THROTTLING = re.compile(r"nr_periods (\d+)\nnr_throttled (\d+)")
_SHARED_MEMORY = "/dev/shm"
_IDLE_FIELDS = (3, 4)  # of a core's line in /proc/stat; from the ninth on, the fields repeat others


def read(path: Path) -> str:
    """A small file's text, or none."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def cores() -> set[int]:
    """Those that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 0))


def cpu_quota() -> tuple[float, Path] | None:
    """The tightest quota in cores, and the group that sets it."""
    quotas = []
    for group in _groups("cpu"):
        words = (
            read(group / "cpu.max") or f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        ).split()
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append((int(words[0]) / int(words[1]), group))
    return min(quotas, default=None)


def memory_bytes() -> int | None:
    """The machine's memory, or the tightest limit below that."""
    texts = [read(group / name) for group in _groups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    sizes = [int(text) for text in texts if text.isdecimal()]
    if "SC_PHYS_PAGES" in os.sysconf_names:
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(sizes, default=None)


def _groups(controller: str) -> list[Path]:
    """This process's group and those above it, in version 2 and in version 1. A container may see only the top."""
    found = []
    for line in read(_MEMBERSHIP).splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            top, group = _ROOT / (controller if controllers else ""), Path(name.lstrip("/"))
            found += [top / part for part in (group, *group.parents) if ".." not in part.parts]
    return found


class Machine:
    """Reads the columns of the `machine` table."""

    def __init__(self) -> None:
        self._cores = {f"cpu{number}" for number in cores()}
        self._quota = cpu_quota()

    def read(self) -> tuple[int, ...]:
        """All but the time."""
        throttling = _THROTTLING.search(read(self._quota[1] / "cpu.stat")) if self._quota else None
        periods = map(int, throttling.groups()) if throttling else (UNKNOWN, UNKNOWN)
        return self._busy_ns(), *periods, *_shared_memory()

    def _busy_ns(self) -> int:
        lines = [line.split() for line in read(Path("/proc/stat")).partition("\nintr")[0].splitlines()]
        ours = [line[1:9] for line in lines if line[0] in self._cores]
        ticks = sum(int(field) for line in ours for at, field in enumerate(line) if at not in _IDLE_FIELDS)
        return ticks * 1_000_000_000 // os.sysconf("SC_CLK_TCK") if ours else UNKNOWN


def _shared_memory() -> tuple[int, int]:
    try:
        status = os.statvfs(_SHARED_MEMORY)
    except OSError:
        return UNKNOWN, UNKNOWN
    return (status.f_blocks - status.f_bfree) * status.f_frsize, status.f_blocks * status.f_frsize or UNKNOWN
