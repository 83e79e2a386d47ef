"""Store results over time.

A history is a folder with one small file for each session, so writers need no lock and git can merge two histories.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec
from msgspec.structs import replace

from unstall.common.errors import RunFileError, UsageError
from unstall.runfile import layout
from unstall.runfile.folder import write_atomically
from unstall.runfile.json_file import read_json
from unstall.runfile.masked import mask_results
from unstall.runfile.ownership import find_manifest
from unstall.runfile.results import BATCH_RATE, MeasuredResult, ProcessFigures

MARKER_FILE = "history.json"
SESSION_SUFFIX = ".results.json"
FORMAT_NAME = "unstall-history"
FORMAT_VERSION = 1
MAX_SESSIONS = 100_000  # every file is read for each query


class _SessionFile(msgspec.Struct, frozen=True):
    added_ns: int = msgspec.field(name="added")
    """Nanoseconds since 1970, which order the sessions that were created in the same second."""
    results: tuple[MeasuredResult, ...]


def is_history(folder: Path) -> bool:
    """Return whether the folder has the marker file of a history."""
    return os.path.isfile(folder / MARKER_FILE)


def add_to_history(folder: Path, results: Sequence[MeasuredResult], now_ns: int) -> int:
    """Store the results, creating the history if need be, and return how many were not there yet."""
    _create_or_check(folder)
    sessions: dict[str, list[MeasuredResult]] = {}
    for result in results:
        sessions.setdefault(result.session_id, []).append(result)
    added = 0
    for index, session_results in enumerate(sessions.values()):
        path = folder / _file_name(session_results)
        if path.exists():
            continue
        data = msgspec.json.encode(_SessionFile(now_ns + index, tuple(session_results))) + b"\n"
        if len(data) > layout.MAX_BLOCK_BYTES:  # the file could not be read again, and so neither could the history
            raise UsageError(
                f"These results take over {layout.MAX_BLOCK_BYTES >> 20} MiB, the limit for one addition to "
                f"{folder}. Split them, or give fewer repeats."
            )
        write_atomically(path, data)
        added += len(session_results)
    return added


def read_history(folder: Path) -> list[MeasuredResult]:
    """Return every stored result, oldest first."""
    if not is_history(folder):
        problem = "is not a history" if os.path.exists(folder) else "does not exist"
        raise RunFileError(f"{folder} {problem}. Start one with: unstall history add {folder} RUN")
    _check_marker(folder)
    names = [name for name in os.listdir(folder) if name.endswith(SESSION_SUFFIX) and not name.startswith(".")]
    if len(names) > MAX_SESSIONS:
        raise RunFileError(f"{folder} has more than {MAX_SESSIONS:,} files. Move the oldest to another folder.")
    sessions = (_read_session(folder / name) for name in names)
    distinct = {msgspec.json.encode(session): session for session in sessions}  # a copy of a file counts once
    results = []
    for session in sorted(distinct.values(), key=lambda session: session.added_ns):
        results += mask_results(map(_upgrade_batch_rate, session.results))
    return sorted(results, key=lambda result: result.created or "")


def _read_session(path: Path) -> _SessionFile:
    session = read_json(path, _SessionFile)
    for figures in (figures for result in session.results for figures in result.observations):
        numbers = [*figures.values.values(), *(cost.seconds for cost in figures.stage_costs.values())]
        numbers += [figures.cpu_share or 0, figures.core_speed or 0, figures.core_wait_share]
        if not all(map(math.isfinite, numbers)):
            raise RunFileError(
                f"{path} is damaged: a figure is NaN or infinite. Restore it from a copy, or move it away."
            )
    return session


def _create_or_check(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        has_marker = MARKER_FILE in os.listdir(folder)
    except OSError as error:
        raise RunFileError(f"Cannot keep a history in {folder}: {error.strerror}. Choose a folder.") from error
    if has_marker:
        _check_marker(folder)
    elif find_manifest(folder):
        raise UsageError(f"{folder} is a run. Name the history first: unstall history add HISTORY RUN")
    else:
        marker = json.dumps({"format": FORMAT_NAME, "version": FORMAT_VERSION})
        write_atomically(folder / MARKER_FILE, f"{marker}\n".encode())


def _check_marker(folder: Path) -> None:
    marker = read_json(folder / MARKER_FILE, dict[str, Any])
    if marker.get("format") != FORMAT_NAME or not isinstance(marker.get("version"), int):
        raise RunFileError(f"{folder} is not a history: its {MARKER_FILE} is another program's. Choose another folder.")
    if marker["version"] > FORMAT_VERSION:
        raise RunFileError(
            f"{folder} uses history format version {marker['version']}, but this unstall reads up to version "
            f"{FORMAT_VERSION}. Upgrade unstall to open it."
        )


def _file_name(results: Sequence[MeasuredResult]) -> str:
    """Name a session's file by its content, so that adding the same results again changes nothing."""
    checksum = crc32(msgspec.json.encode([(result.name, result.scenario, result.observations) for result in results]))
    return f"{re.sub(r'[^A-Za-z0-9]', '', results[0].session_id)[-16:]}-{checksum:08x}{SESSION_SUFFIX}"


def _upgrade_batch_rate(result: MeasuredResult) -> MeasuredResult:
    """Scale the batch rate to all ranks in a run stored without `missing_ranks`, which has its first rank's alone."""
    ranks = result.settings.get("ranks")
    if result.kind != "run" or result.missing_ranks is not None or not isinstance(ranks, int):
        return result

    def scale(figures: ProcessFigures) -> ProcessFigures:
        values = {name: value * ranks if name == BATCH_RATE.name else value for name, value in figures.values.items()}
        return replace(figures, values=values)

    return replace(result, observations=tuple(map(scale, result.observations)), missing_ranks=())
