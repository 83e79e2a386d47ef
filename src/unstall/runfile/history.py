"""A history is a folder with one small file for each sitting, so writers need no lock and git can merge two."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec

from unstall.common.errors import RunFileError, UsageError
from unstall.comparison.result import BATCHES, Result
from unstall.runfile import layout, masked
from unstall.runfile.folder import write_atomically
from unstall.runfile.json_file import read_json
from unstall.runfile.ownership import find_manifest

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
    if find_manifest(folder) and MARKER not in names:
        raise UsageError(f"{folder} is a run. Name the history first: unstall history add HISTORY RUN")
    if MARKER in names:
        _check_marker(folder)
    else:
        write_atomically(
            folder / MARKER, json.dumps({"format": FORMAT_NAME, "version": FORMAT_VERSION}).encode() + b"\n"
        )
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
            write_atomically(path, data)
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
    found = (_read_sitting(folder / name) for name in names)
    distinct = {msgspec.json.encode(sitting): sitting for sitting in found}  # the copy of a file counts once
    sittings = sorted(distinct.values(), key=lambda sitting: sitting.added)
    results = (result for sitting in sittings for result in masked.results(sitting.results))
    return sorted(results, key=lambda result: result.created or "")


def _read_sitting(path: Path) -> _Sitting:
    sitting = read_json(path, _Sitting)
    for one in (one for result in sitting.results for one in result.observations):
        figures = (*one.values.values(), *(cost.seconds for cost in one.costs.values()))
        if not all(map(math.isfinite, (*figures, one.cpu_share or 0, one.core_speed or 0, one.crowded))):
            raise RunFileError(
                f"{path} is damaged: a figure is NaN or infinite. Restore it from a copy, or move it away."
            )
    return replace(sitting, results=tuple(map(_with_batches_of_all_ranks, sitting.results)))


def _with_batches_of_all_ranks(result: Result) -> Result:
    """A run that was stored without `missing_ranks` has the batches a second of its first rank alone."""
    ranks = result.settings.get("ranks")
    if result.kind != "run" or result.missing_ranks is not None or not isinstance(ranks, int):
        return result
    observations = (
        replace(one, values={k: v * ranks if k == BATCHES.name else v for k, v in one.values.items()})
        for one in result.observations
    )
    return replace(result, observations=tuple(observations), missing_ranks=())


def _check_marker(folder: Path) -> None:
    marker = read_json(folder / MARKER, dict[str, Any])
    if marker.get("format") != FORMAT_NAME or not isinstance(marker.get("version"), int):
        raise RunFileError(f"{folder} is not a history: its {MARKER} is another program's. Choose another folder.")
    if marker["version"] > FORMAT_VERSION:
        raise RunFileError(
            f"{folder} uses history format version {marker['version']}, but this unstall reads up to version "
            f"{FORMAT_VERSION}. Upgrade unstall to open it."
        )
