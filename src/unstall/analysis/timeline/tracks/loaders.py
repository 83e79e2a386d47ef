"""The tracks of one loader, in the process that reads it and in its workers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches.batch_times import evaluation_step_times, step_times_in_epochs
from unstall.analysis.batches.grouping import ConsumerRecording, LoaderRecording
from unstall.analysis.timeline.tracks import journeys, thinning
from unstall.analysis.timeline.tracks.records import Slices, Track
from unstall.runfile.codes import UNKNOWN, CallFlag, CallKind
from unstall.runfile.events import BatchSource
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_WAITS = {
    CallKind.OPENED: "iter()",
    CallKind.BATCH: "wait",
    CallKind.EXHAUSTED: "end of epoch",
    CallKind.FAILED: "failed",
}
_IN_A_STEP = {CallKind.FREED: "free the batch before", CallKind.READ: "lazy read"}
_LEAST_FLIGHT_NS = 1000  # a viewer needs an arrow to start before it ends


@dataclass(frozen=True)
class Reading:
    """One process's use of one loader."""

    label: str
    source: BatchSource
    part: ConsumerRecording
    workers: list[Stream]
    is_background: bool
    training: list[LoaderRecording]
    """The loaders whose next batch ends a step of this one."""


@dataclass(frozen=True)
class Drawn:
    """The tracks of a reading, by the names of their streams."""

    tracks: dict[str, list[Track]]
    merged_batches: int
    unjoined_batches: int
    """Those that are drawn, and came from a worker or thread, but have no arrow."""


@dataclass(frozen=True)
class _Calls:
    """Columns of a thread's waits. `until` is the end of the step that follows each."""

    rows: RowArray
    until: RowArray
    kept: RowArray
    details: dict[str, RowArray]


def draw(reading: Reading, most: int, first_arrow: int) -> Drawn:
    """It keeps `most` rows of each table, and the rows that those are joined to. An arrow takes a number per call."""
    part, calls = reading.part, reading.part.calls
    epoch, batch = journeys.places(calls)
    is_batch = calls["kind"] == CallKind.BATCH
    details = {"epoch": epoch + 1, "batch": np.where(is_batch, batch, UNKNOWN), "samples": calls["samples"]}
    own = _Calls(calls, _step_ends(reading), thinning.notable(_lengths(calls), most), details)
    taken = part.relayed[part.relayed["kind"] == CallKind.RELAYED]
    relay = journeys.relays(calls, taken["end"]) if reading.is_background else np.full(len(calls), UNKNOWN)
    relayed = _relayed(taken, relay, own, most)
    maker = journeys.makers(reading.source, part, reading.workers)
    if passes_on := reading.is_background and not reading.workers:
        joined = (relay != UNKNOWN) & (np.append(taken["end"], 0)[relay] >= calls["start"] + _LEAST_FLIGHT_NS)
    else:
        began = np.concatenate([*(worker.work["start"] for worker in reading.workers), [0]])[maker]
        joined = (maker != UNKNOWN) & (calls["end"] >= began + _LEAST_FLIGHT_NS)
    arrow = np.where(joined & own.kept, first_arrow + np.arange(len(calls)), 0)
    # A wrapper that reads ahead or rebatches hands on another batch than the one that it has just received.
    is_used = (calls["ticket"] == batch) | (not part.inner_sources or not reading.workers)
    is_used &= (relay != UNKNOWN) | (not reading.is_background)
    tracks = _worker_tracks(reading.workers, maker, arrow, own, most)
    received = Slices("received", calls["end"], calls["end"], details, arrow)[(arrow != 0) & ~is_used]
    on_main = 2 * np.count_nonzero(calls["flags"] & CallFlag.OFF_MAIN) <= len(calls)
    if reading.is_background:
        making = _waits(own, {**_WAITS, CallKind.BATCH: "fetch"}, arrow if passes_on else None)
        arrows = _scatter(np.where(is_used, arrow, 0), relay, len(taken), 0)
        steps = [*_waits(relayed, {**_WAITS, CallKind.RELAYED: "wait"}), _steps(relayed, CallKind.RELAYED, arrows)]
        tracks[part.stream.name] = [
            Track(f"main thread: {reading.label}", [steps], is_main=True),
            Track(f"background thread: {reading.label}", [making, [received]]),
        ]
    else:
        steps = [*_waits(own, _WAITS), _steps(own, CallKind.BATCH, np.where(is_used, arrow, 0))]
        name = f"{'main' if on_main else 'other'} thread: {reading.label}"
        tracks[part.stream.name] = [Track(name, [steps, [*_within_steps(own), received]], is_main=bool(on_main))]
    unjoined = np.count_nonzero(is_batch & own.kept & ~joined & (passes_on | _from_workers(reading)))
    return Drawn(tracks, int(np.count_nonzero(is_batch & ~own.kept)), int(unjoined))


def _from_workers(reading: Reading) -> RowArray:
    """Which calls had workers. A loader may have been built anew without any."""
    sources = reading.part.sources if reading.part.inner_sources else {w.process.source or 0 for w in reading.workers}
    return np.isin(reading.part.calls["source"], list(sources) if reading.workers else [])


