"""Match each batch to the worker or thread that made it, for a trace's arrows. A doubtful batch stays unmatched."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches.grouping import ConsumerRecording
from unstall.libraries import LIBRARIES
from unstall.runfile.codes import UNKNOWN, CallKind
from unstall.runfile.events import BatchSource
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_LONG_AGO = np.iinfo(np.int64).min
_TICKET_BITS = 31


def epoch_rows(calls: RowArray) -> tuple[RowArray, RowArray]:
    """Return the index of each epoch's first call, and of its last call."""
    firsts = np.flatnonzero(np.diff(calls["epoch"], prepend=0))
    return firsts, np.append(firsts, len(calls))[1:] - 1


def number_calls(calls: RowArray) -> tuple[RowArray, RowArray]:
    """Return each call's epoch, counted from 0, and the number of batches that the epoch gave before it."""
    firsts, lasts = epoch_rows(calls)
    epochs, is_batch = np.repeat(np.arange(len(firsts)), lasts - firsts + 1), calls["kind"] == CallKind.BATCH
    batches_before = np.cumsum(is_batch) - is_batch
    return epochs, batches_before - batches_before[firsts][epochs]


def match_fetches(source: BatchSource, consumer: ConsumerRecording, workers: list[Stream]) -> RowArray:
    """Return for each call the index of its batch among all the workers' rows, end to end, or UNKNOWN."""
    if not any(len(worker.work) for worker in workers):
        return np.full(len(consumer.calls), UNKNOWN)
    if any((worker.work["ticket"] != UNKNOWN).any() for worker in workers):
        return _match_by_ticket(source, consumer, workers)
    return _match_by_turns(source, consumer, workers)


def match_relays(calls: RowArray, relay_times: RowArray) -> RowArray:
    """Return for each call of a background thread the index of its batch among those the trainer took, or UNKNOWN.

    An epoch is matched only if the trainer took all its batches, and at most an end marker after them.
    """
    matches = np.full(len(calls), UNKNOWN)
    batches = np.flatnonzero(calls["kind"] == CallKind.BATCH)
    several_threads_read = (calls["start"][batches[1:]] < calls["end"][batches[:-1]]).any()
    if not len(batches) or several_threads_read:
        return matches
    epoch_firsts, _ = epoch_rows(calls[batches])
    edges = np.append(np.searchsorted(relay_times, calls["end"][batches[epoch_firsts]]), len(relay_times)).tolist()
    for epoch, first, stop in zip(np.split(batches, epoch_firsts[1:]), edges, edges[1:], strict=False):
        surplus = stop - first - len(epoch)
        if surplus not in (0, 1) or (relay_times[first : first + len(epoch)] < calls["end"][epoch]).any():
            break  # What this epoch left in the queue would shift the later epochs too.
        matches[epoch] = first + np.arange(len(epoch))
    return matches


def _match_by_ticket(source: BatchSource, consumer: ConsumerRecording, workers: list[Stream]) -> RowArray:
    """Match a call to the fetch with its ticket that began during its epoch. Tickets start again in each epoch."""
    calls, counts = consumer.calls, [len(worker.work) for worker in workers]
    # A batch that its worker did not time has a ticket, but no row there and no time of receiving.
    timed = np.flatnonzero((calls["kind"] == CallKind.BATCH) & (calls["ticket"] >= 0) & (calls["receive"] >= 0))
    fetch_keys, call_keys = _work_column(workers, "ticket").astype(np.int64), calls["ticket"][timed].astype(np.int64)
    if not consumer.inner_sources:  # The workers of a wrapped loader may name either source.
        fetch_keys |= np.repeat([worker.process.source or 0 for worker in workers], counts) << _TICKET_BITS
        call_keys |= calls["source"][timed].astype(np.int64) << _TICKET_BITS
    (firsts, _), (epochs, _) = epoch_rows(calls), number_calls(calls)
    epoch_first, arrivals = firsts[epochs[timed]], calls["end"][timed]
    fetches, candidates = _find_latest(
        fetch_keys, _work_column(workers, "start"), call_keys, _epoch_beginnings(calls, epoch_first), arrivals
    )
    # Several candidates come from iterators that were open at once. In persistent workers, all but the last are
    # left over from an epoch that was broken off.
    is_certain = candidates > 0 if source.persistent_workers else candidates == 1
    is_certain &= _work_column(workers, "sending")[fetches] <= arrivals
    if source.persistent_workers:  # A worker that was killed early in an epoch may have written only such leftovers.
        recorded_until = [np.inf if worker.end else worker.work["start"].max(initial=0) for worker in workers]
        is_certain &= (epoch_first == 0) | (np.repeat(recorded_until, counts)[fetches] > calls["end"][epoch_first])
    # A wrapper that cuts batches up repeats their tickets. Only the first piece is matched.
    fetches, first_piece = np.unique(fetches[is_certain], return_index=True)
    matches = np.full(len(calls), UNKNOWN)
    matches[timed[is_certain][first_piece]] = fetches
    return matches


