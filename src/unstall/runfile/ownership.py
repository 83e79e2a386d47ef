"""Tell the files that unstall wrote from the user's. All code that deletes or replaces a file unasked checks here.

A name is never proof: the content must be unstall's too, and a symbolic link is always the user's.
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
_EMULATION_PATTERN = rb'\{\n  "workload": .*\n  "accelerators": \d+,\n  "utilisation": '
_TRIAL_PATTERN = rb'\{"name":.*,"repeat":\d+,"factory":'
BLANK = rb"\0*\Z"  # matches what a full disk or a power cut leaves of a file


def is_ours(path: Path, pattern: bytes) -> bool:
    """Return whether the path is a plain file, not a link, whose first 4 KiB match the regular expression."""
    head = _read_head(path)
    return head is not None and not path.is_symlink() and re.match(pattern, head) is not None


def is_blank(path: Path) -> bool:
    """Return whether the path is a file that is empty, or whose first 4 KiB are all zeros."""
    head = _read_head(path)
    return head is not None and re.match(BLANK, head) is not None


def find_manifest(folder: Path) -> Path | None:
    """Return where the manifest of the folder's run is or should be, or None if the folder is not a run."""
    if os.path.lexists(folder / layout.MANIFEST):
        return folder / layout.MANIFEST
    if _read_manifest_fields(folder / layout.MANIFEST_1) or _has_format_1_streams(folder):
        return folder / layout.MANIFEST_1
    return folder / layout.MANIFEST if has_streams(folder) else None


def has_streams(folder: Path) -> bool:
    """Return whether unstall has recorded in the folder, whatever has become of the manifest."""
    return _read_any_stream_head(folder).startswith(layout.MAGIC)


def is_emulation(command: object) -> bool:
    """Return whether a manifest's command is that of `unstall emulate`."""
    return isinstance(command, list | tuple) and tuple(command[:2]) == ("unstall", "emulate")


def ran_emulation(folder: Path) -> bool:
    """Return whether the folder's run is an emulation. Without a readable manifest, its result file decides."""
    if fields := _read_manifest_fields(find_manifest(folder)):
        return is_emulation(fields.get("command"))
    return is_ours(folder / layout.EMULATION, _EMULATION_PATTERN)


def list_trial_folders(benchmark: Path) -> list[Path]:
    """Return the runs of a benchmark's trials in order, whether or not they have ended."""
    numbered = (path for path in (benchmark / layout.TRIALS).glob("*") if re.fullmatch(r"[0-9]{4,}", path.name))
    return sorted(filter(find_manifest, numbered), key=lambda run: (len(run.name), run.name))


def is_part_of_run(path: Path) -> bool:
    """Return whether the path is the manifest of a run, or one of its recordings."""
    return path == find_manifest(path.parent) or (_is_recording_name(path.name) and os.path.lexists(path))


def list_run_files(folder: Path) -> list[Path]:
    """Return every file that unstall recorded in the folder, in a safe order for deletion: manifests come last.

    Raise UsageError if a file of the user's has a name that only a run may use.
    """
    recordings = [folder / name for name in sorted(os.listdir(folder)) if _is_recording_name(name)]
    manifest = find_manifest(folder)
    fields = _read_manifest_fields(manifest)
    is_our_manifest = manifest is not None and (bool(fields) or _starts_with(manifest, _MANIFEST_START))
    # A foreign file with the name of format 1 is no obstacle: it stays, and the new run does not need that name.
    if not is_our_manifest and os.path.lexists(folder / layout.MANIFEST):
        raise foreign_file_error(folder / layout.MANIFEST)
    for path in recordings:
        if not _starts_with(path, layout.MAGIC):
            raise foreign_file_error(path)
    patterns = {layout.ATTACHED: BLANK}
    if manifest == folder / layout.MANIFEST_1 or _has_format_1_streams(folder):
        patterns[layout.ATTACHED_1] = BLANK
    if ran_emulation(folder):
        patterns[layout.EMULATION] = _EMULATION_PATTERN + b"|" + BLANK
    trial_files = _list_trial_files(folder, fields) if manifest is not None else []
    if trial_files or fields.get("kind") == "benchmark":
        patterns[layout.FINISHED] = BLANK
    extras = [folder / name for name, pattern in patterns.items() if is_ours(folder / name, pattern)]
    return [*extras, *trial_files, *recordings, *([manifest] if manifest and is_our_manifest else [])]


def foreign_file_error(path: Path) -> UsageError:
    """Return the refusal for a file of the user's whose name unstall needs."""
    return UsageError(f"{path} exists, and unstall did not write it. Move it away, or choose another folder.")


def _list_trial_files(folder: Path, manifest_fields: dict[str, Any]) -> list[Path]:
    trials = [trial for trial in list_trial_folders(folder) if not trial.is_symlink()]
    ended = {trial for trial in trials if is_ours(trial / layout.TRIAL, _TRIAL_PATTERN + b"|" + BLANK)}
    is_benchmark = manifest_fields.get("kind") == "benchmark" if manifest_fields else bool(ended)
    if not is_benchmark:
        return []
    files = []
    for trial in trials:
        if trial in ended:
            files.append(trial / layout.TRIAL)
        files += list_run_files(trial)
    return files


def _is_recording_name(name: str) -> bool:
    stem, suffix = os.path.splitext(name)
    pattern = {layout.STREAM_SUFFIX: layout.STREAM_NAME, layout.IO_SUFFIX: layout.IO_NAME}.get(suffix)
    return pattern is not None and re.fullmatch(pattern, stem) is not None


def _has_format_1_streams(folder: Path) -> bool:
    return _read_any_stream_head(folder).startswith(layout.FILE_HEADER.pack(layout.MAGIC, 1))


def _read_any_stream_head(folder: Path) -> bytes:
    """Return the first bytes of one stream of the folder, or of its first trial. Return b"" if there is none."""
    trial = folder / layout.TRIALS / "0001"
    may_be_benchmark = os.path.lexists(folder / layout.MANIFEST_1) or is_ours(trial / layout.TRIAL, _TRIAL_PATTERN)
    for run in (folder, trial) if may_be_benchmark else (folder,):
        with contextlib.suppress(OSError):
            for name in os.listdir(run):
                if (
                    name.endswith(layout.STREAM_SUFFIX)
                    and _is_recording_name(name)
                    and (head := _read_head(run / name))
                ):
                    return head
    return b""


def _starts_with(path: Path, prefix: bytes) -> bool:
    """Return whether a plain file starts with the prefix, or was cut off or zeroed within it."""
    head = _read_head(path)
    return head is not None and not path.is_symlink() and prefix.startswith(head[: len(prefix)].rstrip(b"\0"))


def _read_manifest_fields(path: Path | None) -> dict[str, Any]:
    """Return the fields of a manifest of any version, or {} if it is missing, damaged or another program's."""
    if path is None or not (data := _read_head(path, layout.MAX_MANIFEST_BYTES)):
        return {}
    try:
        fields = json.loads(data)  # not with msgspec, since `unstall.record` runs this inside the program
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and fields.get("format") == layout.FORMAT_NAME else {}


def _read_head(path: Path, size: int = _HEAD_BYTES) -> bytes | None:
    """Return the first bytes of a file, or None if the path is not a readable file."""
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return None
