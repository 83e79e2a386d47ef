"""Which loader, and which of its stages, made each file call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches.grouping import ConsumerRecording
from unstall.analysis.loaders.file_table import FileCallTable
from unstall.analysis.loaders.profile import LoaderProfile, ReopenedFiles
from unstall.analysis.result import Io, LoaderIo
from unstall.analysis.stages import naming
from unstall.analysis.stages.naming import function_key
from unstall.runfile.events import Frame
from unstall.runfile.run import IoLog, Run

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

Named = tuple[str, str | None]  # a stage's name and line

NATIVE: Named = ("threads of native code", None)
UNSEEN: Named = ("not sampled", None)
_NOT_THE_USERS = ("-packages/", "/lib/python", "<frozen ", "/unstall/")
_MAX_STAGES = 50


def rows_of(observed: LoaderProfile, table: FileCallTable, by_process: dict[tuple[str, int], list[int]]) -> RowArray:
    """The loader's calls. `by_process` has the positions of the logs of each host and process id."""
    found = [np.zeros(0, np.int64)]
    for place in {(worker.process.host, worker.process.pid) for worker in observed.recording.workers}:
        found += [np.arange(table.firsts[at], table.firsts[at + 1]) for at in by_process.get(place, ())]
    for part in observed.recording.consumers:
        for at in by_process.get((part.stream.process.host, part.stream.process.pid), ()):
            found.append(table.firsts[at] + np.flatnonzero(_made_for(part, table.logs[at])))
    return np.sort(np.concatenate(found))


def _made_for(part: ConsumerRecording, log: IoLog) -> RowArray:
    """In the trainer: those during the loader's calls, and those of other threads during its epochs."""
    calls, times = part.calls, log.calls["start"]
    if not len(calls):
        return np.zeros(len(times), bool)
    firsts = np.flatnonzero(np.diff(calls["epoch"], prepend=0))
    epochs = np.minimum.reduceat(calls["start"], firsts), np.maximum.reduceat(calls["end"], firsts)
    return np.where(
        log.calls["thread"] == log.pid, _within(times, calls["start"], calls["end"]), _within(times, *epochs)
    )


def _within(times: RowArray, starts: RowArray, ends: RowArray) -> RowArray:
    order = np.argsort(starts, kind="stable")
    last = np.searchsorted(starts[order], times, "right") - 1
    inside: RowArray = (last >= 0) & (times <= np.maximum.accumulate(ends[order])[last])
    return inside


def by_stage(observed: LoaderProfile, table: FileCallTable, rows: RowArray) -> Iterator[tuple[Named, RowArray]]:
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


def _nearest(likeness: RowArray, places: RowArray, seen: RowArray) -> RowArray:
    """For each row, what was seen at the last of the `places` with the same likeness, or else at the next; or 0."""
    keys = likeness * len(likeness) + np.arange(len(likeness))
    order = np.argsort(keys[places])
    after = np.searchsorted(keys[places][order], keys, "right")
    before, following = order[np.maximum(after - 1, 0)], order[np.minimum(after, len(order) - 1)]
    chosen = np.where(likeness[places[before]] == likeness, before, following)
    return np.where(likeness[places[chosen]] == likeness, seen[chosen], 0)


class _Namer:
    """These stacks have bare function names, so the run's own samples supply the rest."""

    def __init__(self, observed: LoaderProfile) -> None:
        streams = [*(part.stream for part in observed.recording.consumers), *observed.recording.workers]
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
            if frame and (stage := self._stages.get(function_key(frame))):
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


if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_MAX_FILES, _MAX_KINDS = 1000, 100
_OPENS_AT_ONCE = 2  # a library may look into a file before it opens it for good


@dataclass(frozen=True)
class Calls:
    """`loaders` are the same as were given, with their `io`."""

    io: Io
    loaders: list[LoaderProfile]
    notes: list[str]


def add_file_calls(run: Run, io: Io, loaders: list[LoaderProfile]) -> Calls:
    """Nothing changes for a run without `--io`."""
    if not run.io:
        unseen = (
            "--io saw no call on a data file. It sees none in a static program, or where a launcher or container "
            "drops LD_PRELOAD."
        )
        return Calls(io, loaders, [unseen] * run.manifest.io)
    table = FileCallTable(run.io)
    rows = np.arange(len(table.file))
    io = replace(
        io,
        calls=table.figures(rows, "all files"),
        kinds=tuple(
            table.figures(some, table.kinds[at])
            for at, some in table.slowest(rows, table.kind_of[table.file], _MAX_KINDS)
        ),
        files=tuple(table.figures(some, table.paths[at]) for at, some in table.slowest(rows, table.file, _MAX_FILES)),
    )
    by_process: dict[tuple[str, int], list[int]] = {}
    for at, log in enumerate(run.io):
        by_process.setdefault((log.host, log.pid), []).append(at)
    cut = (
        "A process made more file calls than are kept, or had no disk space or descriptor left, so the figures on "
        "them are too low."
    )
    notes = [cut] * any(log.is_cut_short for log in run.io)
    return Calls(io, [_with_calls(one, table, by_process) for one in loaders], notes)


def _with_calls(
    observed: LoaderProfile, table: FileCallTable, by_process: dict[tuple[str, int], list[int]]
) -> LoaderProfile:
    loader, rows = observed.loader, rows_of(observed, table, by_process)
    seen = [batch for batch in observed.sampled_batches if batch.samples > 0 and batch.bytes and not batch.opaque]
    delivered = None
    if seen and loader.samples is not None and not observed.source.is_emulated:
        delivered = round(loader.samples * sum(b.bytes for b in seen) / sum(b.samples for b in seen))
    stages = dict(by_stage(observed, table, rows))
    io = LoaderIo(
        **vars(table.figures(rows, loader.name, loader.location)),
        delivered_bytes=delivered,
        stages=tuple(table.figures(some, *named) for named, some in stages.items()),
    )
    reopenings = {named: found for named, some in stages.items() if (found := _reopenings(observed, table, some))}
    return replace(observed, loader=replace(loader, io=io), reopenings=reopenings)


def _reopenings(observed: LoaderProfile, table: FileCallTable, rows: RowArray) -> ReopenedFiles | None:
    opens = rows[table.opens(rows)]
    counts = np.bincount(table.file[opens], minlength=len(table.paths))
    again = counts > _OPENS_AT_ONCE * observed.loader.epoch_count * max(observed.source.num_workers or 0, 1)
    if not again.any():
        return None
    return ReopenedFiles(
        name=table.paths[counts.argmax()].rpartition("/")[2],
        files=int(again.sum()),
        times=int(counts[again].sum()),
        seconds=float(table.nanoseconds[opens[again[table.file[opens]]]].sum()) / 1e9,
        open_seconds=table.seconds_open(rows[again[table.file[rows]]]),
    )
