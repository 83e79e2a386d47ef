"""Find the ranks that a run lacks, and the time that ranks spend in collectives because another's loader is late.

Ranks in lockstep all take equally long for a batch. So what a rank's step takes over the shortest one is spent waiting
for the others, and it is owed to their input as far as they waited longer for it. That needs no common clock.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from unstall.analysis.timeline import Timeline
from unstall.model import coverage
from unstall.model.run import Run

_ALIKE = 0.1


def world_size(run: Run) -> int | None:
    """Return how many ranks the job has, if it is known."""
    return coverage.largest(source.world_size for stream in run.streams for source in stream.sources.values())


def missing(run: Run) -> tuple[int, ...]:
    """Return the ranks of the job that recorded no loader in this run."""
    seen = {source.rank for stream in run.streams for source in stream.sources.values()}
    return coverage.missing_ranks(seen, world_size(run))


def caveat(run: Run) -> str | None:
    """Return a sentence that names the missing ranks, if there are any."""
    absent = missing(run)
    return f"This covers {coverage.shortfall(absent, world_size(run))}." if absent else None


def with_peer_waits(timelines: list[Timeline]) -> list[Timeline]:
    """Of one loader on each of several ranks."""
    counts = [len(timeline.wait) for timeline in timelines]
    count = min(counts)
    if len(timelines) < 2 or count < (1 - _ALIKE) * max(counts) or not all(t.wait_is_known for t in timelines):
        return timelines
    waits = np.array([timeline.wait[:count] for timeline in timelines])
    steps = np.array([timeline.step[:count] for timeline in timelines])
    shortest = steps.min(axis=0)
    by_batch = np.minimum(waits.max(axis=0) - waits, steps - shortest)
    # With gradient accumulation the ranks meet only now and then, and just the totals tell.
    wait_totals, step_totals = waits.sum(axis=1), steps.sum(axis=1)
    in_all = np.minimum(wait_totals.max() - wait_totals, step_totals - step_totals.min())
    found = []
    for timeline, own, step, total in zip(timelines, by_batch, steps, in_all, strict=True):
        spare = step - shortest - own
        if total > own.sum() and spare.any():
            own = own + spare * min((total - own.sum()) / spare.sum(), 1)
        found.append(replace(timeline, peer_wait=np.append(own, np.zeros(len(timeline.wait) - count))))
    return found
