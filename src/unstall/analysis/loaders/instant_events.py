"""Find what happened at particular instants, which the stages' totals do not tell: pauses, GIL rivals, slow batches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstall.analysis.batches.grouping import ConsumerRecording
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import Stage
from unstall.analysis.stages import naming
from unstall.runfile.codes import TimeKind
from unstall.runfile.events import Frame
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.analysis.batches.batch_times import Intervals
    from unstall.runfile.run import RowArray

_SAMPLED_KINDS = (TimeKind.CPU, TimeKind.BLOCKED, TimeKind.HELPER_CPU, TimeKind.HELPER_BLOCKED)
# A full garbage collection takes at least this long once a framework is loaded, and a young one far less.
_LONG_PAUSE_NS = 20_000_000
# A batch is slow if it takes this many times the median, which ordinary variation does not reach.
_SLOW_FACTOR = 4
# If more than this share of the batches are slow, they are the pipeline's usual cost and no outliers.
_MAX_SLOW_SHARE = 0.25
# A shorter excess may be the machine's doing, so it counts only if it recurs and is a large part of the work.
_LONG_EXCESS_SECONDS = 1
# Slow batches matter if their excess is the first share of all the work, or the second of the time the loop starved.
_MIN_SHARE_OF_WORK, _MIN_SHARE_OF_WAIT = 0.3, 0.5


class SlowBatches(NamedTuple):
    """The few batches that took workers many times the usual. Their time is one stage's, and not spread over all."""

    seconds: RowArray
    """What each of them took."""
    usual_seconds: float
    share: float
    """The part of all the work that they took beyond the usual."""
    stage: Stage | None
    """The stage that was sampled most meanwhile."""


def long_gc_pauses(stream: Stream) -> RowArray:
    """Return the rows of the garbage collector's long pauses in one process."""
    weights = stream.weights
    pauses: RowArray = weights[(weights["kind"] == TimeKind.COLLECTING) & (weights["nanoseconds"] >= _LONG_PAUSE_NS)]
    return pauses


def gc_pauses_in_epochs(consumer: ConsumerRecording) -> RowArray:
    """Return a trainer's long pauses that ended in one of the loader's calls, or in a step between two of them."""
    pauses, calls = long_gc_pauses(consumer.stream), consumer.calls
    if not len(calls) or not len(pauses):
        return pauses[:0]
    positions = np.searchsorted(calls["end"], pauses["time"]).clip(max=len(calls) - 1)
    next_calls = calls[positions]
    is_mid_epoch = (positions > 0) & (calls["epoch"][positions - 1] == next_calls["epoch"])
    in_epochs: RowArray = pauses[
        (pauses["time"] <= next_calls["end"]) & (is_mid_epoch | (pauses["time"] >= next_calls["start"]))
    ]
    return in_epochs


def count_gil_rivals(profile: LoaderProfile) -> Counter[Frame]:
    """Count how often another thread was seen at each line while it kept the GIL from the loader."""
    counts: Counter[Frame] = Counter()
    for stream in profile.recording.workers or [consumer.stream for consumer in profile.recording.consumers]:
        stack_ids = stream.weights["stack"][stream.weights["kind"] == TimeKind.RIVAL].tolist()
        counts.update(frame for stack_id in stack_ids if (frame := _stage_frame(stream, stack_id)))
    return counts


def busiest_stage_during(profile: LoaderProfile, windows: Callable[[Stream], Intervals]) -> Stage | None:
    """Return the stage that was sampled most within the sorted intervals that `windows` gives for each process."""
    stage_by_function = {(stage.file, stage.function): stage for stage, _ in profile.stages}
    sampled_ns: Counter[Stage] = Counter()
    for stream in [*profile.recording.workers, *(consumer.stream for consumer in profile.recording.consumers)]:
        starts, ends = windows(stream)
        if not len(starts):
            continue
        samples = stream.weights[np.isin(stream.weights["kind"], _SAMPLED_KINDS)]
        window_numbers = np.searchsorted(starts, samples["time"]) - 1
        samples = samples[(window_numbers >= 0) & (samples["time"] <= ends[window_numbers])]
        for stack_id, nanoseconds in samples[["stack", "nanoseconds"]].tolist():
            if frame := _stage_frame(stream, stack_id):
                _, function = naming.function_key(frame)
                if stage := stage_by_function.get((frame.file, function)):
                    sampled_ns[stage] += nanoseconds
    return max(sampled_ns, key=sampled_ns.__getitem__, default=None)


def find_slow_batches(profile: LoaderProfile) -> SlowBatches | None:
    """Return the workers' rare slow batches, or None if there are none that matter."""
    if not len(profile.worker_batches):
        return None
    seconds = profile.fetch_times
    usual = float(np.median(seconds))
    step = profile.loader.step_percentiles.p50 if profile.loader.step_percentiles else 0
    # A batch that the queue of ready ones can cover holds nothing up.
    is_slow = seconds > max(_SLOW_FACTOR * usual, step * (profile.source.num_workers or 1))
    count, excess = int(is_slow.sum()), float((seconds[is_slow] - usual).sum())
    is_large_part = excess >= _MIN_SHARE_OF_WORK * seconds.sum()
    if excess >= _LONG_EXCESS_SECONDS:
        matters = is_large_part or excess >= _MIN_SHARE_OF_WAIT * profile.starved_seconds
    else:
        matters = is_large_part and count > 1
    if not matters or count > _MAX_SLOW_SHARE * len(seconds):
        return None

    def slow_intervals(stream: Stream) -> Intervals:
        rows = stream.work[is_slow[np.searchsorted(profile.worker_batches["start"], stream.work["start"])]]
        return rows["start"], rows["collated"]

    stage = busiest_stage_during(profile, slow_intervals)
    return SlowBatches(seconds[is_slow], usual, excess / float(seconds.sum()), stage)


def _stage_frame(stream: Stream, stack_id: int) -> Frame | None:
    return naming.choose_stage_frame(stream.stacks.get(stack_id, ()), frozenset()).frame
