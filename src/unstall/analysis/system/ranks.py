"""Say which of a job's ranks a figure covers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from unstall.analysis.system.attempts import split_attempts
from unstall.runfile.hosts import loader_ranks
from unstall.runfile.run import Run, Stream

MAX_RANKS = 1 << 20
_MAX_RANGES = 8


def missing_ranks(seen: Collection[int], world_size: int | None) -> tuple[int, ...]:
    """Return the ranks that were not seen. Where the job's size is unknown, only the gaps below the highest show."""
    size = max(world_size or 0, max(seen, default=-1) + 1)
    return tuple(rank for rank in range(size) if rank not in seen) if size <= MAX_RANKS else ()


def largest_world_size(world_sizes: Iterable[int | None]) -> int | None:
    """Return the job's size from what its processes stated, or None if none stated one that can be true."""
    return max((size for size in world_sizes if size and 0 < size <= MAX_RANKS), default=None)


def format_ranks(ranks: Sequence[int]) -> str:
    """`rank 3`, or `ranks 0, 2-7`. They are given in order."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_MAX_RANGES]]
    rest = sum(map(len, runs[_MAX_RANGES:]))
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(shown)}" + (f" and {rest:,} more" if rest else "")


def describe_missing_ranks(missing: Sequence[int], world_size: int | None) -> str:
    """`only 2 of 8 ranks, with ranks 2-7 missing`."""
    if world_size is None or missing[-1] >= world_size:
        return f"only some ranks, with at least {format_ranks(missing)} missing"
    return f"only {world_size - len(missing):,} of {world_size:,} ranks, with {format_ranks(missing)} missing"


def world_size(run: Run) -> int | None:
    """Return how many ranks the job has, if it is known."""
    return stated_world_size(run.streams)


def stated_world_size(streams: Iterable[Stream]) -> int | None:
    """Return the most ranks that any of these processes says that its job has."""
    return largest_world_size(source.world_size for stream in streams for source in stream.sources.values())


def unrecorded_ranks(run: Run) -> tuple[int, ...]:
    """Return the ranks that recorded no loader in one of the job's starts, though that had them and others did."""
    return tuple(sorted({rank for absent in _missing_in_starts(run) for rank in absent}))


def missing_ranks_note(run: Run) -> str | None:
    """Return a sentence that names the missing ranks, if there are any."""
    if not (absent := unrecorded_ranks(run)):
        return None
    when = "" if len(set(_missing_in_starts(run))) == 1 else " from some of the job's starts"
    return f"This covers {describe_missing_ranks(absent, world_size(run))}{when}."


def _missing_in_starts(run: Run) -> list[tuple[int, ...]]:
    starts = [attempt.streams for attempt in split_attempts(run)]
    return [missing_ranks(seen, stated_world_size(streams)) for streams in starts if (seen := loader_ranks(streams))]
