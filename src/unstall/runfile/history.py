"""A history is a folder with one small file for each sitting, so writers need no lock and git can merge two."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec

from unstall.model.comparison import Result
from unstall.model.errors import RunFileError, UsageError
from unstall.runfile import layout, masked
from unstall.runfile.folder import write_whole
from unstall.runfile.json_document import read_document

MARKER, SUFFIX = "history.json", ".results.json"
FORMAT_NAME, FORMAT_VERSION = "unstall-history", 1
MAX_SITTINGS = 100_000


@dataclass(frozen=True)
class _Sitting:
    added: int
    """Nanoseconds since 1970. It orders those that were made in the same second."""
    results: tuple[Result, ...]


def is_history(folder: Path) -> bool:
    """Whether the folder claims to be one."""
    return os.path.isfile(folder / MARKER)


def add(folder: Path, results: Sequence[Result], now: int) -> int:
    """Store the results, and return how many were not there yet."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = os.listdir(folder)
    except OSError as error:
        raise RunFileError(f"Cannot keep a history in {folder}: {error.strerror}. Choose a folder.") from error
    if layout.MANIFEST in names and MARKER not in names:
        raise UsageError(f"{folder} is a run. Name the history first: unstall history add HISTORY RUN")
    if MARKER in names:
        _check_marker(folder)
    else:
        write_whole(folder / MARKER, json.dumps({"format": FORMAT_NAME, "version": FORMAT_VERSION}).encode() + b"\n")
    sittings: dict[str, list[Result]] = {}
    for result in results:
        sittings.setdefault(result.sitting, []).append(result)
    added = 0
    for at, (sitting, own) in enumerate(sittings.items()):
        # The same results get the same name, so that adding them again changes nothing.
        content = crc32(msgspec.json.encode([(r.name, r.scenario, r.observations) for r in own]))
        path = folder / f"{re.sub(r'[^A-Za-z0-9]', '', sitting)[-16:]}-{content:08x}{SUFFIX}"
        if not path.exists():
            data = msgspec.json.encode(_Sitting(now + at, tuple(own))) + b"\n"
            if len(data) > layout.MAX_BLOCK_BYTES:  # it could not be read again, and so neither could the history
                raise UsageError(
                    f"These results take over {layout.MAX_BLOCK_BYTES >> 20} MiB, the limit for one addition to "
                    f"{folder}. Split them, or give fewer repeats."
                )
            write_whole(path, data)
            added += len(own)
    return added


def read(folder: Path) -> list[Result]:
    """Oldest first."""
    if not is_history(folder):
        problem = "is not a history" if os.path.exists(folder) else "does not exist"
        raise RunFileError(f"{folder} {problem}. Start one with: unstall history add {folder} RUN")
    _check_marker(folder)
    names = [name for name in os.listdir(folder) if name.endswith(SUFFIX) and not name.startswith(".")]
    if len(names) > MAX_SITTINGS:
        raise RunFileError(f"{folder} has more than {MAX_SITTINGS:,} files. Move the oldest to another folder.")
    sittings = sorted((read_document(folder / name, _Sitting) for name in names), key=lambda sitting: sitting.added)
    return sorted(
        (result for sitting in sittings for result in masked.results(sitting.results)), key=lambda r: r.created or ""
    )


def _check_marker(folder: Path) -> None:
    marker = read_document(folder / MARKER, dict[str, Any])
    if marker.get("format") != FORMAT_NAME or not isinstance(marker.get("version"), int):
        raise RunFileError(f"{folder} is not a history: its {MARKER} is another program's. Choose another folder.")
    if marker["version"] > FORMAT_VERSION:
        raise RunFileError(
            f"{folder} uses history format version {marker['version']}, but this unstall reads up to version "
            f"{FORMAT_VERSION}. Upgrade unstall to open it."
        )