def _epoch_beginnings(calls: RowArray, firsts: RowArray) -> RowArray:
    """Return when the epochs with these first calls began. Without an `iter()`, that is when the one before ended."""
    previous_end = np.where(firsts > 0, calls["end"][firsts - 1], _LONG_AGO)
    return np.where(calls["kind"][firsts] == CallKind.OPENED, calls["start"][firsts], previous_end)


def _find_latest(
    keys: RowArray, times: RowArray, wanted_keys: RowArray, since: RowArray, until: RowArray
) -> tuple[RowArray, RowArray]:
    """Return for each wanted key the latest row that has it between two times, and the number of such rows."""
    # A key's rank and a time's rank are packed into one number, so that one binary search finds both.
    _, key_ranks = np.unique(np.concatenate([keys, wanted_keys]), return_inverse=True)
    row_bases, wanted_bases = np.split(key_ranks * (len(times) + 1), [len(keys)])
    sorted_times = np.sort(times)
    packed = row_bases + np.searchsorted(sorted_times, times)
    order = np.argsort(packed)
    low = np.searchsorted(packed[order], wanted_bases + np.searchsorted(sorted_times, since))
    high = np.searchsorted(packed[order], wanted_bases + np.searchsorted(sorted_times, until))
    return order[high - 1], high - low


def _match_by_turns(source: BatchSource, consumer: ConsumerRecording, workers: list[Stream]) -> RowArray:
    """Match batches to workers that deliver in turn, in the epochs where a worker has a row for each of its turns."""
    calls = consumer.calls
    matches = np.full(len(calls), UNKNOWN)
    if not source.num_workers or not (source.is_emulated or _keeps_worker_order(consumer)):
        return matches
    # An emulation's workers make no more than the loop will take. A library's workers read on after a `break`.
    takes_every_batch = source.is_emulated and consumer.stream.end is not None and not consumer.stream.end.error
    firsts, lasts = epoch_rows(calls)
    rows_before = 0
    for worker in workers:
        fetch_epochs = np.searchsorted(calls["start"][firsts], worker.work["start"]) - 1
        by_epoch = np.unique(fetch_epochs, return_index=True, return_counts=True)
        for epoch, first_row, count in zip(*(column.tolist() for column in by_epoch), strict=True):
            if epoch < 0 or not (takes_every_batch or calls["kind"][lasts[epoch]] == CallKind.EXHAUSTED):
                continue
            batches = firsts[epoch] + np.flatnonzero(calls["kind"][firsts[epoch] : lasts[epoch] + 1] == CallKind.BATCH)
            turns = batches[worker.process.worker :: source.num_workers]
            if (
                len(turns) == count
                and (worker.work["sent"][first_row : first_row + count] <= calls["end"][turns]).all()
            ):
                matches[turns] = rows_before + first_row + np.arange(count)
        rows_before += len(worker.work)
    return matches if source.is_emulated else _drop_incomplete_epochs(matches, calls)


def _keeps_worker_order(consumer: ConsumerRecording) -> bool:
    """Return whether the pipeline takes from its workers in turn, and no later operation reorders the batches."""
    if consumer.inner_sources:
        return False
    names = {node.path: node.name for node in consumer.stream.operations.values() if node.source in consumer.sources}
    # A pipeline that is recorded through `watch` does not say which library it is from.
    for library in LIBRARIES:
        pools = [path for path, name in names.items() if name == library.round_robin_operation]
        downstream = {names.get(path[:length]) for path in pools for length in range(1, len(path))}
        if pools and downstream <= set(library.order_keeping_operations):
            return True
    return False


def _drop_incomplete_epochs(matches: RowArray, calls: RowArray) -> RowArray:
    """Unmatch each epoch that has an unmatched batch: a worker that runs out early changes the turns of the others."""
    epochs, _ = number_calls(calls)
    unmatched = np.bincount(epochs, (matches == UNKNOWN) & (calls["kind"] == CallKind.BATCH))
    return np.where(unmatched[epochs] > 0, UNKNOWN, matches)


def _work_column(workers: list[Stream], name: str) -> RowArray:
    return np.concatenate([worker.work[name] for worker in workers])
