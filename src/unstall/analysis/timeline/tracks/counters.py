"""Rates and readings over time."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.timeline.tracks import thinning
from unstall.analysis.timeline.tracks.loaders import Reading
from unstall.analysis.timeline.tracks.records import Counter
from unstall.runfile.codes import CallKind
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

MAX_POINTS = 2000
_BATCHES_A_POINT = 8  # workers deliver in bursts, so the rate of one batch says little
_RATES = (("cpu", "CPU", "cores", 1e-9), ("read", "reads", "bytes/s", 1), ("storage_read", "disk reads", "bytes/s", 1))


def of_loader(reading: Reading) -> list[Counter]:
    """Over windows that run from one request for a batch to a later one."""
    calls = reading.part.calls
    is_batch = calls["kind"] == CallKind.BATCH
    if not is_batch.any():
        return []
    asked, first, last = np.sort(calls["start"][is_batch]), calls["start"].min(), calls["end"].max()
    count = min(max(len(asked) // _BATCHES_A_POINT, 1), MAX_POINTS)
    grid = first + (last - first) // count * np.arange(1, count)
    edges = np.unique([first, *np.append(asked, last)[np.searchsorted(asked, grid)], last])
    if len(edges) < 2:
        return []

    def per_second(times: RowArray, amounts: RowArray) -> RowArray:
        sums = np.bincount(np.searchsorted(edges[1:-1], times, "right"), amounts, len(edges) - 1)
        return np.append(sums / np.diff(edges) * 1e9, 0)

    found, samples = [], calls["samples"][is_batch]
    if (samples >= 0).all():
        found.append(Counter(reading.label, "samples/s", edges, per_second(calls["start"][is_batch], samples)))
    if len(waits := reading.part.relayed if reading.is_background else calls):
        waited = per_second(waits["start"], (waits["end"] - waits["start"]) / 1e9)
        found.append(Counter(reading.label, "wait %", edges, 100 * np.clip(waited, 0, 1)))
    return found


def of_host(system: Stream) -> list[Counter]:
    """Of the program's processes together, and of each GPU."""
    found = [_readings("memory", "bytes", system.usage, "memory")]
    for column, name, unit, scale in _RATES:
        known = system.usage[system.usage[column] >= 0]
        # A total falls back when a process is orphaned.
        rates = np.maximum(np.diff(known[column]), 0) / np.maximum(np.diff(known["time"]), 1) * 1e9 * scale
        found.append(_thinned(name, unit, known["time"][:-1], rates))
    for index in sorted(system.cards):
        rows = system.gpu[system.gpu["gpu"] == index]
        found.append(_readings(f"GPU {index}", "utilisation %", rows, "utilisation"))
        found.append(_readings(f"GPU {index}", "memory bytes", rows, "memory"))
    return [counter for counter in found if len(counter.times)]


def _readings(name: str, unit: str, rows: RowArray, column: str) -> Counter:
    known = rows[rows[column] >= 0]
    return _thinned(name, unit, known["time"], known[column])


def _thinned(name: str, unit: str, times: RowArray, values: RowArray) -> Counter:
    """The highest and the lowest value of each stretch are kept, for a stall may show as either."""
    if len(times) <= MAX_POINTS:
        return Counter(name, unit, times, values)
    kept = np.union1d(*(thinning.peaks(signed, MAX_POINTS // 2) for signed in (values, -values)))
    return Counter(name, unit, times[kept], values[kept])