def _lengths(calls: RowArray) -> RowArray:
    return np.maximum(calls["end"] - calls["start"], 0)  # type: ignore[no-any-return]


def _scatter(values: RowArray, positions: RowArray, length: int, empty: int) -> RowArray:
    """The values at their positions in another table; UNKNOWN is no position."""
    column = np.full(length + 1, empty, np.int64)
    column[positions] = values
    return column[:-1]


def _step_ends(reading: Reading) -> RowArray:
    """A step goes on through the freeing and the lazy reads that follow its batch."""
    calls = reading.part.calls
    if reading.is_background:
        return np.asarray(calls["end"])
    gaps = evaluation_step_times(reading.part, reading.training) if reading.training else step_times_in_epochs(calls)
    ends: RowArray = np.maximum(calls["end"], calls["start"]) + gaps
    heads = np.flatnonzero(~np.isin(calls["kind"], list(_IN_A_STEP)))
    ends[heads] = np.maximum.reduceat(ends, heads)
    return ends


def _relayed(taken: RowArray, relay: RowArray, own: _Calls, most: int) -> _Calls:
    """The trainer's waits for a background thread. A batch that is kept on either side is kept on both."""
    kept = thinning.notable(_lengths(taken), most) | (_scatter(own.kept, relay, len(taken), 0) != 0)
    own.kept[np.append(kept, False)[relay]] = True
    until = np.maximum(np.append(taken["start"], 0)[1:], taken["end"])
    details = {name: _scatter(column, relay, len(taken), UNKNOWN) for name, column in own.details.items()}
    markers = 1 + np.flatnonzero((details["epoch"][:-1] != UNKNOWN) & (details["epoch"][1:] == UNKNOWN))
    taken["kind"][markers], until[markers] = CallKind.EXHAUSTED, taken["end"][markers]
    return _Calls(taken, until, kept, details)


def _waits(calls: _Calls, names: dict[int, str], arrow: RowArray | None = None) -> list[Slices]:
    rows = calls.rows
    every = Slices("", rows["start"], rows["end"], calls.details, arrow, sends=True)
    found = [replace(every[calls.kept & (rows["kind"] == kind)], name=name) for kind, name in names.items()]
    # What lies within a step is covered by that step, whether it is kept or merged.
    heads = np.flatnonzero(~np.isin(rows["kind"], list(_IN_A_STEP)))
    totals = {
        "batches": np.isin(rows["kind"][heads], (CallKind.BATCH, CallKind.RELAYED)),
        "wait_seconds": _lengths(rows)[heads] / 1e9,
    }
    spans = rows["start"][heads], calls.until[heads]
    return [*found, thinning.merged("merged batches", *spans, calls.kept[heads], **totals)]


def _steps(calls: _Calls, kind: int, arrow: RowArray) -> Slices:
    every = Slices("step", calls.rows["end"], calls.until, calls.details, arrow)
    return every[calls.kept & (calls.rows["kind"] == kind)]


def _within_steps(calls: _Calls) -> list[Slices]:
    chosen = {name: calls.rows[calls.kept & (calls.rows["kind"] == kind)] for kind, name in _IN_A_STEP.items()}
    return [Slices(name, rows["start"], rows["end"]) for name, rows in chosen.items()]


def _worker_tracks(
    workers: list[Stream], maker: RowArray, arrow: RowArray, calls: _Calls, most: int
) -> dict[str, list[Track]]:
    counts = [len(worker.work) for worker in workers]
    taker = _scatter(np.arange(len(maker)), maker, sum(counts), UNKNOWN)
    takers = np.split(taker, np.cumsum(counts, dtype=int))[:-1]
    # Rows that are joined to a call follow it. The others share an allowance of their own.
    spare = thinning.cap([int(np.count_nonzero(some == UNKNOWN)) for some in takers], most)
    tracks = {}
    for worker, some in zip(workers, takers, strict=True):
        work, is_joined = worker.work, some != UNKNOWN
        kept = np.empty(len(work), bool)
        kept[is_joined] = calls.kept[some[is_joined]]
        kept[~is_joined] = thinning.notable((work["collated"] - work["start"])[~is_joined], spare)
        rest = thinning.merged("merged fetches", work["start"], work["collated"], kept, batches=np.ones_like(kept))
        work, some = work[kept], some[kept]
        place = {name: _gather(calls.details[name], some, UNKNOWN) for name in ("epoch", "batch")}
        arrows = _gather(arrow, some, 0)
        fetch = Slices("fetch", work["start"], work["collated"], {**place, "items": work["items"]}, arrows, sends=True)
        collates = (work["start"] <= work["fetched"]) & (work["fetched"] < work["collated"])
        collate = Slices("collate", work["fetched"], work["collated"])[collates]
        sent = Slices("hand-off", work["sending"], work["sent"], place)[work["ticket"] != UNKNOWN]
        tracks[worker.name] = [
            Track("main thread", [[fetch, rest], [collate]], is_main=True),
            Track("sending thread", [[sent]]),
        ]
    return tracks


def _gather(column: RowArray, positions: RowArray, empty: int) -> RowArray:
    found = np.full(len(positions), empty, np.int64)
    found[positions != UNKNOWN] = column[positions[positions != UNKNOWN]]
    return found
