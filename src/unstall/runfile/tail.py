"""Read what a growing run has gained, and nothing twice."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path

from unstall.common.errors import RunFileError, UsageError
from unstall.runfile import reader
from unstall.runfile.run import Stream
from unstall.runfile.stream_file import StreamFile

_PIECE_BYTES = 2 << 20
_SETTLED_SECONDS = 3  # a folder's time of change is coarse, so a file may be added without moving it
_LIST_ANYWAY_SECONDS = 30  # and a network file system may show an old one


class Tail:
    """Of one run, or of a folder with a run from each host. Raises RunFileError as `reader.read_run` does."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = reader.read_manifest((reader.runs_inside(folder) or [folder])[0])
        if self.manifest.kind == "benchmark":
            raise UsageError(f"{folder} is a benchmark, which cannot be followed. Read it with `unstall report`.")
        self.modified = 0.0
        """When a stream was last written, in seconds since 1970."""
        self._files: dict[str, StreamFile] = {}
        self._seen: set[int] = set()
        """Hashes are all that is kept of a stream that is over."""
        self._names: dict[int, int] = {}
        self._listed: dict[Path, tuple[int, float, float]] = {}
        self._homes: dict[int, Path] = {}
        self._has_moved_ranks = False

    def read(self) -> Iterator[Stream]:
        """Pieces of streams, each with only its new events and rows. A trainer's come before its workers'."""
        try:
            for folder in reader.runs_inside(self.folder) or [self.folder]:
                self._find_files(folder)
            for name, file in list(self._files.items()):
                status = os.stat(file.path)
                self.modified = max(self.modified, status.st_mtime)
                while name in self._files and file.offset < status.st_size:
                    if (piece := file.read(min(file.offset + _PIECE_BYTES, status.st_size))) is None:
                        break
                    if self._names.setdefault(hash(piece.process), hash(name)) != hash(name):  # a copy
                        self.close(name)
                        break
                    home = file.path.parent
                    if not self._has_moved_ranks and any(
                        self._homes.setdefault(s.rank, home) != home for s in piece.sources.values()
                    ):
                        reader.read_run(self.folder)  # which raises, unless a restart has moved ranks to other folders
                        self._has_moved_ranks = True
                    yield piece
        except OSError as error:
            raise RunFileError(
                f"Cannot read {error.filename or self.folder}: {error.strerror}. Check that the run is still there."
            ) from error

    def close(self, name: str) -> None:
        """Read no more of a stream."""
        self._files.pop(name, None)

    def _find_files(self, folder: Path) -> None:
        changed, now = os.stat(folder).st_mtime_ns, time.monotonic()
        known, since, listed = self._listed.get(folder, (None, now, now))
        if changed == known and listed - since > _SETTLED_SECONDS and now - listed < _LIST_ANYWAY_SECONDS:
            return
        if known is None:
            reader.read_manifest(folder)
        self._listed[folder] = (changed, since if changed == known else now, now)
        for name in reader.stream_names(folder):
            if hash(name) not in self._seen and reader.is_original(name):
                self._seen.add(hash(name))
                file = StreamFile(folder / name)
                self._files[file.path.stem] = file
