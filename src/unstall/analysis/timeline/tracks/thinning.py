"""Keep a long run's trace small enough for a viewer, without losing its stalls."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.timeline.tracks.records import Slices

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray


def cap(counts: list[int], limit: int) -> int:
    """The most that each table may keep, so that together they keep `limit`. Short ones leave theirs to the rest."""
    for left, count in zip(range(len(counts), 0, -1), sorted(counts), strict=True):
        if count * left > limit:
            return max(limit // left, 1)
        limit -= count
    return max(counts, default=0)


def notable(lengths: RowArray, most: int) -> RowArray:
    """Which to keep: the first few as they come, the longest of each stretch, and then the longest of all."""
    if len(lengths) <= most:
        return np.ones(len(lengths), bool)
    kept = np.zeros(len(lengths), bool)
    kept[: most // 5] = True
    if most >= 5:
        kept[peaks(lengths, most // 5)] = True
    room = most - int(np.count_nonzero(kept))
    kept[np.argpartition(np.where(kept, -1, lengths), -room)[-room:]] = True
    return kept


def peaks(values: RowArray, count: int) -> RowArray:
    """The position of the largest value in each of at most `count` stretches."""
    width = -(-len(values) // count)
    padded = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    return padded.argmax(axis=1) + np.arange(0, len(values), width)  # type: ignore[no-any-return]


def merged(name: str, start: RowArray, end: RowArray, kept: RowArray, **totals: RowArray) -> Slices:
    """One slice for each unbroken run of the rows that are not kept, with the sums of `totals`."""
    rest = np.flatnonzero(~kept)
    firsts = np.flatnonzero(np.diff(rest, prepend=-2) > 1)
    sums = {key: np.add.reduceat(column[rest], firsts) for key, column in totals.items()}
    return Slices(name, start[rest[firsts]], np.maximum.reduceat(end[rest], firsts), sums)
