"""Make the folders of runs, and write their documents. `capture.launcher.claim` decides whether a folder is free."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import time
from pathlib import Path

from unstall.common.errors import RunFileError
from unstall.runfile import layout
from unstall.runfile.run import Manifest
from unstall.runfile.trial import Trial

DEFAULT_PARENT = "unstall-runs"


def create(folder: Path, manifest: Manifest) -> Path:
    """Start a run in a folder that is known to hold none, and return its absolute path."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_manifest(folder, manifest)
    except OSError as error:
        raise cannot_write(folder, error) from error
    return folder.absolute()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Whole or not at all. Raises OSError."""
    fields = dataclasses.asdict(dataclasses.replace(manifest, started=time.time_ns()))
    _replace(
        folder / layout.MANIFEST, (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode(errors="replace")
    )


def cannot_write(folder: Path, error: OSError) -> RunFileError:
    """The error for a folder that cannot take a run."""
    return RunFileError(f"Cannot write a run to {folder}: {error.strerror}. Choose a writable folder.")


def create_trial(benchmark: Path, manifest: Manifest, number: int) -> Path:
    """Start the run of one trial, under the first free number from this one."""
    names = (benchmark / layout.TRIALS / f"{free:04}" for free in itertools.count(number))
    return create(next(name for name in names if not os.path.lexists(name)), manifest)


def write_trial(folder: Path, trial: Trial) -> None:
    """This marks the trial as ended."""
    write_whole(folder / layout.TRIAL, json.dumps(dataclasses.asdict(trial), separators=(",", ":")).encode())


def write_whole(path: Path, data: bytes) -> None:
    """Readers see all of the file or none, whenever the writer or its machine dies."""
    try:
        _replace(path, data)
    except OSError as error:
        raise RunFileError(f"Cannot write {path}: {error.strerror}. Choose a writable folder with room.") from error


def _replace(path: Path, data: bytes) -> None:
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


def new_folder(prefix: str = "", *, parent: Path = Path(DEFAULT_PARENT), stamp: str | None = None) -> Path:
    """Make a folder that is named after the time."""
    parent.mkdir(parents=True, exist_ok=True)
    stamp = prefix + (stamp or time.strftime("%Y%m%d-%H%M%S"))
    for attempt in itertools.count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder
