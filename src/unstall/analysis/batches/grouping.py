"""Recognise loaders that one place made as a series, such as one for each shard or fold, so that they count as one.

The recorder gives the loaders that are made before any is used a slot each, which is the second field of their keys.
Two or three of those are a program's splits. More of one kind are the parts of one dataset. Loaders with names of their
own stay apart, unless they are too short to be judged singly or too many to be read.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstall.runfile.codes import CallFlag, CallKind
from unstall.runfile.events import BatchSource, WorkerLaunch
from unstall.runfile.run import Run, Stream

_MOST_SPLITS = 3  # training, validation and test
_MOST_BATCH_SIZES = 8  # that a program would try out side by side
_MOST_NAMES = 16
_SHORT_LIFE = 8  # batches; fewer get no verdict
_TALLIED_SLOTS = 64
_SLOT = re.compile(r"(?<![^/])([0-9a-f]{8})\.(\d{1,9})\b")  # a wrapper's key is followed by / and its inner one

LoaderKey = tuple[int, str, bool]
"""A loader's rank, its key, and whether it evaluates."""


def series_keys(loaders: Iterable[tuple[BatchSource, bool, int]]) -> dict[LoaderKey, str]:
    """Return the key of the series for each loader in one, given each source, whether it evaluates, and its batches."""
    loaders = list(loaders)
    keys = _shared_keys(loaders, by_name=True)
    others = [one for one in loaders if (one[0].rank, one[0].key, one[1]) not in keys and _SLOT.match(one[0].key)]
    return keys | _shared_keys(others, by_name=False)


def series_name(names: Collection[str]) -> str:
    """Return the name of a series, such as `shard-*`, which does not depend on the order of its loaders."""
    if len(distinct := set(names)) == 1:
        return distinct.pop()
    patterns = {re.sub(r"[0-9]+", "*", name) for name in distinct}
    return patterns.pop() if len(patterns) == 1 else "series of loaders"


