"""A viewer drops a slice that overlaps another on its track without lying inside it. So those get further lanes."""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.timeline.tracks.records import Slices, Track

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

    Spans = tuple[RowArray, RowArray]

_NONE = np.zeros(0, np.int64)
_NEVER = np.iinfo(np.int64).max


def split(track: Track) -> list[tuple[Slices, RowArray]]:
    """Its slices with the lane of each. In lane 0 the layers nest; in the others nothing overlaps at all."""
    above: list[Spans] = []
    found: list[tuple[Slices, RowArray]] = []
    used = 0
    for layer in track.layers:
        start, end = bounds(layer)
        order = np.lexsort((end, start))
        fits = np.ones(len(order), bool)
        for spans in above:
            fits &= _relate(start[order], end[order], spans)[1]
        lanes = np.ones(len(order), np.int64)
        lanes[order[fits]] = _side_by_side(start[order[fits]], end[order[fits]])
        first, rest = order[lanes[order] == 0], order[lanes[order] != 0]
        lanes[rest] = used + 1 + _side_by_side(start[rest], end[rest])
        used = max(used, int(lanes.max(initial=0)))
        above.append((start[first], end[first]))
        found += zip(layer, np.split(lanes, np.cumsum([len(slices) for slices in layer], dtype=int)), strict=False)
    return found


def bounds(layer: list[Slices]) -> Spans:
    """The starts and the ends of all its slices."""
    return np.concatenate([_NONE, *(s.start for s in layer)]), np.concatenate([_NONE, *(s.end for s in layer)])


def inside(start: RowArray, end: RowArray, layer: list[Slices]) -> RowArray:
    """Which of the spans lie within a slice of the layer."""
    starts, ends = bounds(layer)
    order = np.lexsort((ends, starts))
    return _relate(start, end, (starts[order], ends[order]))[0]


def _relate(start: RowArray, end: RowArray, spans: Spans) -> tuple[RowArray, RowArray]:
    """Which lie inside one of the ordered spans, and which either do so or touch none."""
    after = np.searchsorted(spans[0], start, "right")
    reach, following = np.append(-_NEVER, spans[1])[after], np.append(spans[0], _NEVER)[after]
    within = end <= reach
    return within, within | ((start >= reach) & (end <= following))


def _side_by_side(start: RowArray, end: RowArray) -> RowArray:
    """For ordered spans, the lowest lane that is free when each begins."""
    if (start[1:] >= end[:-1]).all():
        return np.zeros(len(start), np.int64)
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    lanes = []
    for begins, ends in zip(start.tolist(), end.tolist(), strict=True):
        while busy and busy[0][0] <= begins:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lanes.append(heapq.heappop(free) if free else len(busy))
        heapq.heappush(busy, (ends, lanes[-1]))
    return np.array(lanes, np.int64)
