"""Measure a process tree from outside: its memory with shared pages counted once, its CPU time and its reads.

PSS, the proportional set size, divides each shared page among the processes that map it, so it adds up over a tree.
"""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil

from unstall.capture.launcher.resources.process_memory import read_memory_counters, read_page_totals
from unstall.runfile.codes import UNKNOWN

_PROC_LISTS_CHILDREN = os.path.exists(f"/proc/{os.getpid()}/task/{os.getpid()}/children")
# Reading PSS takes some milliseconds for each gigabyte, and stalls the process's mmap calls meanwhile. So it may use
# only this share of a core: very little as a rule, and more in a benchmark or once the tree has changed.
_LOW_PSS_BUDGET, _HIGH_PSS_BUDGET = 0.0005, 0.01
_NOTABLE_MEMORY_CHANGE = 0.1  # the share by which the estimate may move before the tree counts as changed
_SHARED_FILE_PREFIXES = ("/dev/shm/", "/memfd:")
_RESET_HIGH_WATER = b"5"  # the command for /proc/PID/clear_refs
_STAT_BLOCK_BYTES = 512


@dataclass(frozen=True)
class TreeUsage:
    """One reading of a tree. `peak` is the highest memory since the last reading, and the counters are totals."""

    memory: int
    peak: int
    cpu_ns: int
    read: int
    storage_read: int
    processes: int


class IoCounters(NamedTuple):
    """The bytes that a process and its reaped children have read: by any means, and from storage."""

    read: int
    storage_read: int


@dataclass
class _ProcessState:
    """One process at the last reading. The four fields after `process` are those of `MemoryCounters`."""

    process: psutil.Process
    resident: int
    anonymous: int
    high_water: int
    shared: int
    private: int = 0
    """The memory that would be freed if the process ended."""
    high_water_was_reset: bool = False


class _PssReading(NamedTuple):
    memory: int = 0
    time: float = 0.0
    cpu_seconds: float = 0.0
    processes: int = 0


class TreeMeter:
    """Reads a tree's PSS when the budget allows, and follows each process's anonymous memory in between."""

    _pss_budget = _LOW_PSS_BUDGET

    def __init__(self, root: int) -> None:
        self.is_alive = True
        """Whether the root process existed at the last reading."""
        self._root = root
        self._states: dict[int, _ProcessState] = {}
        self._memory = 0
        self._last_pss = _PssReading()
        self._unreported_pss_seconds = 0.0
        self._largest_high_water = 0

    def read(self, *, exact: bool = False) -> TreeUsage | None:
        """Take a reading, or return None once the root has ended. An `exact` one reads PSS regardless of the budget."""
        previous, self._states = self._states, {}
        spiked, io_counters, cpu_ns = [], [], 0
        for pid, parent_pid in self._list_processes():
            before = previous.get(pid)
            try:
                state = self._read_process(pid, before)
                times, io = state.process.cpu_times(), read_io_counters(state.process)
            except (psutil.Error, OSError, KeyError):  # it has ended, or belongs to another user
                continue
            self._update_memory_estimate(state, before, self._states.get(parent_pid))
            # A process that was there at the first reading may have had its peak before the run began.
            is_new = before is None and bool(previous)
            if is_new or state.high_water_was_reset or (before and state.high_water > before.high_water):
                spiked.append(state)
            self._states[pid] = state
            self._largest_high_water = max(self._largest_high_water, state.high_water)
            # A process's counters take in those of its children as it reaps them.
            cpu_ns += int((times.user + times.system + times.children_user + times.children_system) * 1e9)
            io_counters.append(io)
        self.is_alive = self._root in self._states
        if not self.is_alive:
            self._states = previous
            return None
        self._memory -= sum(state.private for pid, state in previous.items() if pid not in self._states)
        if psutil.LINUX and (exact or self._is_pss_due()):
            start = time.thread_time()
            self._measure_pss()
            self._unreported_pss_seconds = cost = time.thread_time() - start
            self._last_pss = _PssReading(self._memory, time.monotonic(), 0 if exact else cost, len(self._states))
        memory = max(self._memory, 0)
        spike = max([0, *(state.high_water - state.resident for state in spiked)])
        total_io = _sum_io_counters(io_counters)
        return TreeUsage(memory, memory + spike, cpu_ns, total_io.read, total_io.storage_read, len(self._states))

    def take_pss_seconds(self) -> float:
        """Return the CPU time spent on reading PSS since the last call, which has a budget of its own."""
        seconds, self._unreported_pss_seconds = self._unreported_pss_seconds, 0.0
        return seconds

    def estimate_final_peak(self, high_water: int) -> int | None:
        """Return the tree's peak if its largest process grew to `high_water` after the last reading, or else None."""
        if high_water <= self._largest_high_water:
            return None
        return self._memory + high_water - max((state.resident for state in self._states.values()), default=0)

    def _list_processes(self) -> list[tuple[int, int]]:
        """Return each pid with its parent's, parents first. The monitor leaves itself out."""
        processes = [(self._root, 0)]
        for pid, _ in processes:
            processes += [(child, pid) for child in _list_children(pid) if child != os.getpid()]
        return processes

    def _read_process(self, pid: int, before: _ProcessState | None) -> _ProcessState:
        process = before.process if before else psutil.Process(pid)
        if not psutil.LINUX:
            resident = process.memory_info().rss
            return _ProcessState(process, resident, anonymous=resident, high_water=resident, shared=0)
        return _ProcessState(process, *read_memory_counters(pid))

    def _update_memory_estimate(
        self, state: _ProcessState, before: _ProcessState | None, parent: _ProcessState | None
    ) -> None:
        if before is not None:
            growth = state.anonymous - before.anonymous
            state.private = max(before.private + growth, 0)
        elif parent is not None and _is_fork(state.process, parent.process):
            state.private = growth = max(state.anonymous - parent.anonymous, 0)  # it shares the rest with its parent
        else:
            state.private = growth = state.anonymous
        self._memory += growth

    def _is_pss_due(self) -> bool:
        last = self._last_pss
        has_moved = abs(self._memory - last.memory) > _NOTABLE_MEMORY_CHANGE * last.memory
        budget = _HIGH_PSS_BUDGET if has_moved or len(self._states) > last.processes else self._pss_budget
        return time.monotonic() - last.time >= last.cpu_seconds / budget

    def _measure_pss(self) -> bool:
        """Replace the estimate by a measurement. Return False if a process began or ended, which would spoil it."""
        readings = []
        for pid, state in self._states.items():
            with contextlib.suppress(OSError):
                readings.append((state, read_page_totals(pid)))
        if {pid for pid, _ in self._list_processes() if _has_memory(pid)} != self._states.keys():
            return False
        self._memory = sum(state.private for state in self._states.values())
        for state, pages in readings:
            self._memory += pages.proportional - state.private
            # The process may have changed since its counters were read, and that change must not count twice.
            state.private, state.resident, state.anonymous = pages.private, pages.resident, pages.anonymous
        return True


