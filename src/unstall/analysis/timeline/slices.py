"""Cut the tracks of one loader into the named slices of a trace, with arrows from each fetch to its step."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches.grouping import ConsumerRecording, LoaderRecording
from unstall.analysis.timeline import flow_events
from unstall.analysis.timeline.tracks import Track, fair_limit, loop_track, relay_track, worker_track
from unstall.runfile.codes import UNKNOWN, CallFlag, CallKind
from unstall.runfile.events import BatchSource
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_NO_ARROW = 0
_CALL_NAMES = {
    CallKind.OPENED: "iter()",
    CallKind.BATCH: "wait",
    CallKind.RELAYED: "wait",
    CallKind.EXHAUSTED: "end of epoch",
    CallKind.FAILED: "failed",
}
_NAMES_WITHIN_STEP = {CallKind.FREED: "free the batch before", CallKind.READ: "lazy read"}
# A viewer needs an arrow to start before it ends, and its times are microseconds.
_MIN_ARROW_NS = 1000


@dataclass(frozen=True)
class Slices:
    """Spans that share a name, as columns. Times are nanoseconds on their host's monotonic clock."""

    name: str
    start: RowArray
    end: RowArray
    details: dict[str, RowArray] = field(default_factory=dict)
    """Columns of text or of numbers, in which None and negative numbers are unknown."""
    arrows: RowArray | None = None
    """An arrow joins the two slices that have its number. 0 is no arrow."""
    starts_arrows: bool = False
    are_instants: bool = False

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: RowArray | slice) -> Slices:
        details = {name: column[rows] for name, column in self.details.items()}
        arrows = None if self.arrows is None else self.arrows[rows]
        return replace(self, start=self.start[rows], end=self.end[rows], details=details, arrows=arrows)


@dataclass(frozen=True)
class TraceThread:
    """One row of a trace viewer. The slices of each layer nest under those of the layers before it."""

    name: str
    layers: list[list[Slices]]
    is_main: bool = False
    """Whether it shows its process's main thread, and so gets that thread's file calls."""


@dataclass(frozen=True, kw_only=True)
class LoaderUse:
    """One process's use of one loader, with the workers that served it."""

    label: str
    source: BatchSource
    consumer: ConsumerRecording
    workers: list[Stream]
    is_background: bool
    """Whether a background thread calls the loader and relays the batches to the trainer."""
    training: list[LoaderRecording]
    """The loaders whose next call ends a step of this one."""

    @property
    def thread_fetches(self) -> bool:
        """Return whether the background thread makes the batches itself, so that arrows start there."""
        return self.is_background and not self.workers


@dataclass(frozen=True)
class LoaderThreads:
    """The rows of a trace that show one use of a loader, by the name of the stream that each belongs to."""

    by_stream: dict[str, list[TraceThread]]
    merged_batches: int
    batches_without_arrow: int
    """The batches that are drawn and came from a worker or a thread, but could not be matched to their fetch."""


@dataclass(frozen=True)
class _ThinnedTrack:
    """A track, with a mask of the calls that are drawn singly, and the details of each call."""

    track: Track
    kept: RowArray
    details: dict[str, RowArray]


@dataclass(frozen=True)
class _Relay:
    """The trainer's waits for a background thread."""

    trainer: _ThinnedTrack
    matches: RowArray
    """For each call of the background thread, the index of the wait that took its batch, or UNKNOWN."""


def slice_loader(use: LoaderUse, limit: int, first_arrow: int) -> LoaderThreads:
    """Slice a loader's tracks, keeping `limit` calls of each and the fetches that match them.

    Arrows are numbered from `first_arrow`, and each call uses up one number.
    """
    caller, relay = _thin_caller(use, limit), None
    if use.is_background:
        caller, relay = _match_relay(use, caller, limit)
    fetches = flow_events.match_fetches(use.source, use.consumer, use.workers)
    has_arrow = _can_have_arrow(use, caller.track, fetches, relay)
    arrows = np.where(has_arrow & caller.kept, first_arrow + np.arange(len(caller.track)), _NO_ARROW)
    threads = _slice_workers(use.workers, fetches, arrows, caller, limit)
    threads[use.consumer.stream.name] = _slice_consumer(use, caller, relay, arrows)
    is_batch = caller.track.is_batch
    lacks_arrow = is_batch & caller.kept & ~has_arrow & (use.thread_fetches | _has_workers(use))
    return LoaderThreads(
        by_stream=threads,
        merged_batches=int(np.count_nonzero(is_batch & ~caller.kept)),
        batches_without_arrow=int(np.count_nonzero(lacks_arrow)),
    )


