"""End the loader workers of a trainer that has died. They take seconds to notice, and on a full pipe never do."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import psutil

from unstall.capture.launcher import liveness
from unstall.capture.session import ENVIRONMENT_FOLDER

_GRACE_SECONDS = 1.0


def end_workers(folder: Path) -> None:
    """Only processes that wrote a worker's stream into this run are touched, and none whose trainer lives."""
    workers = liveness.writers(folder, "worker")
    trainers = {process.pid for process in liveness.writers(folder, "consumer")}
    orphans = []
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            if _belongs(worker, folder) and not trainers.intersection(parent.pid for parent in worker.parents()):
                worker.kill()
                orphans.append(worker)
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline and any(map(_is_running, orphans)):
        time.sleep(0.01)


def _belongs(process: psutil.Process, folder: Path) -> bool:
    """The id in a stream's name may be that of a process in another container."""
    return process.environ().get(ENVIRONMENT_FOLDER) == str(folder)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
