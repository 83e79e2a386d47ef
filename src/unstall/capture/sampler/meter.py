"""Read one thread's clocks."""

from __future__ import annotations

from operator import mul
from time import monotonic_ns, thread_time_ns
from typing import NamedTuple

from unstall.capture.sampler import kernel

# The scheduler favours a thread that wakes. With 2 to 4 workers on 2 cores, planted stages waited about a third
# as long for a core after a sleep as after being preempted.
_PREEMPTION_WEIGHT = 3
# Long multiplication is one tight native loop. Loops in Python vary from process to process, and under a tracer.
_FACTORS = (3**1260, 5**860)


class Times(NamedTuple):
    """Nanoseconds of one thread."""

    wall: int = 0
    cpu: int = 0
    queued: int = 0
    """Runnable, but without a core."""
    waking: int = 0
    """The part of `queued` that followed a wake-up."""

    def plus(self, other: Times) -> Times:
        """The sum, field by field."""
        return Times(*map(int.__add__, self, other))

    def within(self, wall: int) -> Times:
        """Cut down to fit into `wall`."""
        cpu = min(self.cpu, wall)
        queued = min(self.queued, wall - cpu)
        return Times(wall, cpu, queued, min(self.waking, queued))


def yardstick_ns() -> int:
    """How long some 12 µs of work take now. A shared core's speed can halve, with no trace in any counter."""
    mul(*_FACTORS)  # warms the caches
    began = monotonic_ns()
    mul(*_FACTORS), mul(*_FACTORS), mul(*_FACTORS)
    return monotonic_ns() - began


class Meter:
    """Belongs to the thread that makes it."""

    def __init__(self) -> None:
        self.queue = kernel.RunQueue()
        self._last = (0, 0, 0, 0, 0)
        self.read()

    def age_ns(self) -> int:
        """The time since the last reading."""
        return monotonic_ns() - self._last[0]

    def read(self) -> Times:
        """What has passed since the last reading."""
        last, clocks, switches = self._last, (monotonic_ns(), thread_time_ns()), kernel.switches()
        # A thread that has kept its core has not queued, and asking costs more than all the rest.
        has_kept_core = last[0] and switches == last[3:]
        self._last = now = (*clocks, last[2] if has_kept_core else self.queue.waited_ns(), *switches)
        wall, cpu, queued, slept, preempted = map(int.__sub__, now, last)
        return Times(wall, cpu, queued, queued * slept // max(slept + _PREEMPTION_WEIGHT * preempted, 1)).within(wall)
