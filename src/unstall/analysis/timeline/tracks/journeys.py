"""Follow each batch from the worker that made it to the call that took it, wherever the record leaves no doubt."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches.grouping import ConsumerRecording
from unstall.runfile.codes import UNKNOWN, CallKind
from unstall.runfile.events import BatchSource
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_KEEP_ORDER = frozenset({"map", "map_with_index", "random_map", "thread_prefetch"})  # of Grain's operations
_LONG_AGO = np.iinfo(np.int64).min


def epoch_bounds(calls: RowArray) -> tuple[RowArray, RowArray]:
    """The first row of each epoch, and its last."""
    firsts = np.flatnonzero(np.diff(calls["epoch"], prepend=0))
    return firsts, np.append(firsts, len(calls))[1:] - 1


def places(calls: RowArray) -> tuple[RowArray, RowArray]:
    """For each call, its epoch and the batches that the epoch gave before it, both from 0."""
    firsts, lasts = epoch_bounds(calls)
    epoch, is_batch = np.repeat(np.arange(len(firsts)), lasts - firsts + 1), calls["kind"] == CallKind.BATCH
    before = np.cumsum(is_batch) - is_batch
    return epoch, before - before[firsts][epoch]


def makers(source: BatchSource, part: ConsumerRecording, workers: list[Stream]) -> RowArray:
    """For each call, its batch's position among all the workers' rows, or UNKNOWN."""
    if not any(len(worker.work) for worker in workers):
        return np.full(len(part.calls), UNKNOWN)
    has_tickets = any((worker.work["ticket"] != UNKNOWN).any() for worker in workers)
    return (_by_ticket if has_tickets else _by_turns)(source, part, workers)


def _by_ticket(source: BatchSource, part: ConsumerRecording, workers: list[Stream]) -> RowArray:
    """Tickets start again in each epoch, so a batch is the one of its ticket that was begun in its epoch's time."""
    calls, counts = part.calls, [len(worker.work) for worker in workers]
    # A batch that was not timed has a ticket but no row, and no time of receiving.
    taken = np.flatnonzero((calls["kind"] == CallKind.BATCH) & (calls["ticket"] >= 0) & (calls["receive"] >= 0))
    made, wanted = _column(workers, "ticket").astype(np.int64), calls["ticket"][taken].astype(np.int64)
    if not part.inner_sources:  # the workers of a wrapped loader may name either source
        made |= np.repeat([worker.process.source or 0 for worker in workers], counts) << 31
        wanted |= calls["source"][taken].astype(np.int64) << 31
    starts, firsts = _column(workers, "start"), epoch_bounds(calls)[0][places(calls)[0][taken]]
    row, count = _latest(made, starts, wanted, _beginnings(calls, firsts), calls["end"][taken])
    # Several belong to iterators that were open at once; or, in persistent workers, all but the last to a broken epoch.
    certain = (count > 0 if source.persistent_workers else count == 1) & (
        _column(workers, "sending")[row] <= calls["end"][taken]
    )
    if source.persistent_workers:  # a worker that was killed early in an epoch may have written only such leftovers
        until = [np.inf if worker.end else worker.work["start"].max(initial=0) for worker in workers]
        certain &= (firsts == 0) | (np.repeat(until, counts)[row] > calls["end"][firsts])
    # A wrapper that cuts batches up repeats their tickets.
    row, once = np.unique(row[certain], return_index=True)
    found = np.full(len(calls), UNKNOWN)
    found[taken[certain][once]] = row
    return found


def _beginnings(calls: RowArray, firsts: RowArray) -> RowArray:
    """When epochs began. Where no `iter()` was seen, any time after the epoch before will do."""
    before = np.where(firsts > 0, calls["end"][firsts - 1], _LONG_AGO)
    return np.where(calls["kind"][firsts] == CallKind.OPENED, calls["start"][firsts], before)


