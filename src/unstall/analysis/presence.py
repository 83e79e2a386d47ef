"""Find for how much of a job's time each rank took part, since a job may restart with more or fewer ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from unstall.analysis import attempts, ranks
from unstall.analysis.observed import Observed
from unstall.runfile.codes import Call
from unstall.runfile.run import Run

_Start = tuple[int, int | None]
"""The number of an attempt, and the job's size: an elastic launcher changes that within one attempt."""


def shares(run: Run, loaders: Sequence[Observed], *, is_steady: bool) -> list[float]:
    """Return the part of the job's time, or of its time after warm-ups, that each rank's loader was there for."""
    start_of: dict[str, _Start] = {}
    for number, attempt in enumerate(attempts.of_run(run)):
        size = ranks.size_of(attempt.streams)
        start_of |= {stream.name: (number, ranks.size_of([stream]) or size) for stream in attempt.streams}
    each = [_seconds_in_starts(one, start_of, is_steady) for one in loaders]
    lengths: dict[_Start, float] = defaultdict(float)
    for own in each:
        lengths |= {start: max(lengths[start], seconds) for start, seconds in own.items()}
    whole = sum(lengths.values())
    return [1 - sum(lengths[start] for start in lengths.keys() - own.keys()) / (whole or 1) for own in each]


def _seconds_in_starts(one: Observed, start_of: dict[str, _Start], is_steady: bool) -> dict[_Start, float]:
    seconds: dict[_Start, float] = {}
    first, warm = 0, one.loader.warmup.batches if is_steady and one.loader.warmup else 0
    for part in one.group.parts:
        if count := int(np.count_nonzero(part.calls["kind"] == Call.BATCH)):
            start = start_of[part.stream.name]
            skipped = 0 if start in seconds else min(warm, max(count // 4, 1))
            seconds[start] = seconds.get(start, 0) + float(one.timeline.cycle[first + skipped : first + count].sum())
            first += count
    return seconds
