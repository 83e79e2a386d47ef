"""Turn a loader's calls into a wait and a step for each batch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches.grouping import ConsumerRecording, LoaderRecording
from unstall.analysis.verdicts import MIN_BATCHES
from unstall.runfile.codes import CallFlag, CallKind

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

    Intervals = tuple[RowArray, RowArray]

_MANY_EPOCHS = 4
_NO_STEP_NS = 1_000_000  # as long as it may take just to look at a batch and hand it on
_LARGE_WAIT = 0.3


@dataclass(frozen=True)
class BatchTimes:
    """One entry for each batch, in seconds. An epoch's `iter()` goes to its first batch, and its end to the last."""

    wait: RowArray
    cycle: RowArray
    """The wait and the step that followed."""
    samples: RowArray
    epoch_starts: RowArray
    wait_is_known: bool
    background_seconds: float | None
    unused_wait: float
    """Time in the calls of a process that never got a batch."""
    peer_wait: RowArray | None = None
    """The part of the step that went on waiting for another rank's loader."""

    @property
    def step(self) -> RowArray:
        """What is left of the cycle."""
        step: RowArray = np.maximum(self.cycle - self.wait, 0)
        return step if self.peer_wait is None else step - self.peer_wait


def measure_batch_times(
    group: LoaderRecording,
    *,
    training: list[LoaderRecording],
    apart: list[LoaderRecording],
    background: bool,
    sets_pace: bool,
) -> BatchTimes:
    """`apart` are the loaders whose time is no part of a training step, such as a validation pass inside one.

    Only a loader that `sets_pace` can own the time between its epochs; one that is read now and then does not.
    """
    waits, cycles, samples, firsts = [np.zeros(0)], [np.zeros(0)], [np.zeros(0, np.int32)], [np.zeros(0, bool)]
    in_background = unused_wait = 0.0
    for part in group.consumers:
        calls = part.calls
        wait = np.maximum(calls["end"] - calls["start"], 0)
        if group in apart and training:
            gap = evaluation_step_times(part, training)
        else:
            gap = steps_after(calls, between_epochs=sets_pace)
            others = apart if training else []
            if nested := [_busy(p, training) for other in others for p in other.consumers if p.stream is part.stream]:
                starts, ends = (np.concatenate(column) for column in zip(*nested, strict=True))
                gap -= _overlap((calls["end"], calls["end"] + gap), (starts, ends))
        cycle = wait + gap
        if background:
            off_main = calls["flags"] & CallFlag.OFF_MAIN != 0
            in_background += float(wait[off_main].sum()) / 1e9
            relayed = _overlap((calls["start"], calls["start"] + cycle), (part.relayed["start"], part.relayed["end"]))
            wait = np.where(off_main, relayed, wait)
        is_batch = calls["kind"] == CallKind.BATCH
        if not (count := int(np.count_nonzero(is_batch))):
            unused_wait += float(wait.sum()) / 1e9
            continue
        owner = np.clip(np.cumsum(is_batch) - (calls["kind"] != CallKind.OPENED), 0, count - 1)
        waits.append(np.bincount(owner, wait, count) / 1e9)
        cycles.append(np.bincount(owner, cycle, count) / 1e9)
        samples.append(calls["samples"][is_batch])
        firsts.append(np.diff(calls["epoch"][is_batch], prepend=0) != 0)
    relays = sum(int(np.count_nonzero(part.relayed["kind"] == CallKind.RELAYED)) for part in group.consumers)
    # What was timed is a lower bound, and that settles nothing unless it is large.
    is_large = sum(map(np.sum, waits)) > _LARGE_WAIT * sum(map(np.sum, cycles))
    misses_waits = 2 * group.count_batches(CallFlag.UNTIMED) > group.count_batches() and not is_large
    return BatchTimes(
        wait=np.concatenate(waits),
        cycle=np.concatenate(cycles),
        samples=np.concatenate(samples),
        epoch_starts=np.flatnonzero(np.concatenate(firsts)),
        wait_is_known=(not background or 2 * relays >= group.count_batches()) and not misses_waits,
        background_seconds=in_background if background else None,
        unused_wait=unused_wait,
    )


