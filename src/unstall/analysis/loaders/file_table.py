"""Hold all the file calls that `--io` recorded in one table, and work out the figures of any selection of them."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.loaders.figures import percentiles
from unstall.analysis.result import FileCalls
from unstall.runfile.codes import MAPS, OPENS, OPERATIONS, READS, WRITES
from unstall.runfile.run import IoLog

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_UNNAMED = "(a file whose name was lost)"
# More sibling folders with one kind of file are the classes or shards of a dataset, and are shown as one.
_MAX_SIBLING_FOLDERS = 4
# A longer ending of a file's name is part of the name, and tells no type.
_MAX_SUFFIX_LENGTH = 10


class FileCallTable:
    """One row for each file call of the run, log after log. Its methods take selections as arrays of row numbers."""

    def __init__(self, logs: Sequence[IoLog]) -> None:
        def join_column(name: str) -> RowArray:
            return np.concatenate([np.zeros(0, np.int8), *(log.calls[name] for log in logs)])

        self.logs = logs
        self.log_starts = np.cumsum([0, *(len(log.calls) for log in logs)])
        """The first row of each log, and then the number of rows."""
        self.operation, self.size, self.start = join_column("operation"), join_column("size"), join_column("start")
        self.nanoseconds = np.maximum(join_column("end") - self.start, 0)
        self.paths, self.file = _number_paths(logs, join_column("file"))
        """The distinct paths, and for each row the position of its file among them."""
        self.patterns, self.pattern_by_file = _group_into_patterns(self.paths)
        self._is_read = np.isin(self.operation, READS) & (self.size > 0)
        self._is_sequential = np.zeros(len(self.file), np.int8)
        """For a read: 1 if it goes on where the last one ended, 0 if not, and -1 if its offset is not known."""
        for first_row, log in zip(self.log_starts.tolist(), logs, strict=False):
            self._mark_sequential_reads(first_row, log.calls)

    def is_opening(self, rows: RowArray | slice) -> RowArray:
        """Return for each of the calls whether it opened a file with success."""
        opened: RowArray = np.isin(self.operation[rows], OPENS) & (self.size[rows] == 0)
        return opened

    def seconds_open(self, rows: RowArray) -> float:
        """Return the time from each opening in these rows to its process's last call on the file before the next."""
        log_numbers = np.searchsorted(self.log_starts, rows, "right")
        order = np.lexsort((rows, self.file[rows], log_numbers))
        rows, log_numbers = rows[order], log_numbers[order]
        is_other_file = (np.diff(log_numbers, prepend=-1) != 0) | (np.diff(self.file[rows], prepend=-1) != 0)
        openings = np.flatnonzero(is_other_file | self.is_opening(rows))
        ends = np.maximum.reduceat(self.start[rows] + self.nanoseconds[rows], openings)
        return float((ends - self.start[rows[openings]]).sum(dtype=float)) / 1e9

    def measure(self, rows: RowArray, name: str, location: str | None = None) -> FileCalls:
        """Return the figures of these calls, under the given name and location."""
        operations, sizes, reads = self.operation[rows], np.maximum(self.size[rows], 0), rows[self._is_read[rows]]
        counts = np.bincount(operations, minlength=len(OPERATIONS) + 1)[1:].tolist()
        is_sequential = self._is_sequential[reads][self._is_sequential[reads] >= 0]
        return FileCalls(
            name=name,
            location=location,
            files=len(np.unique(self.file[rows])),
            operations={operation: count for operation, count in zip(OPERATIONS, counts, strict=True) if count},
            seconds=float(self.nanoseconds[rows].sum(dtype=float)) / 1e9,
            read_bytes=int(self.size[reads].sum()),
            written_bytes=int(sizes[np.isin(operations, WRITES)].sum()),
            mapped_bytes=int(sizes[np.isin(operations, MAPS)].sum()),
            request_bytes=percentiles(self.size[reads], interpolate=False) if len(reads) else None,
            latency=percentiles(self.nanoseconds[reads] / 1e9, interpolate=False) if len(reads) else None,
            sequential_fraction=float(is_sequential.mean()) if len(is_sequential) else None,
        )

    def slowest_groups(self, rows: RowArray, groups: RowArray, limit: int) -> Iterator[tuple[int, RowArray]]:
        """Yield the number and the rows of the groups whose calls took longest. `groups` has a number for each row."""
        counts = np.bincount(groups)
        # One is added so that a group of calls which took no time still comes before an empty group.
        slowest = np.argsort(-np.bincount(groups, self.nanoseconds[rows] + 1), kind="stable")[:limit]
        order, ends = np.argsort(groups, kind="stable"), np.cumsum(counts)
        for group in slowest.tolist():
            if counts[group]:
                yield group, rows[order[ends[group] - counts[group] : ends[group]]]

    def _mark_sequential_reads(self, first_row: int, calls: RowArray) -> None:
        log_rows = slice(first_row, first_row + len(calls))
        files, is_read = self.file[log_rows], self._is_read[log_rows]
        # An opening counts as a read that ends at offset 0.
        positions = np.flatnonzero(is_read | self.is_opening(log_rows))
        positions = positions[np.argsort(files[positions], kind="stable")]
        offsets = calls["offset"][positions]
        ends = np.where(is_read[positions], offsets + calls["size"][positions], 0)
        expected = np.where(np.diff(files[positions], prepend=-1) == 0, np.roll(ends, 1), 0)
        self._is_sequential[log_rows][positions] = np.where(offsets < 0, -1, offsets == expected)


