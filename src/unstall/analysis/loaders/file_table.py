"""All of a run's file calls in one table, and the figures of any part of it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.result import FileCalls, Percentiles
from unstall.runfile.codes import MAPS, OPENS, OPERATIONS, READS, WRITES
from unstall.runfile.run import IoLog

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_UNNAMED = "(a file whose name was lost)"
_MAX_FOLDERS = 4  # of one parent and kind; more are shown as one


class FileCallTable:
    """One entry for each call, log after log. `file` is a position in `paths`."""

    def __init__(self, logs: Sequence[IoLog]) -> None:
        self.logs = logs
        self.firsts = np.cumsum([0, *(len(log.calls) for log in logs)])
        """Where each log's calls begin."""

        def column(name: str) -> RowArray:
            return np.concatenate([np.zeros(0, np.int8), *(log.calls[name] for log in logs)])

        self.operation, self.size = column("operation"), column("size")
        self.start = column("start")
        self.nanoseconds = np.maximum(column("end") - self.start, 0)
        known = {number: path for log in logs for number, path in log.paths.items()}
        numbers, inverse = np.unique(column("file"), return_inverse=True)
        places: dict[str, int] = {}
        plain = (posixpath.normpath(known.get(number, _UNNAMED)).replace("//", "/") for number in numbers.tolist())
        self.file = np.array([places.setdefault(path, len(places)) for path in plain], np.int32)[inverse]
        self.paths = list(places)
        self.kinds, self.kind_of = _kinds(self.paths)
        self.is_read = np.isin(self.operation, READS) & (self.size > 0)
        self.in_order = np.zeros(len(self.file), np.int8)
        """For a read: 1 if it goes on where the last ended, 0 if not, and -1 if its offset is not known."""
        for first, log in zip(self.firsts.tolist(), logs, strict=False):
            self._find_order(first, log.calls)

    def _find_order(self, first: int, calls: RowArray) -> None:
        own = slice(first, first + len(calls))
        at = np.flatnonzero(self.is_read[own] | self.opens(own))
        at = at[np.argsort(self.file[own][at], kind="stable")]
        files, offsets = self.file[own][at], calls["offset"][at]
        ends = np.where(self.is_read[own][at], offsets + calls["size"][at], 0)
        expected = np.where(np.diff(files, prepend=-1) == 0, np.roll(ends, 1), 0)
        self.in_order[own][at] = np.where(offsets < 0, -1, offsets == expected)

    def opens(self, rows: RowArray | slice) -> RowArray:
        """Which of these calls opened a file."""
        opened: RowArray = np.isin(self.operation[rows], OPENS) & (self.size[rows] == 0)
        return opened

    def seconds_open(self, rows: RowArray) -> float:
        """From each opening among these calls to its process's last call on that file before the next opening."""
        logs = np.searchsorted(self.firsts, rows, "right")
        order = np.lexsort((rows, self.file[rows], logs))
        rows, logs = rows[order], logs[order]
        is_new = (np.diff(logs, prepend=-1) != 0) | (np.diff(self.file[rows], prepend=-1) != 0)
        firsts = np.flatnonzero(is_new | self.opens(rows))
        ends = np.maximum.reduceat(self.start[rows] + self.nanoseconds[rows], firsts)
        return float((ends - self.start[rows[firsts]]).sum(dtype=float)) / 1e9

    def figures(self, rows: RowArray, name: str, location: str | None = None) -> FileCalls:
        """Of the calls at these positions."""
        operations, sizes, reads = self.operation[rows], np.maximum(self.size[rows], 0), rows[self.is_read[rows]]
        counts = np.bincount(operations, minlength=len(OPERATIONS) + 1)[1:].tolist()
        ordered = self.in_order[reads][self.in_order[reads] >= 0]
        return FileCalls(
            name=name,
            location=location,
            files=len(np.unique(self.file[rows])),
            operations={operation: count for operation, count in zip(OPERATIONS, counts, strict=True) if count},
            seconds=float(self.nanoseconds[rows].sum(dtype=float)) / 1e9,
            read_bytes=int(self.size[reads].sum()),
            written_bytes=int(sizes[np.isin(operations, WRITES)].sum()),
            mapped_bytes=int(sizes[np.isin(operations, MAPS)].sum()),
            request_bytes=_percentiles(self.size[reads]),
            latency=_percentiles(self.nanoseconds[reads] / 1e9),
            sequential_fraction=float(ordered.mean()) if len(ordered) else None,
        )

    def slowest(self, rows: RowArray, keys: RowArray, most: int) -> Iterator[tuple[int, RowArray]]:
        """The keys whose calls took longest, each with its part of `rows`. Keys are small numbers, one for each row."""
        counts = np.bincount(keys)
        top = np.argsort(-np.bincount(keys, self.nanoseconds[rows] + 1), kind="stable")[:most]
        order, ends = np.argsort(keys, kind="stable"), np.cumsum(counts)
        return ((key, rows[order[ends[key] - counts[key] : ends[key]]]) for key in top.tolist() if counts[key])


def _percentiles(values: RowArray) -> Percentiles | None:
    if not len(values):
        return None
    p50, p90, p99, most = np.percentile(values, [50, 90, 99, 100], method="inverted_cdf").tolist()
    return Percentiles(p50=p50, p90=p90, p99=p99, max=most)


def _kinds(paths: list[str]) -> tuple[list[str], RowArray]:
    """Patterns such as `/data/train/*/*.jpg`, and each path's position among them. A lone file keeps its name."""
    own = [(folder, _suffix(name)) for folder, _, name in (path.rpartition("/") for path in paths)]
    siblings: dict[tuple[str, str], list[str]] = {}
    for folder, suffix in dict.fromkeys(own):
        siblings.setdefault((folder.rpartition("/")[0], suffix), []).append(folder)
    places: dict[str, int] = {}
    place_of = {
        (folder, suffix): places.setdefault(
            f"{f'{parent}/*' if len(folders) > _MAX_FOLDERS else folder}/*{suffix}", len(places)
        )
        for (parent, suffix), folders in siblings.items()
        for folder in folders
    }
    kinds, kind_of = list(places), np.array([place_of[one] for one in own], np.int32)
    for at in np.flatnonzero(np.bincount(kind_of)[kind_of] == 1).tolist():
        kinds[kind_of[at]] = paths[at]
    return kinds, kind_of


def _suffix(name: str) -> str:
    """None for a shard's number, as in `train.tfrecord-00007-of-01024`."""
    suffix = name[name.rfind(".") :] if "." in name[1:] else ""
    return suffix if len(suffix) <= 10 and not re.search(r"\d\d", suffix) else ""
