"""Average the repeats of one configuration."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from statistics import fmean
from typing import Any, TypeVar

from unstall.analysis.result import Stage
from unstall.benchmarking.result import Rate
from unstall.comparison import statistics

T = TypeVar("T")

_AMOUNTS = ("share", "seconds", "cpu_seconds", "blocked_seconds")


def mean(records: Sequence[T | None]) -> T | None:
    """Field by field, over those that have it. Sequences are matched by position, and a `Rate` gets its interval."""
    known: list[Any] = [record for record in records if record is not None]
    if not known:
        return None
    first, merged = known[0], known[0]
    if isinstance(first, tuple):
        merged = tuple(mean([one[at] for one in known if at < len(one)]) for at in range(max(map(len, known))))
    elif is_dataclass(first) and not isinstance(first, type):
        merged = replace(first, **{f.name: mean([getattr(one, f.name) for one in known]) for f in fields(first)})
        if isinstance(merged, Rate):
            rates = [one.samples_per_second for one in known if one.samples_per_second is not None]
            _, low, high = statistics.mean_interval(rates)
            merged = replace(merged, low=low, high=high)
    elif isinstance(first, str):  # the only words that repeats differ in are the cache's
        merged = first if len(set(known)) == 1 else "mixed"
    else:
        merged = round(fmean(known)) if all(isinstance(one, int) for one in known) else fmean(known)
    return merged  # type: ignore[no-any-return]


def stages(repeats: Sequence[tuple[Stage, ...]]) -> tuple[Stage, ...]:
    """A stage that a repeat did not sample counts as nothing there. Its line is that of its costliest repeat."""
    same: dict[tuple[str, str | None], list[Stage]] = defaultdict(list)
    for stage in (stage for one in repeats for stage in one):
        same[stage.name, stage.file].append(stage)
    count = sum(map(bool, repeats))
    merged = []
    for group in same.values():
        means: dict[str, Any] = {name: sum(getattr(stage, name) for stage in group) / count for name in _AMOUNTS}
        merged.append(replace(max(group, key=lambda stage: stage.share), **means))
    return tuple(sorted(merged, key=lambda stage: -stage.share))
