"""Run an unedited program under capture, with its streams, signals and exit status left its own."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from unstall.capture import session
from unstall.capture.launcher import descriptors, orphans, signals, tree
from unstall.capture.launcher import lease as leases
from unstall.capture.launcher.monitor import Monitor
from unstall.capture.launcher.signal_relay import SignalRelay
from unstall.common.errors import UsageError
from unstall.runfile.codes import UNKNOWN

_NO_ROOM = (errno.EFBIG, errno.ENOSPC, errno.EDQUOT)


def launch(
    command: Sequence[str],
    folder: Path,
    sources: Sequence[str] = (),
    stdout: int | None = None,
    variables: Mapping[str, str] | None = None,
    *,
    stands_in: bool = False,
    task: str = "",
) -> int:
    """Record `command` into the run folder, and return its exit code, or minus the signal that ended it.

    With `stands_in`, this process is there for the program alone, and must end with `signals.exit_like`. It gives up
    the descriptors that the program inherits, and no later signal changes its exit status.
    """
    with contextlib.ExitStack() as cleanup:
        descriptors.fill_standard()
        relay = SignalRelay(command)
        if not stands_in:
            cleanup.callback(relay.close)
        cleanup.callback(relay.end_witnesses)
        lease = cleanup.enter_context(leases.held())
        try:
            environment = {**_environment(folder, lease, sources), **(variables or {})}
            program = subprocess.Popen(
                command, env=environment, close_fds=False, stdout=stdout, preexec_fn=relay.prepare_child
            )
        except OSError as error:
            raise _cannot_start(command, error) from error
        monitor = Monitor(str(folder), lease, program.pid, task=task)
        monitor.add_start()
        if stands_in:
            descriptors.release_inherited()
        relay.start(program.pid)
        program.returncode = status = _follow(program.pid, monitor, relay)
        orphans.end_workers(folder)
        stopped_by = -status if status < 0 else signal.SIGINT if relay.was_interrupted and status else None
        monitor.close(status, signals.name(stopped_by) if stopped_by else None)
        if stands_in:
            relay.keep_status(status)
    return status


def lacks_room(error: BaseException) -> bool:
    """Whether a full disk, a quota or a file size limit caused the error. That must not keep a program from running."""
    return isinstance(error.__cause__, OSError) and error.__cause__.errno in _NO_ROOM


def become(command: Sequence[str]) -> NoReturn:
    """Replace this process with the program, which is then not recorded."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited
        signals.use_default_action(number)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise _cannot_start(command, error) from error


def _cannot_start(command: Sequence[str], error: OSError) -> UsageError:
    return UsageError(f"Cannot start {command[0]}: {error.strerror}. Check that it runs by itself.")


def _environment(folder: Path, lease: str, sources: Sequence[str]) -> dict[str, str]:
    paths = [os.path.dirname(session.BOOT_FILE), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        session.ENVIRONMENT_FOLDER: str(folder),
        session.ENVIRONMENT_LEASE: lease,
        session.ENVIRONMENT_SOURCES: "\n".join(sources),
    }


def _follow(pid: int, monitor: Monitor, relay: SignalRelay) -> int:
    due = 0.0
    while True:
        if time.monotonic() >= due:
            due = time.monotonic() + monitor.sample()
        if relay.wait(due - time.monotonic()):
            io_before = tree.own_io()
            ended, status, used = os.wait4(pid, os.WNOHANG)
            if ended:
                break
    relay.program_ended()
    # Reaping the program has added its final counters to ours.
    io_after = tree.own_io()
    read = storage_read = UNKNOWN
    if io_before and io_after:
        read, storage_read = io_after[0] - io_before[0], io_after[1] - io_before[1]
    peak = monitor.tree.peak_after(used.ru_maxrss << 10) if sys.platform == "linux" else 0
    cpu_ns = int((used.ru_utime + used.ru_stime) * 1e9)
    monitor.add(tree.Usage(UNKNOWN, peak or UNKNOWN, cpu_ns, read, storage_read, processes=0))
    return os.waitstatus_to_exitcode(status)
