"""Which loader, and which of its stages, made each file call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis import naming
from unstall.analysis.file_calls.table import Table
from unstall.analysis.groups import Part
from unstall.analysis.observed import Observed
from unstall.runfile.io_log import IoLog
from unstall.runfile.run import Frame

if TYPE_CHECKING:
    from unstall.runfile.run import Rows

Named = tuple[str, str | None]  # a stage's name and line

NATIVE: Named = ("threads of native code", None)
UNSEEN: Named = ("not sampled", None)
_NOT_THE_USERS = ("-packages/", "/lib/python", "<frozen ", "/unstall/")
_MAX_STAGES = 50


def rows_of(observed: Observed, table: Table, by_process: dict[tuple[str, int], list[int]]) -> Rows:
    """The loader's calls. `by_process` has the positions of the logs of each host and process id."""
    found = [np.zeros(0, np.int64)]
    for place in {(worker.process.host, worker.process.pid) for worker in observed.group.workers}:
        found += [np.arange(table.firsts[at], table.firsts[at + 1]) for at in by_process.get(place, ())]
    for part in observed.group.parts:
        for at in by_process.get((part.stream.process.host, part.stream.process.pid), ()):
            found.append(table.firsts[at] + np.flatnonzero(_made_for(part, table.logs[at])))
    return np.sort(np.concatenate(found))


def _made_for(part: Part, log: IoLog) -> Rows:
    """In the trainer: those during the loader's calls, and those of other threads during its epochs."""
    calls, times = part.calls, log.calls["start"]
    if not len(calls):
        return np.zeros(len(times), bool)
    firsts = np.flatnonzero(np.diff(calls["epoch"], prepend=0))
    epochs = np.minimum.reduceat(calls["start"], firsts), np.maximum.reduceat(calls["end"], firsts)
    return np.where(
        log.calls["thread"] == log.pid, _within(times, calls["start"], calls["end"]), _within(times, *epochs)
    )


def _within(times: Rows, starts: Rows, ends: Rows) -> Rows:
    order = np.argsort(starts, kind="stable")
    last = np.searchsorted(starts[order], times, "right") - 1
    inside: Rows = (last >= 0) & (times <= np.maximum.accumulate(ends[order])[last])
    return inside


def by_stage(observed: Observed, table: Table, rows: Rows) -> Iterator[tuple[Named, Rows]]:
    """Few calls have a stack. Each other goes with the nearest of those that are most like it."""
    namer, stages = _Namer(observed), {UNSEEN: 0}
    sampled = {
        first + at: stack
        for first, log in zip(table.firsts.tolist(), table.logs, strict=False)
        for at, stack in _stacks(log).items()
    }
    places = np.flatnonzero(np.isin(rows, list(sampled)))
    seen = np.array([stages.setdefault(namer.name(sampled[row]), len(stages)) for row in rows[places].tolist()], int)
    found = np.zeros(len(rows), int)
    files, operations = table.file[rows].astype(np.int64), table.operation[rows]
    kinds, width = table.kind_of[files].astype(np.int64), int(operations.max(initial=0)) + 1
    for likeness in (files * width + operations, files, kinds * width + operations, kinds) if len(places) else ():
        found = np.where(found == 0, _nearest(likeness, places, seen), found)
    names = list(stages)
    return ((names[key], some) for key, some in table.slowest(rows, found, _MAX_STAGES))


def _stacks(log: IoLog) -> dict[int, tuple[tuple[str, int, str], ...]]:
    """faulthandler shows nothing while another thread uses it, so a thread is native only if it never shows a frame."""
    threads = log.calls["thread"]
    in_python = {log.pid, *(int(threads[at]) for at, stack in log.stacks.items() if stack)}
    return {at: stack for at, stack in log.stacks.items() if stack or int(threads[at]) not in in_python}


def _nearest(likeness: Rows, places: Rows, seen: Rows) -> Rows:
    """For each row, what was seen at the last of the `places` with the same likeness, or else at the next; or 0."""
    keys = likeness * len(likeness) + np.arange(len(likeness))
    order = np.argsort(keys[places])
    after = np.searchsorted(keys[places][order], keys, "right")
    before, following = order[np.maximum(after - 1, 0)], order[np.minimum(after, len(order) - 1)]
    chosen = np.where(likeness[places[before]] == likeness, before, following)
    return np.where(likeness[places[chosen]] == likeness, seen[chosen], 0)


class _Namer:
    """These stacks have bare function names, so the run's own samples supply the rest."""

    def __init__(self, observed: Observed) -> None:
        streams = [*(part.stream for part in observed.group.parts), *observed.group.workers]
        frames = {frame for stream in streams for stack in stream.stacks.values() for frame in stack}
        self._frames: dict[tuple[str, str], list[Frame]] = {}
        for frame in frames:
            if frame.origin != "label":
                self._frames.setdefault((frame.file, frame.function.rpartition(".")[2]), []).append(frame)
        self._stages = {(stage.file, stage.function): stage for stage in observed.loader.stages}
        self._names: dict[object, Named] = {}

    def name(self, stack: tuple[tuple[str, int, str], ...]) -> Named:
        if stack not in self._names:
            self._names[stack] = next(self._candidates(stack), UNSEEN if stack else NATIVE)
        return self._names[stack]

    def _candidates(self, stack: tuple[tuple[str, int, str], ...]) -> Iterator[Named]:
        """Innermost first: a stage of the report, or a function of the user's that was too quick to be one."""
        for file, line, function in stack:
            frame = self._frame_near(file, line, function)
            if frame and (stage := self._stages.get(naming.function_of(frame))):
                yield stage.name, stage.location
            elif not function.endswith(("comp>", "<genexpr>")) and not any(word in file for word in _NOT_THE_USERS):
                yield self._named(file, line, naming.display_name(frame) if frame else function)
        yield from (self._named(*frame) for frame in stack[:1])

    def _frame_near(self, file: str, line: int, function: str) -> Frame | None:
        """Several classes of one file may have a method of that name."""
        alike = self._frames.get((file, function), ())
        return min(alike, key=lambda frame: (abs(frame.line - line), frame.line, frame.function), default=None)

    def _named(self, file: str, line: int, name: str) -> Named:
        """At the line where it was first seen."""
        return self._names.setdefault((file, name), (name, f"{file.rpartition('/')[2]}:{line}"))
