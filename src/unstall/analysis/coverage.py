"""Say which of a job's ranks a figure covers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

MAX_RANKS = 1 << 20
_MAX_RANGES = 8


def missing_ranks(seen: Collection[int], world_size: int | None) -> tuple[int, ...]:
    """Return the ranks that were not seen. Where the job's size is unknown, only the gaps below the highest show."""
    size = max(world_size or 0, max(seen, default=-1) + 1)
    return tuple(rank for rank in range(size) if rank not in seen) if size <= MAX_RANKS else ()


def largest(world_sizes: Iterable[int | None]) -> int | None:
    """Return the job's size from what its processes stated, or None if none stated one that can be true."""
    return max((size for size in world_sizes if size and 0 < size <= MAX_RANKS), default=None)


def listed(ranks: Sequence[int]) -> str:
    """`rank 3`, or `ranks 0, 2-7`. They are given in order."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_MAX_RANGES]]
    rest = sum(map(len, runs[_MAX_RANGES:]))
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(shown)}" + (f" and {rest:,} more" if rest else "")


def shortfall(missing: Sequence[int], world_size: int | None) -> str:
    """`only 2 of 8 ranks, with ranks 2-7 missing`."""
    if world_size is None or missing[-1] >= world_size:
        return f"only some ranks, with at least {listed(missing)} missing"
    return f"only {world_size - len(missing):,} of {world_size:,} ranks, with {listed(missing)} missing"
