"""Choose which rows of a long table to draw, so that a drawing stays small and no stall is lost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

RULE = "The first, the longest of each stretch and the longest of all are kept."


def keep_notable(durations: RowArray, limit: int, pauses: RowArray | None = None) -> RowArray:
    """Return a mask that keeps at most `limit` spans.

    A fifth of them are the first spans, a fifth are the longest of each equal stretch, and the rest are the longest of
    all. Given the `pauses` that follow the spans, a tenth are the spans before the longest pauses.
    """
    if len(durations) <= limit:
        return np.ones(len(durations), bool)
    kept = np.zeros(len(durations), bool)
    if fifth := limit // 5:
        kept[:fifth] = True
        kept[_peaks(durations, fifth)] = True
    if pauses is not None and limit >= 10 and pauses.any():
        kept[largest(pauses, limit // 10)] = True
    kept[largest(np.where(kept, -1, durations), limit - int(np.count_nonzero(kept)))] = True
    return kept


def keep_extremes(values: RowArray, limit: int) -> RowArray:
    """Return at most `limit` indexes in order: both ends, and the lowest and highest value of each equal stretch."""
    if len(values) <= limit:
        return np.arange(len(values))
    stretches = max(limit // 2 - 1, 1)
    return np.unique(np.concatenate([[0, len(values) - 1], _peaks(values, stretches), _peaks(-values, stretches)]))


def largest(values: RowArray, count: int) -> RowArray:
    """Return the indexes of the `count` largest values, the largest first. `count` is at least 1."""
    indexes = np.argpartition(values, -count)[-count:] if len(values) > count else np.arange(len(values))
    return indexes[np.argsort(-values[indexes], kind="stable")]


def fair_limit(lengths: Sequence[int], total: int) -> int:
    """Return how many rows each of several tables may keep, so that they keep `total` together.

    A table that is shorter than its share leaves the remainder to the longer ones.
    """
    for tables_left, length in zip(range(len(lengths), 0, -1), sorted(lengths), strict=True):
        if length * tables_left > total:
            return max(total // tables_left, 1)
        total -= length
    return max(lengths, default=0)


def _peaks(values: RowArray, stretches: int) -> RowArray:
    """Return the index of the largest value in each of at most so many equal stretches."""
    width = -(-len(values) // stretches)
    padded = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    indexes: RowArray = padded.argmax(axis=1) + np.arange(0, len(values), width)
    return indexes
