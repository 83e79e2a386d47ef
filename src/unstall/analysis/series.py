"""Recognise loaders that one place made as a series, such as one for each shard or fold, so that they count as one.

The recorder gives the loaders that are made before any is used a slot each, which is the second field of their keys.
Two or three of those are a program's splits. More of one kind are the parts of one dataset.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from unstall.model.run import Source

_MOST_SPLITS = 3  # training, validation and test
_MOST_BATCH_SIZES = 8  # that a program would try out side by side
_TALLIED_SLOTS = 64
_SLOT = re.compile(r"(?<![^/])([0-9a-f]{8})\.(\d{1,9})\b")  # a wrapper's key is followed by / and its inner one

Place = tuple[int, str, bool]
"""A loader's rank, its key, and whether it evaluates."""


def shared_keys(loaders: Iterable[tuple[Source, bool, int]]) -> dict[Place, str]:
    """Return the key of the series for each loader in one, given each source, whether it evaluates, and its batches."""
    alike: dict[Place, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    sizes: dict[Place, set[int | None]] = defaultdict(set)
    for source, evaluates, batches in loaders:
        workers = f"{source.num_workers}.{source.prefetch_factor}.{source.persistent_workers}.{source.pin_memory}"
        series = source.rank, _SLOT.sub(r"\1.*", source.key) + f".{workers}", evaluates
        alike[series][source.key] += batches
        sizes[series].add(source.batch_size)
    keys = {}
    for series, batches_of in alike.items():
        rank, shared, evaluates = series
        members, counts = list(batches_of), batches_of.values()
        if min(counts) > 0 and 2 * max(counts) > sum(counts):
            # One that outweighs all the others is the training split, beside its evaluation sets.
            members.remove(max(members, key=batches_of.__getitem__))
        if len(members) > (_MOST_SPLITS if len(sizes[series]) == 1 else _MOST_BATCH_SIZES):
            keys.update({(rank, member, evaluates): shared for member in members})
    return keys


def tally_key(key: str) -> str:
    """Return the key under which to keep running totals. The later slots share one, so that a long series needs few."""
    return _SLOT.sub(lambda slot: f"{slot[1]}.{min(int(slot[2]), _TALLIED_SLOTS)}", key)
