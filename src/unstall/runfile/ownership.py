"""Tell the files that unstall wrote from the user's. Whatever deletes or replaces a file on its own asks here.

A name is never proof: the content must be unstall's too, and a link is always the user's.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from unstall.common.errors import UsageError
from unstall.runfile import layout

_HEAD_BYTES = 4096
_MANIFEST_START = b'{\n  "format": "%s"' % layout.FORMAT_NAME.encode()
_EMULATION_START = rb'\{\n  "workload": .*\n  "accelerators": \d+,\n  "utilisation": '
_TRIAL_START = rb'\{"name":.*,"repeat":\d+,"factory":'
# What a full disk or a power cut leaves of a file.
BLANK = rb"\0*\Z"


def is_ours(path: Path, mark: bytes) -> bool:
    """Whether it is a plain file whose first 4 KiB match the regular expression `mark` at their start."""
    head = _head(path)
    return head is not None and not path.is_symlink() and re.match(mark, head) is not None


def is_blank(path: Path) -> bool:
    """Whether it is a file that is empty, or starts with nothing but zeros."""
    head = _head(path)
    return head is not None and re.match(BLANK, head) is not None


def manifest_of(folder: Path) -> Path | None:
    """The file that is, or should be, the manifest of the run in this folder. None if the folder is no run."""
    if os.path.lexists(folder / layout.MANIFEST):
        return folder / layout.MANIFEST
    old = folder / layout.MANIFEST_1
    if _fields(old) or _has_streams_of_format_1(folder):
        return old
    return folder / layout.MANIFEST if has_streams(folder) else None


def has_streams(folder: Path) -> bool:
    """Whether unstall has recorded there, whatever has become of the manifest."""
    return _first_stream(folder).startswith(layout.MAGIC)


def is_emulation(command: object) -> bool:
    """Whether a manifest's command is that of `unstall emulate`."""
    return isinstance(command, list | tuple) and tuple(command[:2]) == ("unstall", "emulate")


def ran_emulation(folder: Path) -> bool:
    """Whether the folder's run is an emulation. Without a readable manifest, its result tells."""
    if fields := _fields(manifest_of(folder)):
        return is_emulation(fields.get("command"))
    return is_ours(folder / layout.EMULATION, _EMULATION_START)


def trial_folders(benchmark: Path) -> list[Path]:
    """The runs under the names that a benchmark gives to its trials, in order."""
    named = (path for path in (benchmark / layout.TRIALS).glob("*") if re.fullmatch(r"[0-9]{4,}", path.name))
    return sorted(filter(manifest_of, named), key=lambda run: (len(run.name), run.name))


def is_part_of_run(path: Path) -> bool:
    """Whether it is the manifest of a run, or one of its recordings."""
    return path == manifest_of(path.parent) or (_is_named_like_a_recording(path.name) and os.path.lexists(path))


def files_of_run(folder: Path) -> list[Path]:
    """All that unstall recorded in the folder, in the order in which to delete it; the manifests come last.

    Raises UsageError if another file has a name that only a run may use.
    """
    recordings = [folder / name for name in sorted(os.listdir(folder)) if _is_named_like_a_recording(name)]
    manifest = manifest_of(folder)
    fields = _fields(manifest)
    has_manifest = manifest is not None and (bool(fields) or _starts_as(manifest, _MANIFEST_START))
    # A program may have written its own over that of format 1.
    if not has_manifest and os.path.lexists(folder / layout.MANIFEST):
        raise in_the_way(folder / layout.MANIFEST)
    for path in recordings:
        if not _starts_as(path, layout.MAGIC):
            raise in_the_way(path)
    marks = {layout.ATTACHED: BLANK}
    if manifest == folder / layout.MANIFEST_1 or _has_streams_of_format_1(folder):
        marks[layout.ATTACHED_1] = BLANK
    if ran_emulation(folder):
        marks[layout.EMULATION] = _EMULATION_START + b"|" + BLANK
    trials = _files_of_trials(folder, fields) if manifest is not None else []
    if trials or fields.get("kind") == "benchmark":
        marks[layout.FINISHED] = BLANK
    marked = [folder / name for name, mark in marks.items() if is_ours(folder / name, mark)]
    return [*marked, *trials, *recordings, *([manifest] if manifest and has_manifest else [])]


def in_the_way(path: Path) -> UsageError:
    """The refusal for a file of the user's whose name unstall needs."""
    return UsageError(f"{path} exists, and unstall did not write it. Move it away, or choose another folder.")


def _files_of_trials(folder: Path, fields: dict[str, Any]) -> list[Path]:
    trials = [trial for trial in trial_folders(folder) if not trial.is_symlink()]
    ended = {trial for trial in trials if is_ours(trial / layout.TRIAL, _TRIAL_START + b"|" + BLANK)}
    if not (fields.get("kind") == "benchmark" if fields else ended):
        return []
    return [path for trial in trials for path in [trial / layout.TRIAL] * (trial in ended) + files_of_run(trial)]


def _is_named_like_a_recording(name: str) -> bool:
    stem, suffix = os.path.splitext(name)
    pattern = {layout.STREAM_SUFFIX: layout.STREAM_NAME, layout.IO_SUFFIX: layout.IO_NAME}.get(suffix)
    return pattern is not None and re.fullmatch(pattern, stem) is not None


def _has_streams_of_format_1(folder: Path) -> bool:
    return _first_stream(folder).startswith(layout.FILE_HEADER.pack(layout.MAGIC, 1))


def _first_stream(folder: Path) -> bytes:
    """The start of one of its own, or of one of its first trial. That stands for all."""
    trial = folder / layout.TRIALS / "0001"
    is_benchmark = os.path.lexists(folder / layout.MANIFEST_1) or is_ours(trial / layout.TRIAL, _TRIAL_START)
    for place in (folder, trial) if is_benchmark else (folder,):
        with contextlib.suppress(OSError):
            names = (name for name in os.listdir(place) if name.endswith(layout.STREAM_SUFFIX))
            heads = (_head(place / name) for name in names if _is_named_like_a_recording(name))
            if head := next(filter(None, heads), None):
                return head
    return b""


def _starts_as(path: Path, start: bytes) -> bool:
    """Also if it was cut off before the end of `start`."""
    head = _head(path)
    return head is not None and not path.is_symlink() and start.startswith(head[: len(start)].rstrip(b"\0"))


def _fields(manifest: Path | None) -> dict[str, Any]:
    """Those of a manifest of unstall's; none if it is damaged or another program's."""
    data = _head(manifest, layout.MAX_MANIFEST_BYTES) if manifest else None
    try:
        fields = json.loads(data or b"")
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and fields.get("format") == layout.FORMAT_NAME else {}


def _head(path: Path, size: int = _HEAD_BYTES) -> bytes | None:
    """None unless it is a file that can be read."""
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return None
