"""Measure a process tree from outside: memory with shared pages counted once, CPU time and bytes read."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass

import psutil

from unstall.capture.footprint import memory_sizes, walk_pages
from unstall.runfile.codes import UNKNOWN

_LISTS_CHILDREN = os.path.exists(f"/proc/{os.getpid()}/task/{os.getpid()}/children")
_PSS_BUDGET_AFTER_CHANGE = 0.01
_NOTABLE_CHANGE = 0.1


@dataclass(frozen=True)
class Usage:
    """One reading of the tree. `peak` is the highest memory since the last one; the counters are cumulative."""

    memory: int
    peak: int
    cpu_ns: int
    read: int
    storage_read: int
    processes: int


@dataclass
class Member:
    """A process at the last reading. The fields after the first are those of `Sizes`."""

    process: psutil.Process
    resident: int
    anonymous: int
    high_water: int
    shared: int
    private: int = 0
    was_reset: bool = False
    """Whether the next reading's `high_water` will begin here."""


class Tree:
    """Reads PSS when the time budget allows, and carries it forward by each process's anonymous memory between."""

    # Reading PSS walks a process's page tables, some milliseconds for each gigabyte, and stalls its mmap calls.
    pss_budget = 0.0005

    def __init__(self, root: int) -> None:
        self._root = root
        self._members: dict[int, Member] = {}
        self._memory = 0
        self._alive = True
        self._pss_seconds = 0.0
        self._measured = (0, 0.0, 0.0, 0)  # memory, when, cost, processes
        self._largest_resident = 0

    def read(self, *, exact: bool = False) -> Usage | None:
        """None once the root has ended. An `exact` reading takes PSS outside the budget."""
        before, self._members = self._members, {}
        spiked = []
        cpu = read = storage_read = 0
        for pid, parent in self._walk():
            try:
                member = self._member(pid, before.get(pid))
                times = member.process.cpu_times()
                io = _io(member.process)
            except (psutil.Error, OSError, KeyError):  # it has ended, or belongs to another user
                continue
            if pid in before:
                self._memory += member.anonymous - before[pid].anonymous
                member.private = max(before[pid].private + member.anonymous - before[pid].anonymous, 0)
            else:
                member.private = self._private_at_first_sight(member, self._members.get(parent))
                self._memory += member.private
            if member.was_reset or (pid in before and member.high_water > before[pid].high_water):
                spiked.append(member)
            self._members[pid] = member
            self._largest_resident = max(self._largest_resident, member.high_water)
            # A process's counters take in those of its children as it reaps them.
            cpu += int((times.user + times.system + times.children_user + times.children_system) * 1e9)
            read, storage_read = (read + io[0], storage_read + io[1]) if io and read >= 0 else (UNKNOWN, UNKNOWN)
        self._alive = self._root in self._members
        if not self._alive:
            self._members = before
            return None
        self._memory -= sum(member.private for pid, member in before.items() if pid not in self._members)
        if psutil.LINUX and (exact or self._pss_is_due()):
            began = time.thread_time()
            self._measure_pss()
            self._pss_seconds = time.thread_time() - began
            self._measured = (self._memory, time.monotonic(), 0 if exact else self._pss_seconds, len(self._members))
        memory = max(self._memory, 0)
        spike = max([0, *(member.high_water - member.resident for member in spiked)])
        return Usage(memory, memory + spike, cpu, read, storage_read, len(self._members))

    def is_alive(self) -> bool:
        """Whether the root was there at the last reading."""
        return self._alive

    def take_pss_seconds(self) -> float:
        """The CPU time spent reading PSS since the last call; it has a budget of its own."""
        seconds, self._pss_seconds = self._pss_seconds, 0.0
        return seconds

    def peak_after(self, high_water: int) -> int:
        """The tree's memory if its largest process grew to `high_water` after the last reading; else 0."""
        if high_water <= self._largest_resident:
            return 0
        return self._memory + high_water - max((member.resident for member in self._members.values()), default=0)

    def _walk(self) -> list[tuple[int, int]]:
        """Each process with its parent, parents first. The monitor leaves itself out."""
        found = [(self._root, 0)]
        for pid, _ in found:
            found += [(child, pid) for child in _children(pid) if child != os.getpid()]
        return found

    def _member(self, pid: int, known: Member | None) -> Member:
        process = known.process if known else psutil.Process(pid)
        if not psutil.LINUX:
            resident = process.memory_info().rss
            return Member(process, resident, resident, resident, 0)
        return Member(process, *memory_sizes(pid))

    def _private_at_first_sight(self, member: Member, parent: Member | None) -> int:
        try:
            is_fork = parent is not None and member.process.cmdline() == parent.process.cmdline()
        except psutil.Error:
            is_fork = True
        return max(member.anonymous - parent.anonymous, 0) if parent and is_fork else member.anonymous

    def _pss_is_due(self) -> bool:
        memory, when, cost, processes = self._measured
        changed = abs(self._memory - memory) > _NOTABLE_CHANGE * memory or len(self._members) > processes
        return time.monotonic() - when >= cost / (_PSS_BUDGET_AFTER_CHANGE if changed else self.pss_budget)

    def _measure_pss(self) -> bool:
        """False if a process began or ended meanwhile, since the pages that it shares are then miscounted."""
        read = []
        for pid, member in self._members.items():
            with contextlib.suppress(OSError):
                read.append((member, walk_pages(pid)))
        if {pid for pid, _ in self._walk() if _has_memory(pid)} != self._members.keys():
            return False
        self._memory = sum(member.private for member in self._members.values())
        for member, pages in read:
            self._memory += pages.proportional - member.private
            # It may have changed since its status was read, and that must not count twice.
            member.private, member.resident, member.anonymous = pages.private, pages.resident, pages.anonymous
        return True


def _has_memory(pid: int) -> bool:
    try:
        return psutil.Process(pid).memory_info().rss > 0
    except psutil.Error:
        return False


def _children(pid: int) -> list[int]:
    children: list[int] = []
    try:
        if not _LISTS_CHILDREN:
            return [child.pid for child in psutil.Process(pid).children()]
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                children += map(int, file.read().split())
    except (psutil.Error, OSError):
        pass  # it, or one of its threads, has just ended
    return children


def _io(process: psutil.Process) -> tuple[int, int] | None:
    try:
        counters = process.io_counters()
        return counters.read_chars, counters.read_bytes
    except (AttributeError, psutil.AccessDenied):  # not offered here
        return None


def own_io() -> tuple[int, int] | None:
    """Bytes that this process and its reaped children have read: by any means, and from storage."""
    return _io(psutil.Process())