def _can_have_arrow(use: LoaderUse, calls: Track, fetches: RowArray, relay: _Relay | None) -> RowArray:
    """Return which calls gave a batch that is matched at both ends, with enough time between them for an arrow."""
    if relay and use.thread_fetches:
        matches, departures = relay.matches, calls.start
        arrivals = _gather(relay.trainer.track.end, matches, 0)
    else:
        fetch_starts = np.concatenate([np.zeros(0, np.int64), *(worker.work["start"] for worker in use.workers)])
        matches, departures, arrivals = fetches, _gather(fetch_starts, fetches, 0), calls.end
    has_arrow: RowArray = (matches != UNKNOWN) & (arrivals >= departures + _MIN_ARROW_NS)
    return has_arrow


def _slice_consumer(use: LoaderUse, caller: _ThinnedTrack, relay: _Relay | None, arrows: RowArray) -> list[TraceThread]:
    """Slice the threads of the process that reads the loader.

    An arrow ends at the step that trains on its batch. If that step is not known, it ends where the batch was received.
    """
    calls = use.consumer.calls
    has_step = relay.matches != UNKNOWN if relay else np.ones(len(calls), bool)
    if use.consumer.inner_sources and use.workers:
        # A wrapper that reads ahead or rebatches hands on another batch than the one that it has just received.
        has_step &= calls["ticket"] == caller.details["batch"]
    step_arrows = np.where(has_step, arrows, _NO_ARROW)
    received = Slices("received", calls["end"], calls["end"], caller.details, arrows)[arrows != step_arrows]
    if relay is None:
        is_main = 2 * int(np.count_nonzero(calls["flags"] & CallFlag.OFF_MAIN)) <= len(calls)
        waits_and_steps = [*_call_slices(caller, _CALL_NAMES), _step_slices(caller, step_arrows)]
        layers = [waits_and_steps, [*_slices_within_steps(caller), received]]
        return [TraceThread(f"{'main' if is_main else 'other'} thread: {use.label}", layers, is_main)]
    trainer = relay.trainer
    steps = _step_slices(trainer, _scatter(step_arrows, relay.matches, len(trainer.track), _NO_ARROW))
    fetching = _call_slices(caller, _CALL_NAMES | {CallKind.BATCH: "fetch"}, arrows if use.thread_fetches else None)
    return [
        TraceThread(f"main thread: {use.label}", [[*_call_slices(trainer, _CALL_NAMES), steps]], is_main=True),
        TraceThread(f"background thread: {use.label}", [fetching, [received]]),
    ]


def _thin_caller(use: LoaderUse, limit: int) -> _ThinnedTrack:
    """Thin the track of the thread that calls the loader, and number its epochs and batches."""
    track = loop_track(use.consumer, use.training)
    step_end = track.end.copy()
    if not use.is_background:
        # In a trace, a step goes on through the freeing and the lazy reads that follow its batch.
        outer_calls = _outside_steps(track)
        step_end[outer_calls] = np.maximum.reduceat(track.step_end, outer_calls)
    track = replace(track, step_end=step_end)
    epochs, batches = flow_events.number_calls(use.consumer.calls)
    details = {
        "epoch": epochs + 1,
        "batch": np.where(track.is_batch, batches, UNKNOWN),
        "samples": use.consumer.calls["samples"],
    }
    return _ThinnedTrack(track, track.thin(limit), details)


def _match_relay(use: LoaderUse, caller: _ThinnedTrack, limit: int) -> tuple[_ThinnedTrack, _Relay]:
    """Match a background thread's batches to the trainer's waits. A batch that is kept on one side is kept on both."""
    relayed = relay_track(use.consumer.relayed[use.consumer.relayed["kind"] == CallKind.RELAYED])
    relays = flow_events.match_relays(use.consumer.calls, relayed.end)
    kept = relayed.thin(limit) | (_scatter(caller.kept, relays, len(relayed), 0) != 0)
    details = {name: _scatter(column, relays, len(relayed), UNKNOWN) for name, column in caller.details.items()}
    # What the trainer takes right after an epoch's last batch is an end marker, and no step follows it.
    is_matched = details["epoch"] != UNKNOWN
    is_marker = np.append(False, is_matched)[:-1] & ~is_matched
    trainer = replace(
        relayed,
        kind=np.where(is_marker, CallKind.EXHAUSTED, relayed.kind),
        step_end=np.where(is_marker, relayed.end, relayed.step_end),
    )
    caller = replace(caller, kept=caller.kept | (_gather(kept, relays, 0) != 0))
    return caller, _Relay(_ThinnedTrack(trainer, kept, details), relays)


