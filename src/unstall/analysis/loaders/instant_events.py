"""What the samplers saw at particular moments, which the stages' totals do not tell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import Stage
from unstall.analysis.stages.naming import choose_stage_frame, function_key
from unstall.runfile.codes import TimeKind
from unstall.runfile.events import Frame
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.analysis.batches.batch_times import Intervals
    from unstall.analysis.batches.grouping import ConsumerRecording
    from unstall.runfile.run import RowArray

_LONG_PAUSE_NS = 20_000_000  # a full collection, with a framework loaded
_SAMPLED = (TimeKind.CPU, TimeKind.BLOCKED, TimeKind.HELPER_CPU, TimeKind.HELPER_BLOCKED)


def long_gc_pauses(stream: Stream) -> RowArray:
    """The rows of the garbage collector's long pauses."""
    rows = stream.weights
    return rows[(rows["kind"] == TimeKind.COLLECTING) & (rows["nanoseconds"] >= _LONG_PAUSE_NS)]  # type: ignore[no-any-return]


def gc_pauses_in_epochs(part: ConsumerRecording) -> RowArray:
    """Those of a trainer that fell into one of the loader's calls, or into a step between two."""
    rows = long_gc_pauses(part.stream)
    if not len(part.calls) or not len(rows):
        return rows[:0]
    at = np.searchsorted(part.calls["end"], rows["time"]).clip(max=len(part.calls) - 1)
    calls = part.calls[at]
    in_step = (at > 0) & (part.calls["epoch"][at - 1] == calls["epoch"])
    return rows[(rows["time"] <= calls["end"]) & (in_step | (rows["time"] >= calls["start"]))]  # type: ignore[no-any-return]


def count_gil_rivals(observed: LoaderProfile) -> Counter[Frame]:
    """How often another thread was seen at each place while it kept the GIL from the loader."""
    seen: Counter[Frame] = Counter()
    for stream in observed.recording.workers or [part.stream for part in observed.recording.consumers]:
        stacks = stream.weights["stack"][stream.weights["kind"] == TimeKind.RIVAL]
        seen.update(frame for stack in stacks.tolist() if (frame := _place(stream, stack)))
    return seen


def busiest_stage_during(observed: LoaderProfile, windows: Callable[[Stream], Intervals]) -> Stage | None:
    """The function that was sampled most within the times that `windows` gives, in order, for each process."""
    by_name = {(stage.file, stage.function): stage for stage, _ in observed.stages}
    weights: Counter[Stage] = Counter()
    for stream in [*observed.recording.workers, *(part.stream for part in observed.recording.consumers)]:
        starts, ends = windows(stream)
        rows = stream.weights[np.isin(stream.weights["kind"], _SAMPLED)] if len(starts) else stream.weights[:0]
        at = np.searchsorted(starts, rows["time"]) - 1
        for stack, nanoseconds in rows[(at >= 0) & (rows["time"] <= ends[at])][["stack", "nanoseconds"]].tolist():
            if (frame := _place(stream, stack)) and (stage := by_name.get((frame.file, function_key(frame)[1]))):
                weights[stage] += nanoseconds
    return max(weights, key=weights.__getitem__, default=None)


def _place(stream: Stream, stack: int) -> Frame | None:
    return choose_stage_frame(stream.stacks.get(stack, ()), frozenset()).frame


if TYPE_CHECKING:
    from unstall.analysis.batches.batch_times import Intervals
    from unstall.runfile.run import RowArray

_FACTOR, _RARE = 4, 0.25
_LONE_SECONDS = 1  # a single shorter one may be the machine's doing
_OF_THE_WORK, _OF_THE_WAIT = 0.3, 0.5


class SlowBatches(NamedTuple):
    seconds: RowArray
    """What each of them took."""
    usual_seconds: float
    share: float
    """The part of all the work that they took beyond the usual."""
    stage: Stage | None
    """The function that was sampled most meanwhile."""


def find_slow_batches(observed: LoaderProfile) -> SlowBatches | None:
    """None if there are none that matter."""
    if not len(observed.worker_batches):
        return None
    times = observed.fetch_times
    usual = float(np.median(times))
    step = observed.loader.step_percentiles.p50 if observed.loader.step_percentiles else 0
    # One that the queue of ready batches can cover holds nothing up.
    slow = times > max(_FACTOR * usual, step * (observed.source.num_workers or 1))
    count, excess = int(slow.sum()), float((times[slow] - usual).sum())
    is_long = excess >= _LONE_SECONDS
    is_costly = excess >= _OF_THE_WORK * times.sum() or (is_long and excess >= _OF_THE_WAIT * observed.starved_seconds)
    if not (is_costly and 2 - is_long <= count <= _RARE * len(times)):
        return None

    def slow_batches(stream: Stream) -> Intervals:
        rows = stream.work[slow[np.searchsorted(observed.worker_batches["start"], stream.work["start"])]]
        return rows["start"], rows["collated"]

    return SlowBatches(times[slow], usual, excess / float(times.sum()), busiest_stage_during(observed, slow_batches))
