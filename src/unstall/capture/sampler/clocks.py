"""Read what the system counts about a thread, and time the garbage collector.

Where a counter is missing, as it is outside Linux, the answer is None. No descriptor is kept open, since programs
close descriptors that they do not own, and then reuse the numbers.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import resource
import sys
import time
from operator import mul
from time import monotonic_ns, thread_time_ns
from typing import NamedTuple

LINUX = sys.platform == "linux"
_PAGE_SIZE = ctypes.c_size_t(4096)
_Page = ctypes.c_char * _PAGE_SIZE.value
_OWN_SCHEDSTAT = b"/proc/thread-self/schedstat"
# The scheduler favours a thread that wakes. With 2 to 4 workers on 2 cores, planted stages waited about a third
# as long for a core after a sleep as after being preempted.
_PREEMPTION_WEIGHT = 3
# Long multiplication is one tight native loop. Loops in Python vary from process to process, and under a tracer.
_SPEED_TEST_FACTORS = (3**1260, 5**860)
# A shorter garbage collection is too common to be given a row, and too short to matter.
_LONG_COLLECTION_NS = 5_000_000

# A PyDLL call keeps the GIL. Beside a busy thread, getting it back after `os.read` takes milliseconds.
libc = ctypes.PyDLL(None)


def read_proc_file(path: bytes) -> bytes:
    """Return the first page of a file under /proc, or nothing if it cannot be read."""
    descriptor = libc.open(path, os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""
    page = _Page()
    length = libc.read(descriptor, page, _PAGE_SIZE)
    libc.close(descriptor)
    return page.raw[: max(length, 0)]


def thread_cpu_ns(native_id: int | None) -> int | None:
    """Return the CPU time of any thread of this process. Unlike `pthread_getcpuclockid`, it is safe for a dead one."""
    if not LINUX or native_id is None:
        return None
    try:
        return time.clock_gettime_ns((~native_id << 3) | 6)  # the kernel's id for a thread's scheduler clock
    except OSError:
        return None


def is_thread_asleep(native_id: int) -> bool:
    """Return whether a thread is blocked. The GIL is free during the read, so one that waited only for it is not."""
    name = b"/task/%d/stat" % native_id
    descriptor = libc.open(b"/proc/self" + name, os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return False
    try:
        return os.pread(descriptor, 256, 0).rpartition(b") ")[2][:1] in (b"S", b"D")
    except OSError:
        return False
    finally:
        # The program has run meanwhile, and may have closed the descriptor and taken its number.
        target = _Page()
        libc.readlink(b"/proc/self/fd/%d" % descriptor, target, _PAGE_SIZE)
        if target.value.endswith(name):
            libc.close(descriptor)


class ScheduleCounts(NamedTuple):
    """A thread's CPU time, and how often it has been given a core."""

    cpu_ns: int
    runs: int


def read_schedule_counts(native_id: int | None) -> ScheduleCounts | None:
    fields = read_proc_file(b"/proc/self/task/%d/schedstat" % (native_id or 0)).split()
    return ScheduleCounts(cpu_ns=int(fields[0]), runs=int(fields[2])) if len(fields) > 2 else None


def count_context_switches() -> tuple[int, int]:
    """Return how often the calling thread has blocked, and how often it was preempted. Both are 0 outside Linux."""
    if sys.platform == "linux":
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        return usage.ru_nvcsw, usage.ru_nivcsw
    return 0, 0


def time_speed_test() -> int:
    """Return how long some 12 µs of fixed work take now. A shared core's speed can halve, unseen by any counter."""
    mul(*_SPEED_TEST_FACTORS)  # warms the caches
    start = monotonic_ns()
    mul(*_SPEED_TEST_FACTORS), mul(*_SPEED_TEST_FACTORS), mul(*_SPEED_TEST_FACTORS)
    return monotonic_ns() - start


class RunQueueClock:
    """Tells how long a thread has been runnable without a core. It belongs to the thread that makes it."""

    def __init__(self) -> None:
        self._waited_ns = 0
        self.is_counted = bool(read_proc_file(_OWN_SCHEDSTAT))

    def waited_ns(self) -> int:
        """Return the total so far. It is 0 where the kernel does not count it, and the time then shows as blocked."""
        if self.is_counted and (text := read_proc_file(_OWN_SCHEDSTAT)):  # it is empty while no descriptor is free
            self._waited_ns = int(text.split()[1])
        return self._waited_ns