def _has_workers(use: LoaderUse) -> RowArray:
    """Return which calls were served by workers. A loader may have been built anew without any."""
    sources = {worker.process.source or 0 for worker in use.workers}
    if sources and use.consumer.inner_sources:
        sources = set(use.consumer.sources)
    return np.isin(use.consumer.calls["source"], list(sources))


def _outside_steps(track: Track) -> RowArray:
    """Return the indexes of the calls that do not lie within a step."""
    return np.flatnonzero(~np.isin(track.kind, list(_NAMES_WITHIN_STEP)))


def _call_slices(thinned: _ThinnedTrack, names: dict[int, str], arrows: RowArray | None = None) -> list[Slices]:
    """Return the kept calls under the names of their kinds, and the other calls as merged slices."""
    track, kept = thinned.track, thinned.kept
    calls = Slices("", track.start, track.end, thinned.details, arrows, starts_arrows=True)
    named = [replace(calls[kept & (track.kind == kind)], name=name) for kind, name in names.items()]
    # A call within a step is covered by that step, whether the step is kept or merged.
    outer_calls = _outside_steps(track)
    stretches = track[outer_calls].merge(kept[outer_calls])
    totals = {"batches": stretches.batches, "wait_seconds": stretches.busy / 1e9}
    return [*named, Slices("merged batches", stretches.start, stretches.end, totals)[~stretches.is_kept]]


def _step_slices(thinned: _ThinnedTrack, arrows: RowArray) -> Slices:
    track = thinned.track
    return Slices("step", track.end, track.step_end, thinned.details, arrows)[thinned.kept & track.is_batch]


def _slices_within_steps(thinned: _ThinnedTrack) -> list[Slices]:
    track = thinned.track
    return [
        Slices(name, track.start, track.end)[thinned.kept & (track.kind == kind)]
        for kind, name in _NAMES_WITHIN_STEP.items()
    ]


def _slice_workers(
    workers: list[Stream], fetches: RowArray, arrows: RowArray, caller: _ThinnedTrack, limit: int
) -> dict[str, list[TraceThread]]:
    """Slice each worker's fetches. A matched fetch is kept if its call is; the unmatched ones share `limit`."""
    counts = [len(worker.work) for worker in workers]
    call_of_fetch = _scatter(np.arange(len(fetches)), fetches, sum(counts), UNKNOWN)
    calls_by_worker = np.split(call_of_fetch, np.cumsum(counts, dtype=int))[:-1]
    unmatched_limit = fair_limit([int(np.count_nonzero(calls == UNKNOWN)) for calls in calls_by_worker], limit)
    threads = {}
    for worker, calls in zip(workers, calls_by_worker, strict=True):
        track, is_unmatched = worker_track(worker), calls == UNKNOWN
        kept = _gather(caller.kept, calls, 0) != 0
        kept[is_unmatched] = track[is_unmatched].thin(unmatched_limit)
        stretches = track.merge(kept)
        merged = Slices("merged fetches", stretches.start, stretches.end, {"batches": stretches.batches})
        work, kept_calls = worker.work[kept], calls[kept]
        numbers = {name: _gather(caller.details[name], kept_calls, UNKNOWN) for name in ("epoch", "batch")}
        fetch_details, fetch_arrows = {**numbers, "items": work["items"]}, _gather(arrows, kept_calls, _NO_ARROW)
        fetch = Slices("fetch", work["start"], work["collated"], fetch_details, fetch_arrows, starts_arrows=True)
        has_collate = (work["start"] <= work["fetched"]) & (work["fetched"] < work["collated"])
        collate = Slices("collate", work["fetched"], work["collated"])[has_collate]
        hand_off = Slices("hand-off", work["sending"], work["sent"], numbers)[work["ticket"] != UNKNOWN]
        threads[worker.name] = [
            TraceThread("main thread", [[fetch, merged[~stretches.is_kept]], [collate]], is_main=True),
            TraceThread("sending thread", [[hand_off]]),
        ]
    return threads


def _gather(column: RowArray, indexes: RowArray, default: int) -> RowArray:
    """Return `column[indexes]`, with `default` where an index is UNKNOWN."""
    values = np.full(len(indexes), default, np.int64)
    values[indexes != UNKNOWN] = column[indexes[indexes != UNKNOWN]]
    return values


def _scatter(values: RowArray, indexes: RowArray, length: int, default: int) -> RowArray:
    """Return a column of `default` with each value put at its index, unless that is UNKNOWN."""
    column = np.full(length, default, np.int64)
    column[indexes[indexes != UNKNOWN]] = values[indexes != UNKNOWN]
    return column
