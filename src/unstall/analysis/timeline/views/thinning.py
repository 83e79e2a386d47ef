"""Reduce long sequences to a fixed size, and keep their extremes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.timeline.tracks.thinning import peaks

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray


def extremes(values: RowArray, limit: int) -> RowArray:
    """The positions of at most `limit` values, in order: both ends, and the least and greatest of each equal part."""
    if len(values) <= limit:
        return np.arange(len(values))
    parts = max(limit // 2 - 1, 1)
    return np.unique(np.concatenate([[0, len(values) - 1], peaks(values, parts), peaks(-values, parts)]))


def cuts(busy: RowArray, rest: RowArray, limit: int, kept: RowArray) -> RowArray:
    """Where the stretches begin, about `limit` at most. These stand alone: `kept`, and each part's longest call.

    So do the longest calls and the longest rests of all, since a part may have several.
    """
    count = len(busy)
    if count <= limit:
        return np.arange(count)
    parts, few = max(limit // 4, 1), max(limit // 16, 1)
    alone = np.concatenate([peaks(busy, parts), largest(busy, few), largest(rest, few), kept])
    found = np.unique(np.concatenate([np.arange(0, count, -(-count // parts)), alone, alone + 1]))
    return found[found < count]


def largest(values: RowArray, count: int) -> RowArray:
    """The positions of the `count` largest, largest first."""
    found = np.argpartition(values, -count)[-count:] if len(values) > count else np.arange(len(values))
    return found[np.argsort(-values[found], kind="stable")]
