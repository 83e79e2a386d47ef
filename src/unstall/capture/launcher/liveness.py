"""Tell whether a run is still being recorded, by a process on this host or on another."""

from __future__ import annotations

import contextlib
import math
import os
import re
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING
from zlib import crc32

from unstall.capture.launcher import limits
from unstall.runfile import layout
from unstall.runfile.writer import find_local_streams, host_name

if TYPE_CHECKING:
    import psutil

# A recording writes every few seconds, and a network file system may show a time of change that is a minute old.
SILENT_SECONDS = 60
_PREFIX = ".unstall-open-"
_MARKER = re.compile(re.escape(_PREFIX) + r"([A-Za-z0-9._]*)-([0-9a-f]{8})-([0-9]{1,9})-([0-9]+)-[0-9a-f]{8}")


def mark(folder: Path) -> Path:
    """Make the file that says that this process records there. The caller removes it at the end."""
    now = math.ceil(time.time())
    path = folder / f"{_PREFIX}{host_name()}-{_pid_space()}-{os.getpid()}-{now}-{os.urandom(4).hex()}"
    path.touch(exist_ok=False)
    return path


def markers(folder: Path) -> list[Path]:
    """Those of the recordings that have not ended in order: they go on, or were killed."""
    return [path for path in folder.glob(_PREFIX + "*") if _MARKER.fullmatch(path.name)]


def recorder_of(folder: Path) -> str | None:
    """Words for something that still records there; None if nothing does."""
    found = [match for path in markers(folder) if (match := _MARKER.fullmatch(path.name))]
    here = (host_name(), _pid_space())
    local = [(int(match[3]), int(match[4])) for match in found if (match[1], match[2]) == here]
    for pid, marked in local:
        if (process := _running(pid)) and process.create_time() <= marked:
            return f"process {pid}"
    # A program may outlive an `unstall run` that was killed, or have emptied its output folder.
    if (local or not (folder / layout.MANIFEST).exists()) and (trainers := writers(folder, "consumer")):
        return f"process {trainers[0].pid}"
    for host in sorted({match[1] for match in found if (match[1], match[2]) != here}):
        if _has_written_lately(folder, host):
            return f"a process on {host}, which wrote there in the last {SILENT_SECONDS} s"
    return None


def writers(folder: Path, kind: str) -> list[psutil.Process]:
    """The running processes of this host that have written a stream of this kind there."""
    found = {}
    for name, pid in find_local_streams(str(folder), kind).items():
        with contextlib.suppress(OSError):
            # A process that began after the last write only has the id of the writer, as after a restart.
            if (process := _running(pid)) and process.create_time() <= os.path.getmtime(folder / name):
                found[pid] = process
    return list(found.values())


def _running(pid: int) -> psutil.Process | None:
    import psutil  # not before it is needed, since `unstall.record` brings this module into the user's process

    try:
        process = psutil.Process(pid)
        return process if process.create_time() and process.status() != psutil.STATUS_ZOMBIE else None
    except (psutil.Error, OverflowError):
        return None


def _has_written_lately(folder: Path, host: str) -> bool:
    now = time.time()
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder, prefix=".unstall-") as file:
        now = os.fstat(file.fileno()).st_mtime  # the file system's clock may differ from ours
    for pattern in (f"{_PREFIX}{host}-*", f"*-{host}-*{layout.STREAM_SUFFIX}", f"{layout.TRIALS}/*/*-{host}-*"):
        for path in folder.glob(pattern):
            with contextlib.suppress(OSError):
                if now - path.stat().st_mtime < SILENT_SECONDS:
                    return True
    return False


def _pid_space() -> str:
    """The same for processes that see each other's ids: those of one container, since one boot."""
    space = limits.read(Path("/proc/sys/kernel/random/boot_id"))
    with contextlib.suppress(OSError):
        space += os.readlink("/proc/self/ns/pid")
    return f"{crc32(space.encode()):08x}"
