"""Have this process's tree measured from another process, where that costs this one no time with the GIL."""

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
from unstall.capture.footprint import last_word
from unstall.capture.hooks.builtin_functions import before_os_exit
from unstall.capture.session import file_identity

# What the monitored program may say, a line each.
READ, PARTED, STOP = b"read", b"parted", b"stop"
ENVIRONMENT_TASK = "UNSTALL_MONITORED_TASK"
_TIMEOUT_SECONDS = 10


class _PipeEnd:
    """A descriptor that is left alone once the program has closed it, as its number may then be the program's."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pipe = file_identity(descriptor)

    def is_open(self) -> bool:
        return file_identity(self._descriptor) == self._pipe

    def write(self, data: bytes) -> None:
        if self.is_open():
            with contextlib.suppress(OSError):
                os.write(self._descriptor, data)

    def read(self) -> None:
        if self.is_open():
            os.read(self._descriptor, 1)

    def close(self) -> None:
        if self.is_open():
            os.close(self._descriptor)


class Line:
    """This end of the pipes to the monitor. Without a monitor, the report says that memory was not measured."""

    def __init__(self, requests: _PipeEnd | None = None, answers: _PipeEnd | None = None) -> None:
        self._requests = requests
        self._answers = answers

    def take_reading(self) -> None:
        """Return once the monitor has read the tree's memory exactly."""
        self.say(READ)
        self.listen()

    def say(self, message: bytes) -> None:
        """Send one line."""
        if self._requests is not None:
            self._requests.write(message + b"\n")

    def stop(self, pid: int) -> None:
        """Tell the monitor with this process id to end. If the program has closed the pipe, open it again."""
        if self._requests is not None and self._requests.is_open():
            self.say(STOP)
            return
        with contextlib.suppress(OSError), open(f"/proc/{pid}/fd/0", "r+b", buffering=0) as pipe:
            pipe.write(STOP + b"\n")

    def listen(self) -> None:
        """Wait for an answer."""
        if self._answers is not None:
            self._answers.read()


_gauged: Line | None = None


def python_environment() -> dict[str, str]:
    """For a Python of our own, which imports what this one would and joins no run."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), session.ENVIRONMENT_FOLDER: ""}


@contextlib.contextmanager
def monitored(folder: Path, lease: str, root: int | None, *, closely: bool, task: str = "") -> Iterator[Line]:
    """The tree under `root`, if there is one. `closely` is for benchmarks; see `outside.gauge`."""
    global _gauged
    if root is None:
        yield Line()
        return
    pid = os.getpid()
    command = [
        sys.executable,
        "-m",
        "unstall.capture.launcher.monitor",
        str(folder),
        lease,
        str(root),
        "closely" * closely,
    ]
    with contextlib.ExitStack() as ends:
        try:
            # In a session of its own it outlives a kill of the whole job, and tidies up.
            monitor = subprocess.Popen(
                command,
                0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**python_environment(), ENVIRONMENT_TASK: task},
                start_new_session=True,
            )
            line = Line(_take_over(monitor.stdin, ends), _take_over(monitor.stdout, ends))
        except OSError:
            monitor, line = None, Line()
        try:
            line.listen()  # its first reading is the baseline for the counters
            _gauged = line if closely else None
            yield line
        finally:
            _gauged = None
            if monitor is not None and pid == os.getpid() and monitor.poll() is None:
                line.stop(monitor.pid)
                try:
                    monitor.wait(_TIMEOUT_SECONDS)
                except subprocess.TimeoutExpired:
                    monitor.kill()
                    monitor.wait()


def _take_over(pipe: IO[bytes] | None, ends: contextlib.ExitStack) -> _PipeEnd:
    """Replace a file object, which would close its number whoever has it by then."""
    assert pipe is not None
    with pipe:
        end = _PipeEnd(fcntl.fcntl(pipe, fcntl.F_DUPFD_CLOEXEC, 3))  # not in the place of a closed standard stream
    ends.callback(end.close)
    return end


def _report_at_exit() -> None:
    """A forked worker may grow, spike and be gone between two readings."""
    if (line := _gauged) is None or sys.platform != "linux":
        return
    pid = os.getpid()

    def report() -> None:
        with contextlib.suppress(OSError):
            if pid == os.getpid():
                line.say(b"%s %d %d %d" % (PARTED, pid, *last_word(pid)))

    before_os_exit(report)


os.register_at_fork(after_in_child=session.guarded(_report_at_exit))