def _latest(
    keys: RowArray, times: RowArray, wanted: RowArray, since: RowArray, until: RowArray
) -> tuple[RowArray, RowArray]:
    """For each wanted key, the last row that has it within its time, and how many do."""
    numbers = np.unique(np.concatenate([keys, wanted]), return_inverse=True)[1] * (len(times) + 1)
    ordered = np.sort(times)
    ours, theirs = numbers[: len(keys)] + np.searchsorted(ordered, times), numbers[len(keys) :]
    order = np.argsort(ours)
    low, high = (np.searchsorted(ours[order], theirs + np.searchsorted(ordered, time)) for time in (since, until))
    return order[high - 1], high - low


def _by_turns(source: BatchSource, part: ConsumerRecording, workers: list[Stream]) -> RowArray:
    """Workers without tickets give batches in turn. That tells only if a worker has a row for each of its turns."""
    calls, found = part.calls, np.full(len(part.calls), UNKNOWN)
    if not source.num_workers or not (source.is_emulated or _grain_keeps_order(part)):
        return found
    # An emulation's workers make no more than the loop will take, but Grain's read on after a `break`.
    is_whole = source.is_emulated and part.stream.end is not None and not part.stream.end.error
    firsts, lasts = epoch_bounds(calls)
    began, offset = calls["start"][firsts], 0
    for worker in workers:
        starts = worker.work["start"]
        epochs, ats, counts = np.unique(np.searchsorted(began, starts) - 1, return_index=True, return_counts=True)
        for epoch, at, count in zip(epochs.tolist(), ats.tolist(), counts.tolist(), strict=True):
            if epoch < 0 or not (is_whole or calls["kind"][lasts[epoch]] == CallKind.EXHAUSTED):
                continue
            batches = firsts[epoch] + np.flatnonzero(calls["kind"][firsts[epoch] : lasts[epoch] + 1] == CallKind.BATCH)
            turns = batches[worker.process.worker :: source.num_workers]
            if len(turns) == count and (worker.work["sent"][at : at + count] <= calls["end"][turns]).all():
                found[turns] = offset + at + np.arange(count)
        offset += len(starts)
    return found if source.is_emulated else _where_all_agree(found, calls)


def _grain_keeps_order(part: ConsumerRecording) -> bool:
    nodes = {node.path: node.name for node in part.stream.operations.values() if node.source in part.sources}
    pools = [path for path, name in nodes.items() if name == "mp_prefetch"]
    after = {nodes.get(path[:length]) for path in pools for length in range(1, len(path))}
    return bool(pools) and not part.inner_sources and after <= _KEEP_ORDER


def _where_all_agree(found: RowArray, calls: RowArray) -> RowArray:
    """A worker of Grain's that runs out early, as behind a filter, changes the turns of the others."""
    epoch = places(calls)[0]
    missing = np.bincount(epoch, (found == UNKNOWN) & (calls["kind"] == CallKind.BATCH))
    return np.where(missing[epoch] > 0, UNKNOWN, found)


def relays(calls: RowArray, taken: RowArray) -> RowArray:
    """For each call of a background thread, the position of its batch among those that the trainer took from it.

    `taken` are the times of those. An epoch counts if its batches all came, with at most an end marker after them.
    """
    found = np.full(len(calls), UNKNOWN)
    batches = np.flatnonzero(calls["kind"] == CallKind.BATCH)
    if not len(batches) or (calls["start"][batches[1:]] < calls["end"][batches[:-1]]).any():
        return found  # several threads read at once
    epochs = np.split(batches, epoch_bounds(calls[batches])[0][1:])
    edges = np.append(np.searchsorted(taken, [calls["end"][own[0]] for own in epochs]), len(taken)).tolist()
    for own, first, stop in zip(epochs, edges, edges[1:], strict=False):
        if stop - first - len(own) not in (0, 1) or (taken[first : first + len(own)] < calls["end"][own]).any():
            break  # what it left in the queue would shift the later epochs too
        found[own] = first + np.arange(len(own))
    return found


def _column(workers: list[Stream], name: str) -> RowArray:
    return np.concatenate([worker.work[name] for worker in workers])
