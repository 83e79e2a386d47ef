"""Read a run folder: finished, cut off or still growing. Nothing in it is unpickled or executed."""

from __future__ import annotations

import glob
import json
import os
from pathlib import Path

import msgspec

from unstall.model.emulation import Emulation
from unstall.model.errors import RunFileError
from unstall.model.run import Manifest, Run
from unstall.runfile import io_file, layout, masked
from unstall.runfile.json_document import read_document
from unstall.runfile.stream_file import StreamFile, check_version


def read_run(folder: Path) -> Run:
    """Read all of a run. Raises RunFileError if the folder is no run, is damaged or is too new.

    A folder that holds the runs of different ranks, as from the hosts of one job, is one run too.
    """
    parts = runs_inside(folder)
    if len(parts) < 2:
        return _read_folder(folder)
    runs: list[Run] = []
    ranks: set[int] = set()
    for part in parts:
        runs.append(run := _read_folder(part))
        own = {source.rank for stream in run.streams for source in stream.sources.values()}
        if not own or own & ranks:
            raise RunFileError(not_a_run(folder))
        ranks |= own
    streams, torn, logs = (tuple(x for run in runs for x in getattr(run, name)) for name in ("streams", "torn", "io"))
    return Run(runs[0].manifest, streams, torn, attached=any(run.attached for run in runs), io=logs)


def runs_inside(folder: Path) -> list[Path]:
    """The runs in a folder that is none itself."""
    if os.path.exists(folder / layout.MANIFEST):
        return []
    return [(folder / part).parent for part in sorted(glob.glob(f"*/{layout.MANIFEST}", root_dir=folder))]


def stream_names(folder: Path) -> list[str]:
    """In order. Raises OSError if the folder cannot be listed."""
    # Names that start with a dot are the shadow files that macOS adds to archives and shared drives.
    names = sorted(n for n in os.listdir(folder) if n.endswith(layout.STREAM_SUFFIX) and not n.startswith("."))
    if len(names) > layout.MAX_STREAMS:
        raise RunFileError(f"{folder} has more than {layout.MAX_STREAMS:,} streams. Record a shorter run.")
    return names


def _read_folder(folder: Path) -> Run:
    try:
        manifest = read_manifest(folder)
        streams, torn = [], []
        for name in stream_names(folder):
            file = StreamFile(folder / name)
            if (stream := file.read()) is not None:
                streams.append(stream)
            if file.torn:
                torn.append(name)
        logs = tuple(filter(None, map(io_file.read, sorted(folder.glob(f"io-*{layout.IO_SUFFIX}")))))
    except OSError as error:
        raise RunFileError(f"Cannot read {error.filename or folder}: {error.strerror}. Check the path.") from error
    result = folder / layout.EMULATION
    emulation = read_document(result, Emulation) if result.exists() else None
    return Run(manifest, tuple(streams), tuple(torn), (folder / layout.ATTACHED).exists(), emulation, logs)


def read_manifest(folder: Path) -> Manifest:
    """Raises RunFileError as `read_run` does."""
    path = folder / layout.MANIFEST
    if not path.is_file():
        raise RunFileError(not_a_run(folder))
    if path.stat().st_size > layout.MAX_MANIFEST_BYTES:
        raise RunFileError(f"{path} is over {layout.MAX_MANIFEST_BYTES >> 20} MiB, so it is no manifest of a run.")
    try:
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or fields.get("format") != layout.FORMAT_NAME:
            raise RunFileError(f"{folder} is not a run: its {path.name} is another program's. Check the path.")
        check_version(path, fields.get("version"))
        return masked.manifest(msgspec.convert(fields, Manifest))
    except OSError as error:
        raise RunFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise RunFileError(f"{path} is damaged: {error}. Restore it from a copy, or record the run again.") from error


def not_a_run(folder: Path) -> str:
    """Why the folder cannot be read as one."""
    if not folder.exists():
        return f"{folder} does not exist. Give the folder that `unstall run` printed."
    if not folder.is_dir():
        return f"{folder} is a file, not a run. Give the run's folder."
    problem = f"{folder} is not a run: it has no {layout.MANIFEST}."
    if inside := sorted(folder.glob("*/" + layout.MANIFEST)):
        return f"{problem} Did you mean {inside[-1].parent}?"
    return f"{problem} Give the folder that `unstall run` printed."
