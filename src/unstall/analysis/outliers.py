"""The few batches that took workers many times the usual. Their time is one stage's, and not spread over all."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstall.analysis import moments
from unstall.analysis.observed import Observed
from unstall.analysis.result import Stage
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.analysis.batch_times import Intervals
    from unstall.runfile.run import Rows

_FACTOR, _RARE = 4, 0.25
_LONE_SECONDS = 1  # a single shorter one may be the machine's doing
_OF_THE_WORK, _OF_THE_WAIT = 0.3, 0.5


class Outliers(NamedTuple):
    seconds: Rows
    """What each of them took."""
    usual_seconds: float
    share: float
    """The part of all the work that they took beyond the usual."""
    stage: Stage | None
    """The function that was sampled most meanwhile."""


def find(observed: Observed) -> Outliers | None:
    """None if there are none that matter."""
    if not len(observed.work):
        return None
    times = observed.making
    usual = float(np.median(times))
    step = observed.loader.step_percentiles.p50 if observed.loader.step_percentiles else 0
    # One that the queue of ready batches can cover holds nothing up.
    slow = times > max(_FACTOR * usual, step * (observed.source.num_workers or 1))
    count, excess = int(slow.sum()), float((times[slow] - usual).sum())
    is_long = excess >= _LONE_SECONDS
    is_costly = excess >= _OF_THE_WORK * times.sum() or (is_long and excess >= _OF_THE_WAIT * observed.starved)
    if not (is_costly and 2 - is_long <= count <= _RARE * len(times)):
        return None

    def slow_batches(stream: Stream) -> Intervals:
        rows = stream.work[slow[np.searchsorted(observed.work["start"], stream.work["start"])]]
        return rows["start"], rows["collated"]

    return Outliers(times[slow], usual, excess / float(times.sum()), moments.stage_during(observed, slow_batches))
