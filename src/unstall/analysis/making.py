"""How long each batch took to make, and apart from that, what it cost to get workers going."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstall.analysis.groups import Group
from unstall.runfile.codes import Call

if TYPE_CHECKING:
    from unstall.runfile.run import Rows


class Starts(NamedTuple):
    """Typical seconds, over all the epochs."""

    started: int
    """How many workers."""
    launch: float
    """In the trainer, for each worker."""
    start_up: float
    """Then in all the workers at once, until they make batches at their usual speed."""
    refill: float
    """What a stream's first batch takes over the usual one. It is paid in every epoch, also by persistent workers."""


def split_making(group: Group, work: Rows, epoch_times: Rows) -> tuple[Rows, Starts]:
    """`work` are the workers' rows in order. What their first batches take over the usual goes to the starts."""
    if not len(work):
        starts, ends = group.times_of(Call.BATCH)
        return np.maximum(ends - starts, 0) / 1e9, _starts(group, 0)
    seconds: Rows = np.maximum(work["collated"] - work["start"], 0) / 1e9
    firsts = np.searchsorted(work["start"], _first_starts(group, epoch_times))
    usual = float(np.median(seconds))
    excess = max(float(np.sort(seconds[firsts])[(len(firsts) - 1) // 2]) - usual, 0)
    seconds[firsts] = np.maximum(seconds[firsts] - excess, np.minimum(seconds[firsts], usual))
    return seconds, _starts(group, excess)


def _first_starts(group: Group, epoch_times: Rows) -> Rows:
    """When each worker's first batch began; for a stream, its first of each epoch."""
    found = []
    for worker in group.workers:
        starts = worker.work["start"]
        epochs = np.searchsorted(epoch_times, starts, "right")
        found.append(starts[np.diff(epochs, prepend=-1) != 0] if group.source.iterable else starts[:1])
    return np.concatenate(found)


def _starts(group: Group, first_excess: float) -> Starts:
    opening, opened = map(np.sort, group.times_of(Call.OPENED))
    began = np.array([worker.work["start"][0] for worker in group.workers if len(worker.work)], np.int64)
    # The first indices are handed out just before `iter()` returns, so a worker may begin a little earlier.
    epoch = np.searchsorted(opening, began) - 1
    delays = began[epoch >= 0] - opened[epoch[epoch >= 0]]
    delay = max(float(np.median(delays)), 0) / 1e9 if len(delays) else 0
    launches = [launch.end - launch.start for launch in group.launches]
    launch = sum(launches) / len(launches) / 1e9 if launches else 0
    if group.source.iterable:
        return Starts(len(launches), launch, delay, first_excess)
    return Starts(len(launches), launch, delay + first_excess, 0)
