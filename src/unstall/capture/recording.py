"""Record a block of code in the calling process: `unstall.record`."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from unstall.capture import attach, session
from unstall.capture.outside import lease as leases
from unstall.capture.outside import manifest
from unstall.capture.recorder import close_current
from unstall.runfile import folder as folders

_MONITOR_TIMEOUT_SECONDS = 10


@contextlib.contextmanager
def recorded(folder: Path | None, *, force: bool) -> Iterator[Path]:
    """Within the block, this process's loaders are recorded into the folder that it yields."""
    path = folders.create(folder, manifest.describe(sys.argv), force=force, force_name="force=True")
    outer = session.current
    if (outer_recorder := session.recorder()) is not None:
        outer_recorder.note(f"The program recorded a part of itself with unstall.record(); that part is in {path}.")
        outer_recorder.lanes.yield_ticker()
    pid, error = os.getpid(), None
    with leases.held() as lease, _monitored(path, lease):
        attach.join(str(path), lease)
        attach.mark_attached(str(path))
        session.recorder()
        try:
            yield path
        except BaseException as raised:
            error = None if isinstance(raised, SystemExit) else type(raised).__name__
            raise
        finally:
            close_current(error)
            session.current = outer if pid == os.getpid() else None


@contextlib.contextmanager
def _monitored(folder: Path, lease: str) -> Iterator[None]:
    """Memory is read from another process, where it costs this one no time with the GIL."""
    pid = os.getpid()
    command = [sys.executable, "-m", "unstall.capture.outside.monitor", str(folder), lease, str(pid)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), session.ENVIRONMENT_FOLDER: ""}
    pipe = subprocess.PIPE
    try:
        monitor = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)
    except OSError:  # the report then says that memory was not measured
        yield
        return
    assert monitor.stdout is not None
    try:
        monitor.stdout.readline()  # its first reading is the baseline for the counters
        yield
    finally:
        if pid == os.getpid():
            with contextlib.suppress(OSError):
                monitor.stdin.write(b"\n")  # type: ignore[union-attr]
                monitor.stdin.close()  # type: ignore[union-attr]
            try:
                monitor.wait(_MONITOR_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                monitor.kill()
                monitor.wait()
            monitor.stdout.close()
