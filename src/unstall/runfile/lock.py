"""Let one process at a time decide about a folder. It needs no `flock`, which cluster file systems often lack."""

from __future__ import annotations

import contextlib
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path

NAME = ".unstall-lock"
_ABANDONED_SECONDS = 10
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 0.5
_JITTER = random.SystemRandom()  # the program's own random state must not move


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Wait for the folder's lock. One that has not changed for 10 s was left by a killed process, and is taken over.

    Raises OSError if the folder cannot be written.
    """
    path, pause = folder / NAME, _FIRST_PAUSE_SECONDS
    seen, since = None, time.monotonic()
    while not _take(path):
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            # Only our own clock is used, since those of the hosts and the file server need not agree.
            if (status.st_ino, status.st_ctime_ns) != seen:
                seen, since = (status.st_ino, status.st_ctime_ns), time.monotonic()
            elif time.monotonic() - since > _ABANDONED_SECONDS:
                path.unlink()
        time.sleep(_JITTER.uniform(0, pause))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def renew(folder: Path) -> None:
    """Show, in the course of long work, that the holder is alive."""
    with contextlib.suppress(OSError):
        os.utime(folder / NAME)


def _take(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
