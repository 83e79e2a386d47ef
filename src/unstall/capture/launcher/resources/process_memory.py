"""Read one process's memory from /proc, in bytes. This needs Linux, and only the standard library."""

from __future__ import annotations

import os
import re
from collections import Counter
from typing import NamedTuple

_STATUS_LINE = re.compile(rb"^(VmHWM|VmRSS|RssAnon|RssShmem):\s+(\d+) kB", re.MULTILINE)
_SMAPS_LINE = re.compile(rb"^(Rss|Pss|Anonymous|Private_\w+):\s+(\d+) kB", re.MULTILINE)
_SMAPS_FILE = "smaps_rollup" if os.path.exists("/proc/self/smaps_rollup") else "smaps"


class MemoryCounters(NamedTuple):
    """A process's memory by the kernel's counters, which are cheap to read."""

    resident: int
    anonymous: int
    high_water: int
    shared: int


class PageTotals(NamedTuple):
    """A process's memory by a walk of its page tables, which is slow but knows which pages are shared."""

    resident: int
    anonymous: int
    proportional: int
    private: int


def read_memory_counters(pid: int) -> MemoryCounters:
    """Read the kernel's memory counters of a process. Raise OSError or KeyError if it has ended."""
    with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
        sizes = {name: int(kibibytes) * 1024 for name, kibibytes in _STATUS_LINE.findall(file.read())}
    resident = sizes[b"VmRSS"]
    return MemoryCounters(
        resident, sizes.get(b"RssAnon", resident), sizes.get(b"VmHWM", resident), sizes.get(b"RssShmem", 0)
    )


def read_page_totals(pid: int) -> PageTotals:
    """Sum a process's pages in one reading. psutil takes two, and memory freed between them would look like a spike."""
    sizes: Counter[bytes] = Counter()
    with open(f"/proc/{pid}/{_SMAPS_FILE}", "rb", buffering=0) as file:
        for name, kibibytes in _SMAPS_LINE.findall(file.read()):
            sizes[name.partition(b"_")[0]] += int(kibibytes) * 1024
    return PageTotals(sizes[b"Rss"], sizes[b"Anonymous"], sizes[b"Pss"], sizes[b"Private"])
