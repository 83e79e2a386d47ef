"""What the samplers saw at particular moments, which the stages' totals do not tell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis import naming
from unstall.analysis.observed import Observed
from unstall.analysis.result import Stage
from unstall.runfile.codes import Weight
from unstall.runfile.run import Frame, Stream

if TYPE_CHECKING:
    from unstall.analysis.batch_times import Intervals
    from unstall.analysis.groups import Part
    from unstall.runfile.run import Rows

_LONG_PAUSE_NS = 20_000_000  # a full collection, with a framework loaded
_SAMPLED = (Weight.CPU, Weight.BLOCKED, Weight.HELPER_CPU, Weight.HELPER_BLOCKED)


def pauses(stream: Stream) -> Rows:
    """The rows of the garbage collector's long pauses."""
    rows = stream.weights
    return rows[(rows["kind"] == Weight.COLLECTING) & (rows["nanoseconds"] >= _LONG_PAUSE_NS)]  # type: ignore[no-any-return]


def pauses_in_epochs(part: Part) -> Rows:
    """Those of a trainer that fell into one of the loader's calls, or into a step between two."""
    rows = pauses(part.stream)
    if not len(part.calls) or not len(rows):
        return rows[:0]
    at = np.searchsorted(part.calls["end"], rows["time"]).clip(max=len(part.calls) - 1)
    calls = part.calls[at]
    in_step = (at > 0) & (part.calls["epoch"][at - 1] == calls["epoch"])
    return rows[(rows["time"] <= calls["end"]) & (in_step | (rows["time"] >= calls["start"]))]  # type: ignore[no-any-return]


def rivals(observed: Observed) -> Counter[Frame]:
    """How often another thread was seen at each place while it kept the GIL from the loader."""
    seen: Counter[Frame] = Counter()
    for stream in observed.group.workers or [part.stream for part in observed.group.parts]:
        stacks = stream.weights["stack"][stream.weights["kind"] == Weight.RIVAL]
        seen.update(frame for stack in stacks.tolist() if (frame := _place(stream, stack)))
    return seen


def stage_during(observed: Observed, windows: Callable[[Stream], Intervals]) -> Stage | None:
    """The function that was sampled most within the times that `windows` gives, in order, for each process."""
    by_name = {(stage.file, stage.function): stage for stage, _ in observed.stages}
    weights: Counter[Stage] = Counter()
    for stream in [*observed.group.workers, *(part.stream for part in observed.group.parts)]:
        starts, ends = windows(stream)
        rows = stream.weights[np.isin(stream.weights["kind"], _SAMPLED)] if len(starts) else stream.weights[:0]
        at = np.searchsorted(starts, rows["time"]) - 1
        for stack, nanoseconds in rows[(at >= 0) & (rows["time"] <= ends[at])][["stack", "nanoseconds"]].tolist():
            if (frame := _place(stream, stack)) and (stage := by_name.get((frame.file, naming.function_of(frame)[1]))):
                weights[stage] += nanoseconds
    return max(weights, key=weights.__getitem__, default=None)


def _place(stream: Stream, stack: int) -> Frame | None:
    return naming.choose(stream.stacks.get(stack, ()), frozenset()).frame