class ThreadTimes(NamedTuple):
    """How one thread spent a stretch of time, in nanoseconds."""

    wall: int = 0
    cpu: int = 0
    queued: int = 0
    """The time for which it was runnable, but without a core."""
    waking: int = 0
    """The part of `queued` that followed a wake-up."""

    @property
    def blocked(self) -> int:
        """Return the time that was spent neither on a core nor waiting for one."""
        return self.wall - self.cpu - self.queued

    def plus(self, other: ThreadTimes) -> ThreadTimes:
        """Return the sum, field by field."""
        return ThreadTimes(*map(int.__add__, self, other))

    def within(self, wall: int) -> ThreadTimes:
        """Return these times cut down to fit into `wall`."""
        cpu = min(self.cpu, wall)
        queued = min(self.queued, wall - cpu)
        return ThreadTimes(wall, cpu, queued, min(self.waking, queued))


class _Reading(NamedTuple):
    wall: int = 0
    cpu: int = 0
    queued: int = 0
    sleeps: int = 0
    preemptions: int = 0


class ThreadStopwatch:
    """Reads the wall, CPU and run-queue clocks of the thread that makes it."""

    def __init__(self) -> None:
        self.run_queue = RunQueueClock()
        self._last = _Reading()
        self.lap()

    def lap_age_ns(self) -> int:
        """Return the time since the last `lap`."""
        return monotonic_ns() - self._last.wall

    def lap(self) -> ThreadTimes:
        """Return what has passed since the last call."""
        last, wall, cpu, switches = self._last, monotonic_ns(), thread_time_ns(), count_context_switches()
        # A thread that has kept its core has not queued, and asking costs more than all the rest.
        has_kept_core = last.wall and switches == (last.sleeps, last.preemptions)
        self._last = now = _Reading(wall, cpu, last.queued if has_kept_core else self.run_queue.waited_ns(), *switches)
        wall, cpu, queued, sleeps, preemptions = map(int.__sub__, now, last)
        waking = queued * sleeps // max(sleeps + _PREEMPTION_WEIGHT * preemptions, 1)
        return ThreadTimes(wall, cpu, queued, waking).within(wall)


class GarbageCollectionClock:
    """Notes when each garbage collection starts and stops, until `close`.

    The callback runs no Python code. Python would run a pending signal handler in it, and then discard what that
    raises: Ctrl-C during a long collection would be lost. So the call `callback(phase, info)` is made into
    `getattr(clock, phase, info)`, where reading either attribute appends the time to a list.
    """

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._last_taken = (0, 0)  # the start and stop of the latest long pause that has left the lists
        attributes = {
            phase: property(functools.partial(next, map(times.append, iter(monotonic_ns, None))))
            for phase, times in (("start", self._starts), ("stop", self._stops))
        }
        self._callback = functools.partial(getattr, type("Clock", (), attributes)())
        gc.callbacks.append(self._callback)

    def take_long_pauses(self) -> list[tuple[int, int]]:
        """Return the start and stop of each long collection since the last call."""
        if self._stops and not (self._starts and self._starts[0] <= self._stops[0]):
            del self._stops[0]  # the callback went in during that collection
        count = len(self._stops)
        starts, stops = self._starts[:count], self._stops[:count]
        del self._starts[:count], self._stops[:count]
        if max(map(int.__sub__, stops, starts), default=0) < _LONG_COLLECTION_NS:  # the usual case, told quickly
            return []
        collections = zip(starts, stops, strict=False)
        pauses = [(start, stop) for start, stop in collections if stop - start >= _LONG_COLLECTION_NS]
        self._last_taken = pauses[-1]
        return pauses

    def paused_since(self, moment_ns: int) -> int:
        """Return the nanoseconds of the collections that began after a moment, or 0 if that was only just now."""
        passed = monotonic_ns() - moment_ns
        if passed < _LONG_COLLECTION_NS:
            return 0
        # The background thread may have made the collection, and taken it too, while this one waited for the GIL.
        pauses = {*zip(self._starts[::-1], self._stops[::-1], strict=False), self._last_taken}
        return min(sum(max(stop - start, 0) for start, stop in pauses if start >= moment_ns), passed)

    def close(self) -> None:
        """Take the callback out of the collector."""
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)
