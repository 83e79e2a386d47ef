"""Create and lock run folders, and write their documents. `capture.launcher.claim` decides whether one is free."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path

from unstall.common.errors import RunFileError
from unstall.runfile import layout
from unstall.runfile.run import Manifest
from unstall.runfile.trial import Trial

DEFAULT_PARENT = "unstall-runs"

LOCK_NAME = ".unstall-lock"
_ABANDONED_LOCK_SECONDS = 10  # a live holder releases or renews its lock well within this time
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 0.5  # the back-off keeps many ranks from flooding a file server
_JITTER = random.SystemRandom()  # the program's own random state must not change


def create_dated_folder(prefix: str = "", *, parent: Path = Path(DEFAULT_PARENT), stamp: str | None = None) -> Path:
    """Create a new folder that is named after the current time, with a number added if that name is taken."""
    parent.mkdir(parents=True, exist_ok=True)
    name = prefix + (stamp or time.strftime("%Y%m%d-%H%M%S"))
    folder, number = parent / name, 1
    while True:
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
        number += 1
        folder = parent / f"{name}-{number}"


def create_run(folder: Path, manifest: Manifest) -> Path:
    """Start a run in a folder that is known to hold none, and return its absolute path."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_manifest(folder, manifest)
    except OSError as error:
        raise unwritable_folder_error(folder, error) from error
    return folder.absolute()


def create_trial(benchmark: Path, manifest: Manifest, number: int) -> Path:
    """Start the run of one trial under the first free number, counting from `number`."""
    candidates = (benchmark / layout.TRIALS / f"{candidate:04}" for candidate in itertools.count(number))
    return create_run(next(folder for folder in candidates if not os.path.lexists(folder)), manifest)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest atomically, with the current time as the run's start. Raise OSError."""
    fields = dataclasses.asdict(dataclasses.replace(manifest, started=time.time_ns()))
    text = json.dumps(fields, indent=2, ensure_ascii=False) + "\n"
    _replace_file(folder / layout.MANIFEST, text.encode(errors="replace"))


def write_trial(folder: Path, trial: Trial) -> None:
    """Write a trial's document, which marks the trial as ended."""
    write_atomically(folder / layout.TRIAL, json.dumps(dataclasses.asdict(trial), separators=(",", ":")).encode())


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that readers see all of it or none, even if the writer or its machine dies."""
    try:
        _replace_file(path, data)
    except OSError as error:
        raise RunFileError(f"Cannot write {path}: {error.strerror}. Choose a writable folder with room.") from error


def unwritable_folder_error(folder: Path, error: OSError) -> RunFileError:
    return RunFileError(f"Cannot write a run to {folder}: {error.strerror}. Choose a writable folder.")


def _replace_file(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Wait for the folder's lock and hold it. Take over a lock that a killed process left behind.

    The lock is a plain file, because cluster file systems often lack `flock`. Raise OSError if it cannot be created.
    """
    path, pause = folder / LOCK_NAME, _FIRST_PAUSE_SECONDS
    last_state, unchanged_since = None, time.monotonic()
    while not _create_exclusively(path):
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            # Only our own clock is used, since those of the hosts and the file server need not agree.
            if (state := (status.st_ino, status.st_ctime_ns)) != last_state:
                last_state, unchanged_since = state, time.monotonic()
            elif time.monotonic() - unchanged_since > _ABANDONED_LOCK_SECONDS:
                path.unlink()
        time.sleep(_JITTER.uniform(0, pause))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def renew_lock(folder: Path) -> None:
    """Show waiting processes that the holder of the folder's lock is still alive."""
    with contextlib.suppress(OSError):
        os.utime(folder / LOCK_NAME)


def _create_exclusively(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