class PreciseTreeMeter(TreeMeter):
    """Measures a benchmark's memory more closely than a training run could afford.

    It resets each high-water mark as it reads it, so that no spike hides below an earlier one. It also counts the
    batches that wait in a queue: nobody maps their shared memory, so it is in nobody's PSS.
    """

    _pss_budget = _HIGH_PSS_BUDGET

    def __init__(self, root: int) -> None:
        super().__init__(root)
        self._mapped_shared = self._unmapped_shared = 0
        # These are about the processes that have exited since the last reading.
        self._exited_unseen_memory = self._exited_spike = self._exited_peak = 0

    def read(self, *, exact: bool = False) -> TreeUsage | None:
        if (usage := super().read(exact=exact)) is None:
            return None
        self._unmapped_shared = self._sum_open_shared_files() - self._mapped_shared
        peak = max(usage.peak + self._unmapped_shared, self._exited_peak)
        self._exited_unseen_memory = self._exited_spike = self._exited_peak = 0
        return replace(usage, memory=usage.memory + self._unmapped_shared, peak=peak)

    def add_exit_report(self, pid: int, private: int, spike: int) -> None:
        """Count what a forked process reported at exit. Workers end together, so reports add up until a reading."""
        if (state := self._states.get(pid)) is None:
            self._exited_unseen_memory += private
        else:
            self._memory += private - state.private
            state.private = private
        self._exited_spike = max(self._exited_spike, spike)
        level = self._memory + self._unmapped_shared + self._exited_unseen_memory
        self._exited_peak = max(self._exited_peak, level + self._exited_spike)

    def _read_process(self, pid: int, before: _ProcessState | None) -> _ProcessState:
        state = super()._read_process(pid, before)
        with contextlib.suppress(OSError), open(f"/proc/{pid}/clear_refs", "wb", buffering=0) as file:
            file.write(_RESET_HIGH_WATER)
            state.high_water_was_reset = True
        return state

    def _measure_pss(self) -> bool:
        if succeeded := super()._measure_pss():
            self._mapped_shared = min(self._sum_open_shared_files(), sum(s.shared for s in self._states.values()))
        return succeeded

    def _sum_open_shared_files(self) -> int:
        """Return the bytes in the unlinked shared-memory files that the tree holds open."""
        sizes = {}
        for pid in self._states:
            with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
                for descriptor in descriptors:
                    with contextlib.suppress(OSError):
                        is_shared = os.readlink(descriptor).startswith(_SHARED_FILE_PREFIXES)
                        if is_shared and not (status := descriptor.stat()).st_nlink:
                            sizes[status.st_dev, status.st_ino] = _STAT_BLOCK_BYTES * status.st_blocks
        return sum(sizes.values())


def read_io_counters(process: psutil.Process) -> IoCounters | None:
    """Return how much a process has read, or None if the system does not say."""
    try:
        counters = process.io_counters()
        return IoCounters(counters.read_chars, counters.read_bytes)
    except (AttributeError, psutil.AccessDenied):
        return None


def _sum_io_counters(counters: list[IoCounters | None]) -> IoCounters:
    known = [counter for counter in counters if counter is not None]
    if len(known) < len(counters):
        return IoCounters(UNKNOWN, UNKNOWN)
    return IoCounters(sum(counter.read for counter in known), sum(counter.storage_read for counter in known))


def _is_fork(process: psutil.Process, parent: psutil.Process) -> bool:
    try:
        return bool(process.cmdline() == parent.cmdline())
    except psutil.Error:
        return True


def _has_memory(pid: int) -> bool:
    try:
        return psutil.Process(pid).memory_info().rss > 0
    except psutil.Error:
        return False


def _list_children(pid: int) -> list[int]:
    children: list[int] = []
    with contextlib.suppress(psutil.Error, OSError):  # the process, or one of its threads, has just ended
        if not _PROC_LISTS_CHILDREN:
            return [child.pid for child in psutil.Process(pid).children()]
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                children += map(int, file.read().split())
    return children
