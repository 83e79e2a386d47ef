"""Find the ranks that a run lacks, and the time that ranks spend in collectives because another's loader is late.

Ranks in lockstep all take equally long for a batch. So what a rank's step takes over the shortest one is spent waiting
for the others, and it is owed to their input as far as they waited longer for it. That needs no common clock.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from unstall.analysis import attempts, coverage
from unstall.analysis.batch_times import Timeline
from unstall.analysis.groups import Group
from unstall.runfile.codes import Call
from unstall.runfile.run import Run, Stream
from unstall.runfile.tasks import ranks_of

_ALIKE = 0.1


def world_size(run: Run) -> int | None:
    """Return how many ranks the job has, if it is known."""
    return size_of(run.streams)


def size_of(streams: Iterable[Stream]) -> int | None:
    """Return the most ranks that any of these processes says that its job has."""
    return coverage.largest(source.world_size for stream in streams for source in stream.sources.values())


def missing(run: Run) -> tuple[int, ...]:
    """Return the ranks that recorded no loader in one of the job's starts, though that had them and others did."""
    return tuple(sorted({rank for absent in _missing_in_starts(run) for rank in absent}))


def caveat(run: Run) -> str | None:
    """Return a sentence that names the missing ranks, if there are any."""
    if not (absent := missing(run)):
        return None
    when = "" if len(set(_missing_in_starts(run))) == 1 else " from some of the job's starts"
    return f"This covers {coverage.shortfall(absent, world_size(run))}{when}."


def _missing_in_starts(run: Run) -> list[tuple[int, ...]]:
    starts = [attempt.streams for attempt in attempts.of_run(run)]
    return [coverage.missing_ranks(seen, size_of(streams)) for streams in starts if (seen := ranks_of(streams))]


def rivals_note(group: Group) -> str | None:
    """Return a sentence if several processes took batches from the loader at the same time, under one rank."""
    spans = sorted(
        (int(times.min()) + part.stream.process.unix_offset, int(times.max()) + part.stream.process.unix_offset)
        for part in group.parts
        if len(group.parts) > 1 and len(times := part.calls["end"][part.calls["kind"] == Call.BATCH])
    )
    if all(later[0] >= earlier[1] for earlier, later in pairwise(spans)):
        return None
    return (
        f"Several processes read {group.source.name} at the same time as rank {group.source.rank}, so its figures mix "
        "them, and its rates are those of one process. Give separate trainings their own -o, and the processes of one "
        "training their own RANK."
    )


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