def steps_after(calls: RowArray, *, between_epochs: bool = False) -> RowArray:
    """The time after each call that belongs to a step. Where epochs are open at once, each second counts once.

    With `between_epochs`, a loop that takes its steps after short epochs, as with `next(iter(loader))`, gets that time.
    """
    gap, is_batch = step_times_in_epochs(calls), calls["kind"] == CallKind.BATCH
    if (firsts := np.flatnonzero(np.diff(calls["epoch"], prepend=0))).size < 2:
        return gap
    batches = np.add.reduceat(is_batch, firsts, dtype=np.int64)
    are_short = len(firsts) >= _MANY_EPOCHS and np.median(batches) < MIN_BATCHES
    if not are_short and (np.diff(calls["start"][is_batch]) >= 0).all():
        return gap
    order = np.argsort(calls["start"], kind="stable")
    pause = np.zeros(len(calls), np.int64)
    pause[order[:-1]] = calls["start"][order[1:]] - calls["end"][order[:-1]]
    if 10 * np.count_nonzero(pause < 0) > len(calls):
        return gap  # several threads call at once, so the next call does not end a step
    pause = np.maximum(pause, 0)
    step = np.median(np.add.reduceat(gap, firsts) / np.maximum(batches, 1))
    takes_first_only = np.median(batches) <= 1 and 2 * np.count_nonzero(calls["kind"] == CallKind.EXHAUSTED) < len(
        firsts
    )
    if between_epochs and are_short and (takes_first_only or step < _NO_STEP_NS):
        pause[order[-1]] = np.median(np.maximum.reduceat(pause, firsts))  # no call marks the end of the last step
        return pause
    return _overlap((calls["end"], calls["end"] + pause), (calls["end"], calls["end"] + gap))


def step_times_in_epochs(calls: RowArray) -> RowArray:
    """The time from each batch to the epoch's next call."""
    gap = np.zeros(len(calls), np.int64)
    kinds = calls["kind"]
    continued = (calls["epoch"][1:] == calls["epoch"][:-1]) & np.isin(
        kinds[:-1], (CallKind.BATCH, CallKind.FREED, CallKind.READ)
    )
    gap[:-1] = np.maximum(calls["start"][1:] - calls["end"][:-1], 0) * continued
    # After `break`, an iterator may be held long after its last step; a typical step bounds that one.
    last = np.flatnonzero(continued & (kinds[1:] == CallKind.RELEASED))
    if len(last):
        continued &= ~np.isin(kinds[1:], (CallKind.RELEASED, CallKind.FREED, CallKind.READ))
        if continued.any():
            gap[last] = np.minimum(gap[last], np.median(gap[:-1][continued]))
    return gap


def evaluation_step_times(part: ConsumerRecording, training: list[LoaderRecording]) -> RowArray:
    """An evaluation step ends, at the latest, when training asks for its next batch."""
    calls, gap = part.calls, steps_after(part.calls)
    resumed = [p.calls["start"] for group in training for p in group.consumers if p.stream is part.stream]
    starts = np.append(np.sort(np.concatenate([np.zeros(0, np.int64), *resumed])), np.iinfo(np.int64).max)
    following = starts[np.minimum(np.searchsorted(starts, calls["end"]), len(starts) - 1)]
    return np.minimum(gap, np.maximum(following - calls["end"], 0))  # type: ignore[no-any-return]


def _busy(part: ConsumerRecording, training: list[LoaderRecording]) -> Intervals:
    """When a loader, or the step that it feeds, kept the main thread from training."""
    on_main = part.calls["flags"] & CallFlag.OFF_MAIN == 0
    return part.calls["start"][on_main], (part.calls["end"] + evaluation_step_times(part, training))[on_main]


def _overlap(windows: Intervals, intervals: Intervals) -> RowArray:
    """How much of each window the intervals cover, with their own overlaps counted once."""
    if not len(intervals[0]):
        return np.zeros(len(windows[0]), np.int64)
    order = np.argsort(intervals[0], kind="stable")
    ends = np.maximum.accumulate(np.maximum(intervals[1], intervals[0])[order])
    starts = np.maximum(intervals[0][order], np.append(intervals[0][order[0]], ends[:-1]))
    before = np.append(0, np.cumsum(ends - starts))

    def covered_until(times: RowArray) -> RowArray:
        last = np.maximum(np.searchsorted(starts, times, side="right") - 1, 0)
        return before[last] + np.clip(times - starts[last], 0, (ends - starts)[last])  # type: ignore[no-any-return]

    return covered_until(windows[1]) - covered_until(windows[0])


_ALIKE = 0.1


def with_peer_waits(timelines: list[BatchTimes]) -> list[BatchTimes]:
    """Of one loader on each of several ranks."""
    counts = [len(timeline.wait) for timeline in timelines]
    count = min(counts)
    if len(timelines) < 2 or count < (1 - _ALIKE) * max(counts) or not all(t.wait_is_known for t in timelines):
        return timelines
    waits = np.array([timeline.wait[:count] for timeline in timelines])
    steps = np.array([timeline.step[:count] for timeline in timelines])
    shortest = steps.min(axis=0)
    by_batch = np.minimum(waits.max(axis=0) - waits, steps - shortest)
    # With gradient accumulation the ranks meet only now and then, and just the totals tell.
    wait_totals, step_totals = waits.sum(axis=1), steps.sum(axis=1)
    in_all = np.minimum(wait_totals.max() - wait_totals, step_totals - step_totals.min())
    found = []
    for timeline, own, step, total in zip(timelines, by_batch, steps, in_all, strict=True):
        spare = step - shortest - own
        if total > own.sum() and spare.any():
            own = own + spare * min((total - own.sum()) / spare.sum(), 1)
        found.append(replace(timeline, peer_wait=np.append(own, np.zeros(len(timeline.wait) - count))))
    return found
