"""Recognise loaders that one place made as a series, such as one for each shard or fold, so that they count as one.

The recorder gives the loaders that are made before any is used a slot each, which is the second field of their keys.
Two or three of those are a program's splits. More of one kind are the parts of one dataset. Loaders with names of their
own stay apart, unless they are too short to be judged singly or too many to be read.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from statistics import median

from unstall.runfile.run import Source

_MOST_SPLITS = 3  # training, validation and test
_MOST_BATCH_SIZES = 8  # that a program would try out side by side
_MOST_NAMES = 16
_SHORT_LIFE = 8  # batches; fewer get no verdict
_TALLIED_SLOTS = 64
_SLOT = re.compile(r"(?<![^/])([0-9a-f]{8})\.(\d{1,9})\b")  # a wrapper's key is followed by / and its inner one

Place = tuple[int, str, bool]
"""A loader's rank, its key, and whether it evaluates."""


def shared_keys(loaders: Iterable[tuple[Source, bool, int]]) -> dict[Place, str]:
    """Return the key of the series for each loader in one, given each source, whether it evaluates, and its batches."""
    loaders = list(loaders)
    keys = _shared_keys(loaders, by_name=True)
    others = [one for one in loaders if (one[0].rank, one[0].key, one[1]) not in keys and _SLOT.match(one[0].key)]
    return keys | _shared_keys(others, by_name=False)


def shared_name(names: Collection[str]) -> str:
    """Return the name of a series, such as `shard-*`, which does not depend on the order of its loaders."""
    if len(distinct := set(names)) == 1:
        return distinct.pop()
    patterns = {re.sub(r"[0-9]+", "*", name) for name in distinct}
    return patterns.pop() if len(patterns) == 1 else "series of loaders"


def _shared_keys(loaders: Iterable[tuple[Source, bool, int]], *, by_name: bool) -> dict[Place, str]:
    alike: dict[Place, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    sizes: dict[Place, set[int | None]] = defaultdict(set)
    for source, evaluates, batches in loaders:
        workers = f"{source.num_workers}.{source.prefetch_factor}.{source.persistent_workers}.{source.pin_memory}"
        place = source.key.partition(".")[0]
        kind = _SLOT.sub(r"\1.*", source.key) if by_name else f"{place}.*.*.{source.role}.{source.shuffled}"
        series = source.rank, f"{kind}.{workers}", evaluates
        alike[series][source.key] += batches
        sizes[series].add(source.batch_size)
    keys = {}
    for series, batches_of in alike.items():
        rank, shared, evaluates = series
        members, counts = list(batches_of), batches_of.values()
        if min(counts) > 0 and 2 * max(counts) > sum(counts):
            # One that outweighs all the others is the training split, beside its evaluation sets.
            members.remove(max(members, key=batches_of.__getitem__))
        most = _MOST_SPLITS if len(sizes[series]) == 1 else _MOST_BATCH_SIZES
        if len(members) > (most if by_name or 0 < median(counts) < _SHORT_LIFE else _MOST_NAMES):
            keys.update({(rank, member, evaluates): shared for member in members})
    return keys


def tally_key(key: str) -> str:
    """Return the key under which to keep running totals. The later slots share one, so that a long series needs few."""
    return _SLOT.sub(lambda slot: f"{slot[1]}.{min(int(slot[2]), _TALLIED_SLOTS)}", key)
