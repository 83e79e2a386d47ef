"""Follow a growing run, and read each part of it once."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from unstall.common.errors import RunFileError, UsageError
from unstall.runfile import reader
from unstall.runfile.run import Stream
from unstall.runfile.stream_reader import StreamReader

_PIECE_BYTES = 2 << 20  # bounds the memory needed to catch up with a long run
# A folder's modification time is coarse, so a file can be added this long after it without moving it.
_SETTLE_SECONDS = 3
# A network file system may show an old modification time, so the folder is listed this often regardless.
_RELIST_SECONDS = 30


class _Listing(NamedTuple):
    """When a folder was last listed, and since when it has had its modification time. Both are monotonic seconds."""

    mtime_ns: int
    unchanged_since: float
    listed_at: float


class RunTail:
    """Follows one run, or a folder with a run from each host. It raises RunFileError as `read_run` does."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = reader.read_manifest(self._run_folders()[0])
        if self.manifest.kind == "benchmark":
            raise UsageError(f"{folder} is a benchmark, which cannot be followed. Read it with `unstall report`.")
        self.modified = 0.0
        """When a stream was last written, in seconds since 1970."""
        self._readers: dict[str, StreamReader] = {}
        # Only hashes are kept of the streams that are over, because a long run can have very many.
        self._seen_file_hashes: set[int] = set()
        self._name_hash_by_process_hash: dict[int, int] = {}
        self._listings: dict[Path, _Listing] = {}
        self._folder_by_rank: dict[int, Path] = {}
        self._ranks_have_moved = False

    def read(self) -> Iterator[Stream]:
        """Yield pieces of streams that hold only new events and rows. A consumer's come before its workers'."""
        try:
            for folder in self._run_folders():
                self._open_new_streams(folder)
            for name, stream_reader in list(self._readers.items()):
                yield from self._read_pieces(name, stream_reader)
        except OSError as error:
            raise RunFileError(
                f"Cannot read {error.filename or self.folder}: {error.strerror}. Check that the run is still there."
            ) from error

    def close(self, name: str) -> None:
        """Stop reading the named stream."""
        self._readers.pop(name, None)

    def _run_folders(self) -> list[Path]:
        return reader.find_nested_runs(self.folder) or [self.folder]

    def _read_pieces(self, name: str, stream_reader: StreamReader) -> Iterator[Stream]:
        status = os.stat(stream_reader.path)
        self.modified = max(self.modified, status.st_mtime)
        while name in self._readers and stream_reader.offset < status.st_size:
            piece = stream_reader.read(min(stream_reader.offset + _PIECE_BYTES, status.st_size))
            if piece is None:
                return
            is_copy = self._name_hash_by_process_hash.setdefault(hash(piece.process), hash(name)) != hash(name)
            if is_copy:
                self.close(name)
                return
            self._check_folders_are_one_job(piece, stream_reader.path.parent)
            yield piece

    def _check_folders_are_one_job(self, piece: Stream, folder: Path) -> None:
        """Raise RunFileError if a rank appears in a second folder, unless a restart of the job has moved it."""
        if self._ranks_have_moved:
            return
        if any(self._folder_by_rank.setdefault(source.rank, folder) != folder for source in piece.sources.values()):
            reader.read_run(self.folder)
            self._ranks_have_moved = True

    def _open_new_streams(self, folder: Path) -> None:
        mtime_ns, now = os.stat(folder).st_mtime_ns, time.monotonic()
        last, unchanged_since = self._listings.get(folder), now
        if last is None:
            reader.read_manifest(folder)  # refuses a format that is too new
        elif last.mtime_ns == mtime_ns:
            unchanged_since = last.unchanged_since
            if last.listed_at - unchanged_since > _SETTLE_SECONDS and now - last.listed_at < _RELIST_SECONDS:
                return
        self._listings[folder] = _Listing(mtime_ns, unchanged_since, now)
        for name in reader.list_stream_files(folder):
            if hash(name) not in self._seen_file_hashes and reader.is_original_stream(name):
                self._seen_file_hashes.add(hash(name))
                path = folder / name
                self._readers[path.stem] = StreamReader(path)
