"""Read a run folder: finished, cut off or still growing. Nothing in it is unpickled or executed."""

from __future__ import annotations

import glob
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import msgspec

from unstall.common.errors import RunFileError
from unstall.runfile import host_runs, io_file, layout, masked, ownership
from unstall.runfile.emulation import Emulation
from unstall.runfile.json_document import read_document
from unstall.runfile.run import Manifest, Process, Run, Stream
from unstall.runfile.stream_file import StreamFile, check_version

_STREAM_NAME = re.compile(layout.STREAM_NAME)


def read_run(folder: Path) -> Run:
    """Read all of a run. Raises RunFileError if the folder is no run, is damaged or is too new.

    A folder that holds the runs of the hosts of one job is one run too.
    """
    parts = runs_inside(folder)
    if len(parts) < 2:
        return _read_folder(folder)
    if (run := host_runs.joined([_read_folder(part) for part in parts])) is None:
        raise RunFileError(not_a_run(folder))
    return run


def runs_inside(folder: Path) -> list[Path]:
    """The runs in a folder that is none itself."""
    if ownership.manifest_of(folder):
        return []
    return list(filter(ownership.manifest_of, (folder / part for part in sorted(glob.glob("*/", root_dir=folder)))))


def stream_names(folder: Path) -> list[str]:
    """Of the files that end as streams do, in order. Raises OSError if the folder cannot be listed."""
    # Names that start with a dot are the shadow files that macOS adds to archives and shared drives.
    names = sorted(n for n in os.listdir(folder) if n.endswith(layout.STREAM_SUFFIX) and not n.startswith("."))
    if len(names) > layout.MAX_STREAMS:
        raise RunFileError(f"{folder} has more than {layout.MAX_STREAMS:,} streams. Record a shorter run.")
    return names


def is_original(name: str) -> bool:
    """Whether a stream's file has the name that a recorder gives. If not, it is a copy or a file of the user's."""
    return _STREAM_NAME.fullmatch(name.removesuffix(layout.STREAM_SUFFIX)) is not None


def _read_folder(folder: Path) -> Run:
    try:
        manifest = read_manifest(folder)
        streams, torn = _read_streams(folder, manifest)
        logs = tuple(filter(None, map(io_file.read, sorted(folder.glob(f"io-*{layout.IO_SUFFIX}")))))
    except OSError as error:
        raise RunFileError(f"Cannot read {error.filename or folder}: {error.strerror}. Check the path.") from error
    result = folder / layout.EMULATION
    emulation = read_document(result, Emulation) if result.exists() and ownership.ran_emulation(folder) else None
    attached = (folder / (layout.ATTACHED if manifest.version > 1 else layout.ATTACHED_1)).exists()
    attached |= any(stream.process.kind == "consumer" for stream in streams)
    return Run(manifest, streams, torn, attached, emulation, logs)


def _read_streams(folder: Path, manifest: Manifest) -> tuple[tuple[Stream, ...], tuple[str, ...]]:
    """One for each process, from the longest file that has it; and the names of those that are torn."""
    chosen: dict[Process, tuple[Stream, StreamFile]] = {}
    torn = []
    for name in sorted(stream_names(folder), key=lambda name: not is_original(name)):
        file = StreamFile(folder / name)
        if (stream := file.read() if is_original(name) else _read_copy(file)) is None:
            torn += [name] if file.torn and is_original(name) else []
        elif (known := chosen.get(process := stream.process)) is not None:
            if file.offset > known[1].offset:
                chosen[process] = replace(stream, name=known[0].name), file
        # `--force` keeps the user's copies of the run that it replaces.
        elif is_original(name) or process.started + process.unix_offset >= manifest.started:
            chosen[process] = stream, file
    torn += [file.path.name for _, file in chosen.values() if file.torn]
    return tuple(stream for stream, _ in chosen.values()), tuple(sorted(torn))


def _read_copy(file: StreamFile) -> Stream | None:
    """Under the name by which other streams know it, if the file's name still has that. None if it is no stream."""
    try:
        stream = file.read()
    except (RunFileError, OSError):
        return None
    original = _STREAM_NAME.search(file.path.name)
    return replace(stream, name=original[0]) if stream and original else stream


def read_manifest(folder: Path) -> Manifest:
    """Raises RunFileError as `read_run` does. For one that was lost or damaged, all but the run's kind is unknown."""
    path = ownership.manifest_of(folder)
    if path is None or (os.path.lexists(path) and not path.is_file()):
        raise RunFileError(not_a_run(folder))
    if not path.exists() or ownership.is_blank(path):
        return _unknown_manifest(path)
    if path.stat().st_size > layout.MAX_MANIFEST_BYTES:
        raise RunFileError(f"{path} is over {layout.MAX_MANIFEST_BYTES >> 20} MiB, so it is no manifest of a run.")
    try:
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or fields.get("format") != layout.FORMAT_NAME:
            if path.name == layout.MANIFEST_1:  # format 1 had a name that programs use too
                return _unknown_manifest(path)
            raise RunFileError(f"{folder} is not a run: its {path.name} is another program's. Check the path.")
        check_version(path, fields.get("version"))
        return masked.manifest(msgspec.convert(fields, Manifest))
    except OSError as error:
        raise RunFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        if ownership.has_streams(folder):
            return _unknown_manifest(path)
        raise RunFileError(f"{path} is damaged: {error}. Restore it from a copy, or record the run again.") from error


def _unknown_manifest(path: Path) -> Manifest:
    has_trials = any((trial / layout.TRIAL).exists() for trial in ownership.trial_folders(path.parent))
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


def not_a_run(folder: Path) -> str:
    """Why the folder cannot be read as one."""
    if not folder.exists():
        return f"{folder} does not exist. Give the folder that `unstall run` printed."
    if not folder.is_dir():
        return f"{folder} is a file, not a run. Give the run's folder."
    problem = f"{folder} is not a run: it has no {layout.MANIFEST}."
    if inside := runs_inside(folder):
        return f"{problem} Did you mean {inside[-1]}?"
    return f"{problem} Give the folder that `unstall run` printed."
