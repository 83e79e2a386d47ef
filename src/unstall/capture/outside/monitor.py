"""Write a run's `system` stream. `unstall run` does so itself; `unstall.record` starts this module as a process."""

from __future__ import annotations

import select
import signal
import sys
import time

from unstall.capture.outside import lease as leases
from unstall.capture.outside.limits import Machine
from unstall.capture.outside.tree import Tree, Usage
from unstall.capture.session import Session
from unstall.model.codes import UNKNOWN
from unstall.runfile import layout
from unstall.runfile.writer import StreamWriter

_BUDGET = 0.0005
_INTERVAL_LIMITS = (0.1, 2.0)


class Monitor:
    """Samples the tree under `root` on request, and says when to ask again."""

    def __init__(self, folder: str, lease: str, root: int) -> None:
        self.tree = Tree(root)
        self._machine = Machine()
        self._session = Session(folder, lease)
        self._started = time.monotonic()
        self._writer = StreamWriter(folder, "system")

    def sample(self) -> float:
        """Take one reading, and return the seconds until the next."""
        began = time.thread_time()
        if (usage := self.tree.read()) is not None:
            self.add(usage)
        self._flush()
        cost = time.thread_time() - began - self.tree.take_pss_seconds()
        # A young run is read more often than the budget allows, or a short one would have too few readings.
        interval = min(cost / _BUDGET, (time.monotonic() - self._started) / 3)
        return min(max(interval, _INTERVAL_LIMITS[0]), _INTERVAL_LIMITS[1])

    def add(self, usage: Usage) -> None:
        """Add a reading."""
        values = (usage.memory, usage.peak, usage.cpu_ns, usage.read, usage.storage_read, usage.processes)
        now = time.monotonic_ns()
        self._writer.add(layout.USAGE, now, *values)
        self._writer.add(layout.MACHINE, now, *self._machine.read())

    def add_start(self) -> None:
        """Mark that the tree starts now, with its counters at zero."""
        self.add(Usage(UNKNOWN, UNKNOWN, 0, 0, 0, 1))

    def close(self, status: int | None = None, error: str | None = None) -> None:
        """End the stream."""
        failed = leases.saw_failure(self._session.lease)
        self._writer.event("end", time=time.monotonic_ns(), status=status, error=error, recording_failed=failed)
        self._flush()

    def _flush(self) -> None:
        if self._session.failed:
            for rows in self._writer.rows.values():
                rows.clear()
            return
        try:
            self._writer.flush()
        except OSError as error:
            self._session.fail(error)


def _follow(folder: str, lease: str, root: str) -> None:
    """Sample until a byte arrives on stdin. If it closes without one, the program died, and the stream stays open."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    monitor = Monitor(folder, lease, int(root))
    interval = monitor.sample()
    print(flush=True)
    while not select.select([sys.stdin], [], [], interval)[0] and monitor.tree.is_alive():
        interval = monitor.sample()
    if monitor.tree.is_alive() and sys.stdin.read(1):
        monitor.sample()
        monitor.close()
    else:
        leases.remove(lease)


if __name__ == "__main__":
    _follow(*sys.argv[1:])