def _number_paths(logs: Sequence[IoLog], file_ids: RowArray) -> tuple[list[str], RowArray]:
    """Return the distinct paths of the file ids, and each id's position among them. Two spellings are one path."""
    path_by_id = {file_id: path for log in logs for file_id, path in log.paths.items()}
    distinct_ids, id_positions = np.unique(file_ids, return_inverse=True)
    positions: dict[str, int] = {}
    paths = (
        posixpath.normpath(path_by_id.get(file_id, _UNNAMED)).replace("//", "/") for file_id in distinct_ids.tolist()
    )
    path_positions = np.array([positions.setdefault(path, len(positions)) for path in paths], np.int32)
    return list(positions), path_positions[id_positions]


def _group_into_patterns(paths: list[str]) -> tuple[list[str], RowArray]:
    """Return patterns such as `/data/train/*/*.jpg`, and each path's position in them. A lone file keeps its name."""
    folders_and_suffixes = [
        (folder, _type_suffix(name)) for folder, _, name in (path.rpartition("/") for path in paths)
    ]
    siblings: dict[tuple[str, str], list[str]] = defaultdict(list)
    for folder, suffix in dict.fromkeys(folders_and_suffixes):
        siblings[folder.rpartition("/")[0], suffix].append(folder)
    position_by_pattern: dict[str, int] = {}
    positions: dict[tuple[str, str], int] = {}
    for (parent, suffix), folders in siblings.items():
        for folder in folders:
            pattern = f"{parent}/*/*{suffix}" if len(folders) > _MAX_SIBLING_FOLDERS else f"{folder}/*{suffix}"
            positions[folder, suffix] = position_by_pattern.setdefault(pattern, len(position_by_pattern))
    patterns = list(position_by_pattern)
    pattern_by_file = np.array([positions[pair] for pair in folders_and_suffixes], np.int32)
    for lone_file in np.flatnonzero(np.bincount(pattern_by_file)[pattern_by_file] == 1).tolist():
        patterns[pattern_by_file[lone_file]] = paths[lone_file]
    return patterns, pattern_by_file


def _type_suffix(name: str) -> str:
    """Return the ending that tells a file's type. A shard's number, as in `train.tfrecord-00007-of-01024`, is none."""
    suffix = name[name.rfind(".") :] if "." in name[1:] else ""
    return suffix if len(suffix) <= _MAX_SUFFIX_LENGTH and not re.search(r"\d\d", suffix) else ""
