"""Create a run folder without ever overwriting something by accident."""

from __future__ import annotations

import dataclasses
import itertools
import json
import time
from pathlib import Path

from unstall.model.errors import RunFileError, UsageError
from unstall.model.run import Manifest
from unstall.runfile import layout

DEFAULT_PARENT = "unstall-runs"


def create(folder: Path | None, manifest: Manifest, *, force: bool = False, force_name: str = "--force") -> Path:
    """Start a run in `folder`, or in a new folder under ./unstall-runs, and return its absolute path."""
    try:
        if folder is None:
            folder = new_folder()
        elif folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file, and a run needs a folder. Choose another name.")
        else:
            folder.mkdir(parents=True, exist_ok=True)
            _make_room(folder, force, force_name)
        text = json.dumps(dataclasses.asdict(manifest), indent=2, ensure_ascii=False) + "\n"
        with (folder / layout.MANIFEST).open("x", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise RunFileError(
            f"Cannot write a run to {folder or DEFAULT_PARENT}: {error.strerror}. Choose a writable folder."
        ) from error
    return folder.absolute()


def new_folder(prefix: str = "") -> Path:
    """Make a folder under ./unstall-runs that is named after the time."""
    parent = Path(DEFAULT_PARENT)
    parent.mkdir(exist_ok=True)
    stamp = prefix + time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _make_room(folder: Path, force: bool, force_name: str) -> None:
    manifest = folder / layout.MANIFEST
    candidates = [*folder.glob("*" + layout.STREAM_SUFFIX), folder / layout.ATTACHED, manifest]
    taken = [path for path in candidates if path.exists()]
    if not taken:
        return
    if not _is_manifest(manifest):
        raise UsageError(f"{folder} holds {taken[-1].name}, which is not part of a run. Choose another folder.")
    if not force:
        raise UsageError(f"{folder} already holds a run. Choose another folder, or replace it with {force_name}.")
    for path in taken:
        path.unlink()


def _is_manifest(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{layout.FORMAT_NAME}"'.encode() in file.read(layout.MAX_MANIFEST_BYTES)
