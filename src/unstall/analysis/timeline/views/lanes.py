"""The lanes of a timeline: a loop's waits, and its workers' batches."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from unstall.analysis.batches.grouping import ConsumerRecording
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.timeline.tracks.clocks import Clock
from unstall.analysis.timeline.views import thinning
from unstall.analysis.timeline.views.records import Lane, Stall
from unstall.runfile.codes import CallFlag, CallKind
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_MAX_STALLS = 10
# A stall takes at least a millisecond, clearly more than most waits, and a good part of the usual batch.
_LEAST_STALL, _OVER_WAIT, _OF_CYCLE = 0.001, 1.25, 0.25
_BATCHES = (CallKind.BATCH, CallKind.RELAYED)
_CAUSES = {
    CallKind.OPENED: "starting an epoch",
    CallKind.EXHAUSTED: "ending an epoch",
    CallKind.RELEASED: "ending an epoch",
    CallKind.FAILED: "a call that failed",
    CallKind.FREED: "freeing batch {:,}",
    CallKind.READ: "reading batch {:,}",
}


class _Calls(NamedTuple):
    """In nanoseconds. Each is busy from its start, and with what follows it takes `length`."""

    start: RowArray
    busy: RowArray
    length: RowArray
    kind: RowArray


def of_loop(observed: LoaderProfile, title: str, clock: Clock, limit: int) -> tuple[Lane, list[Stall]]:
    """If the trainer's wait is not known, the lane has the work of the thread that read the loader for it."""
    known = observed.batch_times.wait_is_known
    relayed = known and observed.batch_times.background_seconds is not None
    calls = _in_order([_of_part(part, clock, relayed=relayed) for part in observed.recording.consumers])
    long = _stalled(observed, calls) if known else np.zeros(0, int)
    numbers = np.cumsum(np.isin(calls.kind, _BATCHES))[long].tolist()
    stalls = [
        Stall(
            start=round(calls.start[at] / 1e3),
            length=round(calls.busy[at] / 1e3),
            cause=_CAUSES.get(calls.kind[at], "batch {:,}").format(number),
        )
        for at, number in zip(long, numbers, strict=True)
    ]
    return _lane(title, "wait" if known else "work", calls, limit, long), stalls


def worker_streams(observed: LoaderProfile) -> dict[int, list[Stream]]:
    """By the worker's number, since those that start anew in each epoch share a lane."""
    found = defaultdict(list)
    for stream in observed.recording.workers:
        if len(stream.work):
            found[stream.process.worker or 0].append(stream)
    return dict(sorted(found.items()))


def of_worker(number: int, streams: list[Stream], clock: Clock, limit: int) -> Lane:
    """It is busy from the start of a batch until that is collated."""
    parts = []
    for stream in streams:
        busy = np.maximum(stream.work["collated"] - stream.work["start"], 0)
        parts.append(
            _Calls(stream.work["start"] + clock.of_stream[stream.name], busy, busy, np.full(len(busy), CallKind.BATCH))
        )
    return _lane(f"worker {number}", "work", _in_order(parts), limit, np.zeros(0, int))


def _of_part(part: ConsumerRecording, clock: Clock, *, relayed: bool) -> _Calls:
    rows = part.calls
    if relayed:
        rows = np.concatenate([rows[rows["flags"] & CallFlag.OFF_MAIN == 0], part.relayed])
    busy, kind = np.maximum(rows["end"] - rows["start"], 0), rows["kind"]
    # A dropped iterator may have been held long after its last step.
    continued = (rows["epoch"][1:] == rows["epoch"][:-1]) & (kind[1:] != CallKind.RELEASED)
    length = busy.copy()
    length[:-1] = np.maximum(np.diff(rows["start"]) * continued, busy[:-1])
    return _Calls(rows["start"] + clock.of_stream[part.stream.name], busy, length, kind)


def _in_order(parts: list[_Calls]) -> _Calls:
    calls = parts[0] if len(parts) == 1 else _Calls(*map(np.concatenate, zip(*parts, strict=True)))
    if np.all(calls.start[1:] >= calls.start[:-1]):
        return calls
    order = np.argsort(calls.start, kind="stable")
    return _Calls(*(column[order] for column in calls))


def _stalled(observed: LoaderProfile, calls: _Calls) -> RowArray:
    wait, cycle = float(np.percentile(observed.batch_times.wait, 75)), float(np.median(observed.batch_times.cycle))
    longest = thinning.largest(calls.busy, _MAX_STALLS)
    return longest[calls.busy[longest] >= 1e9 * max(_LEAST_STALL, _OVER_WAIT * wait, _OF_CYCLE * cycle)]


def _lane(title: str, kind: Literal["wait", "work"], calls: _Calls, limit: int, kept: RowArray) -> Lane:
    def micro(nanoseconds: RowArray) -> RowArray:
        return np.rint(nanoseconds / 1e3).astype(np.int64)

    rest = np.diff(calls.start, append=calls.start[-1:]) - calls.busy
    cuts = thinning.cuts(calls.busy, rest, limit, kept)
    starts = calls.start[cuts]
    return Lane(
        title=title,
        kind=kind,
        after=np.diff(micro(starts), prepend=0).tolist(),
        length=micro(np.maximum.reduceat(calls.start + calls.length, cuts) - starts).tolist(),
        busy=micro(np.add.reduceat(calls.busy, cuts)).tolist(),
        calls=np.diff(cuts, append=len(rest)).tolist(),
        batches=np.add.reduceat(np.isin(calls.kind, _BATCHES), cuts, dtype=np.int64).tolist(),
    )
