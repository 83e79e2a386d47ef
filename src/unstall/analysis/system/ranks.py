"""Find out how many ranks a job has and which of them a run lacks, and put that into words."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from unstall.analysis.system.attempts import split_attempts
from unstall.runfile.hosts import loader_ranks
from unstall.runfile.run import Run, Stream

# A larger number in WORLD_SIZE or RANK is a mistake, and listing the ranks below it would exhaust the memory.
MAX_RANKS = 1 << 20
# A sentence with more ranges of ranks than this cannot be read.
_MAX_LISTED_RANGES = 8


def world_size(run: Run) -> int | None:
    """Return how many ranks the job has, if it is known."""
    return stated_world_size(run.streams)


def stated_world_size(streams: Iterable[Stream]) -> int | None:
    """Return the most ranks that any of these processes says that its job has."""
    return largest_world_size(source.world_size for stream in streams for source in stream.sources.values())


def largest_world_size(world_sizes: Iterable[int | None]) -> int | None:
    """Return the largest of the stated sizes of a job, or None if none of them can be true."""
    return max((size for size in world_sizes if size and 0 < size <= MAX_RANKS), default=None)


def missing_ranks(seen: Collection[int], world_size: int | None) -> tuple[int, ...]:
    """Return the ranks that were not seen. Where the job's size is unknown, only the gaps below the highest show."""
    size = max(world_size or 0, max(seen, default=-1) + 1)
    return tuple(rank for rank in range(size) if rank not in seen) if size <= MAX_RANKS else ()


def unrecorded_ranks(run: Run) -> tuple[int, ...]:
    """Return the ranks that recorded no loader in some attempt of the job in which other ranks did."""
    return tuple(sorted({rank for missing in _missing_by_attempt(run) for rank in missing}))


def missing_ranks_note(run: Run) -> str | None:
    """Return a sentence that names the ranks which the run lacks, if there are any."""
    if not (missing := unrecorded_ranks(run)):
        return None
    when = "" if len(set(_missing_by_attempt(run))) == 1 else " from some of the job's starts"
    return f"This covers {describe_missing_ranks(missing, world_size(run))}{when}."


def describe_missing_ranks(missing: Sequence[int], world_size: int | None) -> str:
    """Return words such as `only 2 of 8 ranks, with ranks 2-7 missing`."""
    if world_size is None or missing[-1] >= world_size:
        return f"only some ranks, with at least {format_ranks(missing)} missing"
    return f"only {world_size - len(missing):,} of {world_size:,} ranks, with {format_ranks(missing)} missing"


def format_ranks(ranks: Sequence[int]) -> str:
    """Return sorted ranks as words such as `rank 3` or `ranks 0, 2-7`."""
    # Consecutive ranks are all at the same distance from their positions.
    distances = {rank: rank - position for position, rank in enumerate(ranks)}
    ranges = [list(span) for _, span in groupby(ranks, distances.get)]
    listed = [str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in ranges[:_MAX_LISTED_RANGES]]
    rest = sum(map(len, ranges[_MAX_LISTED_RANGES:]))
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(listed)}" + (f" and {rest:,} more" if rest else "")


def _missing_by_attempt(run: Run) -> list[tuple[int, ...]]:
    return [
        missing_ranks(seen, stated_world_size(attempt.streams))
        for attempt in split_attempts(run)
        if (seen := loader_ranks(attempt.streams))
    ]