def _shared_keys(loaders: Iterable[tuple[BatchSource, bool, int]], *, by_name: bool) -> dict[LoaderKey, str]:
    alike: dict[LoaderKey, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    sizes: dict[LoaderKey, set[int | None]] = defaultdict(set)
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


if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_PROBES_TO_TELL = 3


@dataclass(frozen=True)
class ConsumerRecording:
    """What one consuming process recorded of a loader."""

    stream: Stream
    sources: frozenset[int]
    inner_sources: frozenset[int]
    """Those that `sources` take their batches from."""
    calls: RowArray
    """Its `iter()` and `next()` calls, epoch by epoch."""
    relayed: RowArray


@dataclass(eq=False)
class LoaderRecording:
    """One loader on one rank."""

    source: BatchSource
    evaluates: bool
    """Its consumer turned gradients off, or built no graph while another loader's did."""
    trains: bool = False
    keys: set[str] = field(default_factory=set)
    """Those of its sources. There are several if it is a series of loaders, such as one for each shard."""
    consumers: list[ConsumerRecording] = field(default_factory=list)
    workers: list[Stream] = field(default_factory=list)
    launches: list[WorkerLaunch] = field(default_factory=list)

    def count_batches(self, flag: int = 0) -> int:
        """How many of its batches have the flag."""
        return sum(
            int(np.count_nonzero((part.calls["kind"] == CallKind.BATCH) & (part.calls["flags"] & flag == flag)))
            for part in self.consumers
        )

    def call_times(self, kind: int) -> tuple[RowArray, RowArray]:
        """The starts and the ends of its calls of one kind."""
        chosen = [(part.calls, part.calls["kind"] == kind) for part in self.consumers]
        starts, ends = (np.concatenate([calls[name][rows] for calls, rows in chosen]) for name in ("start", "end"))
        return starts, ends


class _Called(NamedTuple):
    """A source that the training loop called itself. `position` is its place among its stream's sorted ids."""

    position: int
    source: BatchSource
    inners: list[int]
    batches: int
    trains: bool
    evaluates: bool


def group_by_loader(run: Run, pooled: Mapping[LoaderKey, str] | None = None) -> list[LoaderRecording]:
    """The groups, in the order in which they were first used. `pooled` gives more loaders a key to share."""
    workers: dict[tuple[str | None, int | None], list[Stream]] = defaultdict(list)
    for stream in run.streams:
        workers[stream.process.consumer, stream.process.source].append(stream)
    groups: dict[tuple[int, str, bool], LoaderRecording] = {}
    consumers = [stream for stream in run.streams if stream.process.kind == "consumer"]
    consumers.sort(key=lambda stream: stream.process.started + stream.process.unix_offset)
    called = [_outermost(stream) for stream in consumers]
    keys = series_keys((one.source, one.evaluates, one.batches) for some in called for one in some)
    keys |= pooled or {}
    names: dict[LoaderRecording, list[str]] = defaultdict(list)
    for stream, outermost in zip(consumers, called, strict=True):
        launches: dict[int, list[WorkerLaunch]] = defaultdict(list)
        for launch in stream.launches:
            launches[launch.source].append(launch)
        members: dict[LoaderRecording, list[int]] = defaultdict(list)
        inside: dict[LoaderRecording, set[int]] = defaultdict(set)
        for position, source, inners, _, trains, evaluates in outermost:
            key = keys.get((source.rank, source.key, evaluates), source.key)
            if (group := groups.get((source.rank, key, evaluates))) is None:
                group = groups[source.rank, key, evaluates] = LoaderRecording(replace(source, key=key), evaluates)
            group.keys.add(source.key)
            names[group].append(source.name)
            group.trains |= trains
            group.workers += [worker for id_ in (source.id, *inners) for worker in workers[stream.name, id_]]
            group.launches += [launch for id_ in (source.id, *inners) for launch in launches[id_]]
            members[group].append(position)
            inside[group].update(inners)
        _split(stream, members, inside)
    for group in (group for group in groups.values() if len(group.keys) > 1):
        group.source = replace(group.source, name=series_name(names[group]))
    return list(groups.values())


def match_across_ranks(groups: Iterable[LoaderRecording]) -> list[list[LoaderRecording]]:
    """The groups that are one loader of the program, each on another rank."""
    same: dict[tuple[str, bool], list[LoaderRecording]] = defaultdict(list)
    for group in groups:
        same[group.source.key, group.evaluates].append(group)
    return list(same.values())


def _source_index(stream: Stream) -> tuple[RowArray, RowArray]:
    """The sorted ids of its sources, and each call's position in them; one past the end if its source is not there."""
    ids, values = np.array(sorted(stream.sources), dtype=np.int64), stream.calls["source"]
    index = np.searchsorted(ids, values)
    index[np.append(ids, -1)[index] != values] = len(ids)
    return ids, index


def _outermost(stream: Stream) -> list[_Called]:
    ids, index = _source_index(stream)

    def tally(rows: RowArray) -> list[int]:
        return np.bincount(index[rows], minlength=len(ids) + 1).tolist()  # type: ignore[no-any-return]

    flags = stream.calls["flags"]
    batches, probes = tally(stream.calls["kind"] == CallKind.BATCH), tally(flags & CallFlag.PROBED != 0)
    no_grad, graphs = (
        tally(flags & CallFlag.NO_GRAD != 0),
        tally(flags & (CallFlag.GRAPH | CallFlag.NO_GRAD) == CallFlag.GRAPH),
    )
    inside: dict[int, list[int]] = defaultdict(list)
    for link in stream.links:
        if link.inner in stream.sources:
            inside[link.outer].append(link.inner)
    wrapped, some_train = {link.inner for link in stream.links}, any(graphs)
    found = []
    for at, id_ in enumerate(ids.tolist()):
        if batches[at] or id_ not in wrapped:
            inners = _reachable(id_, inside)
            idle = some_train and not graphs[at] and probes[at] >= _PROBES_TO_TELL
            source = _describe(stream.sources[id_], stream.sources[inners[-1]] if inners else None)
            evaluates = idle or 0 < probes[at] == no_grad[at]
            found.append(_Called(at, source, inners, batches[at], graphs[at] > 0, evaluates))
    return found


def _reachable(outer: int, inside: dict[int, list[int]]) -> list[int]:
    found, seen = [outer], {outer}
    for source in found:
        found += [inner for inner in dict.fromkeys(inside.get(source, ())) if inner not in seen]
        seen.update(inside.get(source, ()))
    return found[1:]


def _describe(outer: BatchSource, inner: BatchSource | None) -> BatchSource:
    """A wrapper has the settings of the loader inside; one that a library added has its name and place too."""
    if inner is None or outer.library in ("torch", "grain") or outer.is_emulated:
        return outer
    if outer.library is not None:
        return replace(inner, id=outer.id)
    unset = {f.name: getattr(inner, f.name) for f in fields(outer) if getattr(outer, f.name) is None}
    return replace(outer, key=f"{outer.key}/{inner.key}", **unset)


def _split(stream: Stream, members: dict[LoaderRecording, list[int]], inside: dict[LoaderRecording, set[int]]) -> None:
    ids, index = _source_index(stream)
    number = np.full(len(ids) + 1, len(members), dtype=np.int32)
    for at, positions in enumerate(members.values()):
        number[positions] = at
    # One sort puts each group's rows together, epoch by epoch; its relayed rows, of epoch 0, come first.
    keys = number[index].astype(np.int64) << 32 | stream.calls["epoch"]
    calls = stream.calls
    if np.any(keys[1:] < keys[:-1]):
        order = np.argsort(keys, kind="stable")
        keys, calls = keys[order], np.take(calls, order)
    for at, (group, positions) in enumerate(members.items()):
        first, middle, last = np.searchsorted(keys, [at << 32, at << 32 | 1, at + 1 << 32])
        sources = frozenset(ids[positions].tolist())
        group.consumers.append(
            ConsumerRecording(stream, sources, frozenset(inside[group]), calls[middle:last], calls[first:middle])
        )


def shared_rank_note(group: LoaderRecording) -> str | None:
    """Return a sentence if several processes took batches from the loader at the same time, under one rank."""
    spans = sorted(
        (int(times.min()) + part.stream.process.unix_offset, int(times.max()) + part.stream.process.unix_offset)
        for part in group.consumers
        if len(group.consumers) > 1 and len(times := part.calls["end"][part.calls["kind"] == CallKind.BATCH])
    )
    if all(later[0] >= earlier[1] for earlier, later in pairwise(spans)):
        return None
    return (
        f"Several processes read {group.source.name} at the same time as rank {group.source.rank}, so its figures mix "
        "them, and its rates are those of one process. Give separate trainings their own -o, and the processes of one "
        "training their own RANK."
    )
