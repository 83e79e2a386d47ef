"""Write a run's `system` stream. `unstall run` does so itself; `unstall.record` starts this module as a process."""

from __future__ import annotations

import json
import os
import select
import sys
import time

from unstall.capture.launcher import lease as leases
from unstall.capture.launcher.gauge import Gauge
from unstall.capture.launcher.gpus import Gpus
from unstall.capture.launcher.limits import Machine, cores
from unstall.capture.launcher.tree import Tree, Usage
from unstall.capture.monitored import ENVIRONMENT_TASK, READ, STOP
from unstall.capture.session import Session
from unstall.runfile import layout
from unstall.runfile.codes import UNKNOWN
from unstall.runfile.writer import StreamWriter

_PIPE_BYTES = 1 << 20  # all that a pipe holds, so that no line is read in part
_CLOSED_PIPE_SECONDS = 0.05

# The part of a core for readings, and the least and most seconds between them.
_IN_A_RUN, _IN_A_BENCHMARK = (0.0005, 0.1, 2.0), (0.01, 0.02, 0.5)


class Monitor:
    """Samples the tree under `root` on request, and says when to ask again. `task` is a `Task` as JSON."""

    def __init__(self, folder: str, lease: str, root: int, *, closely: bool = False, task: str = "") -> None:
        self.tree = Gauge(root) if closely else Tree(root)
        self._pace = _IN_A_BENCHMARK if closely else _IN_A_RUN
        self._machine = Machine()
        self._session = Session(folder, lease)
        self._started = time.monotonic()
        self._writer = StreamWriter(folder, "system")
        self._writer.event("setup", cores=sorted(cores()))  # the tasks of a job may each have their own
        if task:
            self._writer.event("task", **json.loads(task))
        self._gpus = None if closely else Gpus(self._writer)

    def sample(self, *, exact: bool = False) -> float:
        """Take one reading, and return the seconds until the next."""
        began = time.thread_time()
        if (usage := self.tree.read(exact=exact)) is not None:
            self.add(usage)
        if self._gpus is not None:
            self._gpus.add(time.monotonic_ns())
        self._flush()
        cost = time.thread_time() - began - self.tree.take_pss_seconds()
        # A young run is read more often than the budget allows, or a short one would have too few readings.
        budget, least, most = self._pace
        return min(max(min(cost / budget, (time.monotonic() - self._started) / 3), least), most)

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


def _follow(folder: str, lease: str, root: str, closely: str) -> None:
    """Sample until told to stop. If the program dies first, the stream stays open."""
    monitor = Monitor(folder, lease, int(root), closely=bool(closely), task=os.environ.get(ENVIRONMENT_TASK, ""))
    interval, parent = monitor.sample(), os.getppid()
    os.write(1, b"\n")
    while monitor.tree.is_alive():
        if not select.select([0], [], [], interval)[0]:
            interval = monitor.sample()
        elif not (said := os.read(0, _PIPE_BYTES)):
            # The program has died, or has closed all its descriptors. Then it opens the pipe again to say `STOP`.
            time.sleep(_CLOSED_PIPE_SECONDS)
            if os.getppid() != parent:
                break
            if (interval := interval - _CLOSED_PIPE_SECONDS) <= 0:
                interval = monitor.sample()
        else:
            for word, *numbers in map(bytes.split, said.splitlines()):
                if word == STOP:
                    monitor.sample()
                    return monitor.close()
                if word == READ:
                    monitor.sample(exact=True)
                    os.write(1, b"\n")
                    interval = _IN_A_BENCHMARK[1]
                elif isinstance(monitor.tree, Gauge):
                    monitor.tree.parted(*map(int, numbers))
    leases.remove(lease)


if __name__ == "__main__":
    _follow(*sys.argv[1:])
