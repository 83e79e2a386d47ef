"""Start the resource monitor as a separate process, where its work does not compete for this process's GIL.

This runs inside the user's process, so it needs only the standard library.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from unstall.capture import session
from unstall.capture.hooks.builtin_functions import before_os_exit
from unstall.capture.launcher.resources.process_memory import read_memory_counters, read_page_totals
from unstall.capture.session import file_identity

# The requests to the monitor, one to a line. EXITED is followed by the arguments of `add_exit_report`.
READ, EXITED, STOP = b"read", b"exited", b"stop"
PRECISE_FLAG = "--precise"
ENVIRONMENT_TASK = "UNSTALL_MONITORED_TASK"
_MONITOR_MODULE = f"{__package__}.monitor"
_STOP_TIMEOUT_SECONDS = 10  # a monitor that has not ended by then is stuck, and is killed


class _PipeEnd:
    """A descriptor that is left alone once the program has closed it, since its number may then be the program's."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._identity = file_identity(descriptor)

    def is_open(self) -> bool:
        return file_identity(self._descriptor) == self._identity

    def write(self, data: bytes) -> None:
        if self.is_open():
            with contextlib.suppress(OSError):
                os.write(self._descriptor, data)

    def wait_for_byte(self) -> None:
        if self.is_open():
            os.read(self._descriptor, 1)

    def close(self) -> None:
        if self.is_open():
            os.close(self._descriptor)


class MonitorConnection:
    """The pipes to the monitor process. Without pipes it does nothing, and the report says memory was not measured."""

    def __init__(self, requests: _PipeEnd | None = None, answers: _PipeEnd | None = None) -> None:
        self._requests = requests
        self._answers = answers

    def take_reading(self) -> None:
        """Wait until the monitor has taken an exact reading of the tree's memory."""
        self.send(READ)
        self.wait_for_answer()

    def send(self, request: bytes) -> None:
        if self._requests is not None:
            self._requests.write(request + b"\n")

    def wait_for_answer(self) -> None:
        if self._answers is not None:
            self._answers.wait_for_byte()

    def request_stop(self, monitor_pid: int) -> None:
        """Ask the monitor to end. If the program has closed the pipe, reach it through /proc."""
        if self._requests is not None and self._requests.is_open():
            self.send(STOP)
            return
        with contextlib.suppress(OSError), open(f"/proc/{monitor_pid}/fd/0", "r+b", buffering=0) as pipe:
            pipe.write(STOP + b"\n")


_precise_connection: MonitorConnection | None = None


def python_environment() -> dict[str, str]:
    """Return the environment for a helper Python process, which imports what this one would and joins no run."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), session.ENVIRONMENT_FOLDER: ""}


@contextlib.contextmanager
def start_monitor_process(
    folder: Path, lease: str, root: int | None, *, precise: bool, task: str = ""
) -> Iterator[MonitorConnection]:
    """Monitor the process tree under `root` during the block, if one is given. See `ResourceMonitor` for the rest."""
    global _precise_connection
    if root is None:
        yield MonitorConnection()
        return
    pid = os.getpid()
    options = [PRECISE_FLAG] if precise else []
    with contextlib.ExitStack() as pipes:
        try:
            monitor = subprocess.Popen(
                [sys.executable, "-m", _MONITOR_MODULE, str(folder), lease, str(root), *options],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**python_environment(), ENVIRONMENT_TASK: task},
                start_new_session=True,  # so that it outlives a kill of the whole job, and removes the lease
            )
            connection = MonitorConnection(_adopt_pipe(monitor.stdin, pipes), _adopt_pipe(monitor.stdout, pipes))
        except OSError:
            monitor, connection = None, MonitorConnection()
        try:
            connection.wait_for_answer()  # the first reading is the baseline for the counters
            _precise_connection = connection if precise else None
            yield connection
        finally:
            _precise_connection = None
            if monitor is not None and pid == os.getpid() and monitor.poll() is None:
                connection.request_stop(monitor.pid)
                try:
                    monitor.wait(_STOP_TIMEOUT_SECONDS)
                except subprocess.TimeoutExpired:
                    monitor.kill()
                    monitor.wait()


def _adopt_pipe(pipe: IO[bytes] | None, cleanup: contextlib.ExitStack) -> _PipeEnd:
    """Replace a pipe's file object, which would close its descriptor even after the program has reused the number."""
    assert pipe is not None
    with pipe:
        end = _PipeEnd(fcntl.fcntl(pipe, fcntl.F_DUPFD_CLOEXEC, 3))  # never in the place of a closed standard stream
    cleanup.callback(end.close)
    return end


def _report_memory_at_exit() -> None:
    """Make a forked worker report its memory as it exits, since it may grow and be gone between two readings."""
    if (connection := _precise_connection) is None or sys.platform != "linux":
        return
    pid = os.getpid()

    def report() -> None:
        with contextlib.suppress(OSError):
            if pid == os.getpid():
                private, counters = read_page_totals(pid).private, read_memory_counters(pid)
                connection.send(b"%s %d %d %d" % (EXITED, pid, private, counters.high_water - counters.resident))

    before_os_exit(report)


os.register_at_fork(after_in_child=session.guarded(_report_memory_at_exit))
