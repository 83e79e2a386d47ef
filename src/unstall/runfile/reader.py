"""Read a run folder that is finished, cut off or still growing. Nothing in it is unpickled or executed."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from unstall.common.errors import RunFileError
from unstall.common.masking.text import mask_command, mask_tags, mask_title
from unstall.runfile import hosts, layout, ownership
from unstall.runfile.emulation import Emulation
from unstall.runfile.events import ProcessInfo
from unstall.runfile.io_reader import read_io_log
from unstall.runfile.json_file import DamagedFileError, read_json
from unstall.runfile.run import Manifest, Run, Stream
from unstall.runfile.stream_reader import StreamReader, check_version

_STREAM_NAME = re.compile(layout.STREAM_NAME)


def read_run(folder: Path) -> Run:
    """Read a whole run, or a folder that holds one run for each host of a job.

    Raise RunFileError if the folder is not a run, is damaged, or has a newer format.
    """
    host_folders = find_nested_runs(folder)
    if len(host_folders) < 2:
        return _read_folder(folder)
    if (run := hosts.join_host_runs([_read_folder(host_folder) for host_folder in host_folders])) is None:
        raise _not_a_run_error(folder)
    return run


def read_manifest(folder: Path) -> Manifest:
    """Read a run's manifest, masked. If it is lost or damaged, return a placeholder that knows only the run's kind."""
    path = ownership.find_manifest(folder)
    if path is None or (os.path.lexists(path) and not path.is_file()):
        raise _not_a_run_error(folder)
    if not path.exists() or ownership.is_blank(path):
        return _placeholder_manifest(path)
    if path.stat().st_size > layout.MAX_MANIFEST_BYTES:
        raise RunFileError(f"{path} is over {layout.MAX_MANIFEST_BYTES >> 20} MiB, so it is no manifest of a run.")
    try:
        # The name and version of the format come first, since a newer format may have other fields.
        match read_json(path, object):
            case {"format": layout.FORMAT_NAME, **fields}:
                check_version(path, fields.get("version"))
            case _ if path.name == layout.MANIFEST_1:  # programs use this name too, and may have overwritten it
                return _placeholder_manifest(path)
            case _:
                raise RunFileError(f"{folder} is not a run: its {path.name} is another program's. Check the path.")
        manifest = read_json(path, Manifest)
    except DamagedFileError:
        if ownership.has_streams(folder):
            return _placeholder_manifest(path)
        raise
    # An earlier release may have stored these as they were typed.
    scenario = manifest.scenario and mask_title(manifest.scenario)
    return replace(manifest, command=mask_command(manifest.command), scenario=scenario, tags=mask_tags(manifest.tags))


def find_nested_runs(folder: Path) -> list[Path]:
    """Return the runs directly inside a folder, unless the folder is a run itself."""
    if ownership.find_manifest(folder):
        return []
    subfolders = (folder / name for name in sorted(glob.glob("*/", root_dir=folder)))
    return [subfolder for subfolder in subfolders if ownership.find_manifest(subfolder)]


def list_stream_files(folder: Path) -> list[str]:
    """Return the sorted names of the files with a stream's suffix. Raise OSError if the folder cannot be listed."""
    # Names that start with a dot are the shadow files that macOS adds to archives and shared drives.
    names = sorted(n for n in os.listdir(folder) if n.endswith(layout.STREAM_SUFFIX) and not n.startswith("."))
    if len(names) > layout.MAX_STREAMS:
        raise RunFileError(f"{folder} has more than {layout.MAX_STREAMS:,} streams. Record a shorter run.")
    return names


def is_original_stream(name: str) -> bool:
    """Return whether a file is named as a recorder names its stream, unlike a copy or a file of the user's."""
    return _STREAM_NAME.fullmatch(name.removesuffix(layout.STREAM_SUFFIX)) is not None


def _read_folder(folder: Path) -> Run:
    try:
        manifest = read_manifest(folder)
        streams, torn = _read_streams(folder, manifest)
        logs = tuple(filter(None, map(read_io_log, sorted(folder.glob(f"io-*{layout.IO_SUFFIX}")))))
    except OSError as error:
        raise RunFileError(f"Cannot read {error.filename or folder}: {error.strerror}. Check the path.") from error
    emulation_path = folder / layout.EMULATION
    has_emulation = emulation_path.exists() and ownership.ran_emulation(folder)
    emulation = read_json(emulation_path, Emulation) if has_emulation else None
    attached = (folder / (layout.ATTACHED if manifest.version > 1 else layout.ATTACHED_1)).exists()
    attached |= any(stream.process.kind == "consumer" for stream in streams)
    return Run(manifest, streams, torn, attached, emulation, logs)


class _ReadStream(NamedTuple):
    stream: Stream
    reader: StreamReader


def _read_streams(folder: Path, manifest: Manifest) -> tuple[tuple[Stream, ...], tuple[str, ...]]:
    """Return one stream for each process, from the longest file that has it, and the names of the torn files."""
    longest: dict[ProcessInfo, _ReadStream] = {}
    torn = []
    for name in sorted(list_stream_files(folder), key=lambda name: not is_original_stream(name)):
        reader, is_original = StreamReader(folder / name), is_original_stream(name)
        stream = reader.read() if is_original else _read_copy(reader)
        if stream is None:
            if reader.torn and is_original:
                torn.append(name)
        elif known := longest.get(stream.process):
            if reader.offset > known.reader.offset:
                longest[stream.process] = _ReadStream(replace(stream, name=known.stream.name), reader)
        # An older copy belongs to a run that `--force` has replaced.
        elif is_original or hosts.start_unix_ns(stream) >= manifest.started:
            longest[stream.process] = _ReadStream(stream, reader)
    torn += [reader.path.name for _, reader in longest.values() if reader.torn]
    return tuple(stream for stream, _ in longest.values()), tuple(sorted(torn))


def _read_copy(reader: StreamReader) -> Stream | None:
    """Read a renamed stream under its original name, by which other streams know it. Return None for other files."""
    try:
        stream = reader.read()
    except (RunFileError, OSError):
        return None
    original_name = _STREAM_NAME.search(reader.path.name)
    return replace(stream, name=original_name[0]) if stream and original_name else stream


def _placeholder_manifest(path: Path) -> Manifest:
    has_trials = any((trial / layout.TRIAL).exists() for trial in ownership.list_trial_folders(path.parent))
    return Manifest(
        format=layout.FORMAT_NAME,
        version=1 if path.name == layout.MANIFEST_1 else layout.FORMAT_VERSION,
        unstall="",
        created="",
        command=(),
        python="",
        platform="",
        cpu=None,
        cores=None,
        cpu_limit=None,
        memory_limit_bytes=None,
        git_commit=None,
        sources=(),
        kind="benchmark" if has_trials else "run",
    )


def _not_a_run_error(folder: Path) -> RunFileError:
    if not folder.exists():
        return RunFileError(f"{folder} does not exist. Give the folder that `unstall run` printed.")
    if not folder.is_dir():
        return RunFileError(f"{folder} is a file, not a run. Give the run's folder.")
    nested = find_nested_runs(folder)
    advice = f"Did you mean {nested[-1]}?" if nested else "Give the folder that `unstall run` printed."
    return RunFileError(f"{folder} is not a run: it has no {layout.MANIFEST}. {advice}")
