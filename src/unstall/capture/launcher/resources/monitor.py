"""Write a run's system stream. `unstall run` does this itself, and `unstall.record` runs this module as a process."""

from __future__ import annotations

import json
import os
import select
import sys
import time
from typing import NamedTuple

from unstall.capture.launcher import liveness
from unstall.capture.launcher.resources.gpus import GpuMeter
from unstall.capture.launcher.resources.machine import MachineMeter, allowed_cores
from unstall.capture.launcher.resources.monitor_client import ENVIRONMENT_TASK, EXITED, PRECISE_FLAG, READ, STOP
from unstall.capture.launcher.resources.process_tree import PreciseTreeMeter, TreeMeter, TreeUsage
from unstall.capture.session import Session
from unstall.runfile import layout
from unstall.runfile.writer import StreamWriter

_STDIN, _STDOUT = 0, 1
_PIPE_BYTES = 1 << 20  # all that a pipe can hold, so that no line is read in part
_CLOSED_PIPE_POLL_SECONDS = 0.05
_MAX_INTERVAL_SHARE_OF_AGE = 1 / 3  # a young run is read beyond the budget, or a short one would have too few readings


class SamplingPace(NamedTuple):
    """The share of a core that readings may use, and the bounds on the seconds between them."""

    cpu_budget: float
    min_interval: float
    max_interval: float

    def interval(self, reading_seconds: float, run_seconds: float) -> float:
        """Return the seconds until the next reading, given the CPU time of the last one and the age of the run."""
        wanted = min(reading_seconds / self.cpu_budget, run_seconds * _MAX_INTERVAL_SHARE_OF_AGE)
        return min(max(wanted, self.min_interval), self.max_interval)


RUN_PACE = SamplingPace(cpu_budget=0.0005, min_interval=0.1, max_interval=2.0)
PRECISE_PACE = SamplingPace(cpu_budget=0.01, min_interval=0.02, max_interval=0.5)


class ResourceMonitor:
    """Takes readings of the process tree under `root` on request, and writes them to a new system stream.

    `precise` is for benchmarks: it reads memory more often and more closely, and no GPUs. `task` is a JobTask as JSON.
    """

    def __init__(self, folder: str, lease: str, root: int, *, precise: bool = False, task: str = "") -> None:
        self.tree = PreciseTreeMeter(root) if precise else TreeMeter(root)
        self._pace = PRECISE_PACE if precise else RUN_PACE
        self._machine = MachineMeter()
        self._session = Session(folder, lease)
        self._started = time.monotonic()
        self._writer = StreamWriter(folder, "system")
        self._writer.event("setup", cores=sorted(allowed_cores()))  # each task of a job may have its own
        if task:
            self._writer.event("task", **json.loads(task))
        self._gpus = None if precise else GpuMeter(self._writer)

    def sample(self, *, exact: bool = False) -> float:
        """Take and write one reading, and return the seconds until the next is due."""
        start = time.thread_time()
        if (usage := self.tree.read(exact=exact)) is not None:
            self.add_usage(usage)
        if self._gpus is not None:
            self._gpus.add(time.monotonic_ns())
        self._flush()
        cpu_seconds = time.thread_time() - start - self.tree.take_pss_seconds()
        return self._pace.interval(cpu_seconds, time.monotonic() - self._started)

    def add_usage(self, usage: TreeUsage) -> None:
        """Add a reading of the tree to the stream, together with a fresh reading of the machine."""
        values = (usage.memory, usage.peak, usage.cpu_ns, usage.read, usage.storage_read, usage.processes)
        now = time.monotonic_ns()
        self._writer.add(layout.USAGE, now, *values)
        self._writer.add(layout.MACHINE, now, *self._machine.read())

    def close(self, status: int | None = None, error: str | None = None) -> None:
        """End the stream, with the program's exit status and the name of the signal that stopped it."""
        failed = liveness.lease_shows_failure(self._session.lease)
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


def _serve(folder: str, lease: str, root: str, *options: str) -> None:
    """Take readings and answer `monitor_client` until it asks to stop. If the program dies, the stream gets no end."""
    task = os.environ.get(ENVIRONMENT_TASK, "")
    monitor = ResourceMonitor(folder, lease, int(root), precise=PRECISE_FLAG in options, task=task)
    interval, parent_pid = monitor.sample(), os.getppid()
    os.write(_STDOUT, b"\n")
    while monitor.tree.is_alive:
        readable, _, _ = select.select([_STDIN], [], [], interval)
        if not readable:
            interval = monitor.sample()
        elif requests := os.read(_STDIN, _PIPE_BYTES):
            for request, *arguments in map(bytes.split, requests.splitlines()):
                if request == STOP:
                    monitor.sample()
                    monitor.close()
                    return
                if request == READ:
                    monitor.sample(exact=True)
                    os.write(_STDOUT, b"\n")
                    interval = PRECISE_PACE.min_interval
                elif request == EXITED and isinstance(monitor.tree, PreciseTreeMeter):
                    monitor.tree.add_exit_report(*map(int, arguments))
        else:
            # The program has died, or has closed all its descriptors and will open the pipe again to send STOP.
            time.sleep(_CLOSED_PIPE_POLL_SECONDS)
            if os.getppid() != parent_pid:
                break
            if (interval := interval - _CLOSED_PIPE_POLL_SECONDS) <= 0:
                interval = monitor.sample()
    liveness.remove_lease(lease)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
