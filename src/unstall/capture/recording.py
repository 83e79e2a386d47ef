"""Record a block of code in the calling process: `unstall.record`."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from unstall.capture import attach, session
from unstall.capture.launcher import claim, jobs, manifest
from unstall.capture.launcher import lease as leases
from unstall.capture.monitored import Line, monitored
from unstall.capture.recorder.process import close_recorder, current_recorder
from unstall.common.errors import RunFileError
from unstall.runfile.folder import DEFAULT_PARENT
from unstall.runfile.writer import find_local_streams

_LAST_ROWS_SECONDS = 1.5


@contextlib.contextmanager
def recorded(folder: Path | None, *, force: bool) -> Iterator[Path]:
    """Within the block, this process's loaders are recorded into the folder that it yields."""
    with contextlib.ExitStack() as stack:
        try:
            claiming = claim.claimed(
                folder, manifest.describe(sys.argv), force=force, force_name="force=True", shared=True
            )
            held = stack.enter_context(claiming)
        except RunFileError as error:
            if jobs.current() is None:
                raise
            claim.say(f"warning: {error} The program runs without being recorded.")
            held = None
        if held is None:
            yield folder or Path(DEFAULT_PARENT)
            return
        path = held.folder
        with recorded_into(path, os.getpid(), task=held.task):
            yield path
            sizes = _living_workers(path)
    # Workers that outlive the block write their last rows once they see that it has ended.
    deadline = time.monotonic() + _LAST_ROWS_SECONDS
    while sizes.items() & _living_workers(path).items() and time.monotonic() < deadline:
        time.sleep(0.01)


def _living_workers(folder: Path) -> dict[str, int]:
    """The size of each one's stream."""
    sizes = {}
    for stream, pid in find_local_streams(str(folder), "worker").items():
        with contextlib.suppress(OSError):
            os.kill(pid, 0)
            sizes[stream] = os.path.getsize(folder / stream)
    return sizes


@contextlib.contextmanager
def recorded_into(path: Path, root: int | None, *, closely: bool = False, task: str = "") -> Iterator[Line]:
    """The same, for a folder that has its manifest. The process tree under `root` is measured, if there is one."""
    outer = session.current
    if (outer_recorder := current_recorder()) is not None:
        outer_recorder.note(f"The program recorded a part of itself with unstall.record(); that part is in {path}.")
        outer_recorder.sampler.release_timer()
    pid, error = os.getpid(), None
    with leases.held() as lease, monitored(path, lease, root, closely=closely, task=task) as line:
        attach.join(str(path), lease)
        attach.mark_attached(str(path))
        current_recorder()
        try:
            yield line
        except BaseException as raised:
            error = None if isinstance(raised, SystemExit) else type(raised).__name__
            raise
        finally:
            close_recorder(error)
            session.current = outer if pid == os.getpid() else None
