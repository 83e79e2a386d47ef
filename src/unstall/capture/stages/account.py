"""How long one source took to produce its batches, and how much of that was on a CPU."""

from __future__ import annotations

from collections import deque

from unstall.model.codes import UNKNOWN, Weight

# Shorter calls are metered only now and then, and stand in for those in between.
SHORT_NS = 80_000_000


class Account:
    """Running totals in nanoseconds. The producing thread adds to them, and the watcher thread writes them out."""

    def __init__(self, source: int) -> None:
        self.source = source
        self.has_workers = False
        self.inner_counts: deque[int] = deque(maxlen=2)
        """For a wrapper, the sizes of the batches that it took from the loader inside; it may read one ahead."""
        # What the hooks deeper in the present call have learned about its batch.
        self.items = self.ticket = self.receive = UNKNOWN
        self.calls = 0  # those that were metered
        self.item_ns = 0
        self.wall = self.cpu = self.queued = 0
        self.unmetered = 0
        self.hand_off = 0
        # What the samplers have seen, which tells when an exact trace is worth its cost.
        self.ticks = self.dispatch_ticks = self.sampled_blocked = 0
        self._short = (0, 0, 0)
        self._written = (0, 0, 0, 0)

    @property
    def blocked(self) -> int:
        """Metered time that was spent neither on a core nor waiting for one."""
        return self.wall - self.cpu - self.queued

    def add(self, wall: int, cpu: int, queued: int) -> None:
        """Count one metered call."""
        cpu = min(cpu, wall)
        queued = min(queued, wall - cpu)
        self.wall, self.cpu, self.queued = self.wall + wall, self.cpu + cpu, self.queued + queued
        if wall < SHORT_NS:
            self._short = (self._short[0] + wall, self._short[1] + cpu, self._short[2] + queued)

    def take_changes(self) -> list[tuple[int, int]]:
        """What each total has gained since the last call. A revised estimate can make that negative."""
        wall, cpu, queued = self._short if self._short[0] else (1, 1, 0)
        totals = (
            self.wall + self.unmetered,
            self.cpu + self.unmetered * cpu // wall,
            self.queued + self.unmetered * queued // wall,
            self.hand_off,
        )
        written, self._written = self._written, totals
        kinds = (Weight.TOTAL_WALL, Weight.TOTAL_CPU, Weight.TOTAL_QUEUED, Weight.TOTAL_HAND_OFF)
        return [(kind, new - old) for kind, new, old in zip(kinds, totals, written, strict=True) if new != old]
