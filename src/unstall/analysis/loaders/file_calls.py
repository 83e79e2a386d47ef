"""Find which loader, and which of its stages, made each file call of `--io`, and add their figures to the report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches.grouping import ConsumerRecording
from unstall.analysis.loaders.file_table import FileCallTable
from unstall.analysis.loaders.profile import LoaderProfile, ReopenedFiles
from unstall.analysis.result import Io, LoaderIo
from unstall.analysis.stages import naming
from unstall.runfile.events import Frame
from unstall.runfile.run import CallerFrame, IoLog, Run

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_StageLabel = tuple[str, str | None]
"""A stage's name and location."""
_CallerStack = tuple[CallerFrame, ...]
_LogsByProcess = Mapping[tuple[str, int], list[int]]
"""The positions of the logs of each host and process id."""

_NATIVE: _StageLabel = ("threads of native code", None)
_NOT_SAMPLED: _StageLabel = ("not sampled", None)
_LIBRARY_PATH_PARTS = ("-packages/", "/lib/python", "<frozen ", "/unstall/")
# The report lists only the slowest of each, so that it stays small for a dataset of a million files.
_MAX_FILES, _MAX_PATTERNS, _MAX_STAGES = 1000, 100, 50
# A library may look into a file before it opens it for good, so this many openings are one use.
_OPENINGS_PER_USE = 2


def add_file_calls(run: Run, io: Io, profiles: list[LoaderProfile]) -> tuple[Io, list[LoaderProfile]]:
    """Return the run's `io` and its profiles with the figures of their file calls, if it recorded any."""
    if not run.io:
        return io, profiles
    table = FileCallTable(run.io)
    all_rows = np.arange(len(table.file))
    by_pattern = table.slowest_groups(all_rows, table.pattern_by_file[table.file], _MAX_PATTERNS)
    by_file = table.slowest_groups(all_rows, table.file, _MAX_FILES)
    io = replace(
        io,
        calls=table.measure(all_rows, "all files"),
        kinds=tuple(table.measure(rows, table.patterns[pattern]) for pattern, rows in by_pattern),
        files=tuple(table.measure(rows, table.paths[file]) for file, rows in by_file),
    )
    logs_by_process = defaultdict(list)
    for position, log in enumerate(run.io):
        logs_by_process[log.host, log.pid].append(position)
    return io, [_with_file_calls(profile, table, logs_by_process) for profile in profiles]


def file_call_notes(run: Run) -> Iterator[str]:
    """Yield a note if `--io` saw nothing, or could not keep all that it saw."""
    if run.manifest.io and not run.io:
        yield (
            "--io saw no call on a data file. It sees none in a static program, or where a launcher or container "
            "drops LD_PRELOAD."
        )
    if any(log.is_cut_short for log in run.io):
        yield (
            "A process made more file calls than are kept, or had no disk space or descriptor left, so the figures on "
            "them are too low."
        )


def _with_file_calls(profile: LoaderProfile, table: FileCallTable, logs_by_process: _LogsByProcess) -> LoaderProfile:
    loader, loader_rows = profile.loader, _select_loader_rows(profile, table, logs_by_process)
    rows_by_stage = _split_by_stage(profile, table, loader_rows)
    io = LoaderIo(
        **vars(table.measure(loader_rows, loader.name, loader.location)),
        delivered_bytes=_delivered_bytes(profile),
        stages=tuple(table.measure(rows, *label) for label, rows in rows_by_stage.items()),
    )
    reopenings = {
        label: reopened
        for label, rows in rows_by_stage.items()
        if (reopened := _find_reopened_files(profile, table, rows))
    }
    return replace(profile, loader=replace(loader, io=io), reopenings=reopenings)


def _delivered_bytes(profile: LoaderProfile) -> int | None:
    """Estimate the size of all the loader's batches from the sampled ones. An emulation hands on no real data."""
    batches = [batch for batch in profile.sampled_batches if batch.samples > 0 and batch.bytes and not batch.opaque]
    if not batches or profile.loader.samples is None or profile.source.is_emulated:
        return None
    sampled_bytes, sampled_samples = sum(batch.bytes for batch in batches), sum(batch.samples for batch in batches)
    return round(profile.loader.samples * sampled_bytes / sampled_samples)


def _find_reopened_files(profile: LoaderProfile, table: FileCallTable, rows: RowArray) -> ReopenedFiles | None:
    """Return the files among these calls that were used more often than once by each worker in each epoch."""
    openings = rows[table.is_opening(rows)]
    counts = np.bincount(table.file[openings], minlength=len(table.paths))
    is_reopened = counts > _OPENINGS_PER_USE * profile.loader.epoch_count * max(profile.source.num_workers or 0, 1)
    if not is_reopened.any():
        return None
    return ReopenedFiles(
        name=table.paths[counts.argmax()].rpartition("/")[2],
        files=int(is_reopened.sum()),
        times=int(counts[is_reopened].sum()),
        seconds=float(table.nanoseconds[openings[is_reopened[table.file[openings]]]].sum()) / 1e9,
        open_seconds=table.seconds_open(rows[is_reopened[table.file[rows]]]),
    )


def _select_loader_rows(profile: LoaderProfile, table: FileCallTable, logs_by_process: _LogsByProcess) -> RowArray:
    """Return the rows of all the calls of the loader's workers, and of those that its trainers made for it."""
    rows = [np.zeros(0, np.int64)]
    for process in {(worker.process.host, worker.process.pid) for worker in profile.recording.workers}:
        rows += [
            np.arange(table.log_starts[log], table.log_starts[log + 1]) for log in logs_by_process.get(process, ())
        ]
    for consumer in profile.recording.consumers:
        for log in logs_by_process.get((consumer.stream.process.host, consumer.stream.process.pid), ()):
            rows.append(table.log_starts[log] + np.flatnonzero(_is_for_loader(table.logs[log], consumer)))
    return np.sort(np.concatenate(rows))


def _is_for_loader(log: IoLog, consumer: ConsumerRecording) -> RowArray:
    """Mark a trainer's file calls that fall in the loader's calls, or on other threads in the loader's epochs."""
    calls, times = consumer.calls, log.calls["start"]
    if not len(calls):
        return np.zeros(len(times), bool)
    epoch_starts = np.flatnonzero(np.diff(calls["epoch"], prepend=0))
    epochs = np.minimum.reduceat(calls["start"], epoch_starts), np.maximum.reduceat(calls["end"], epoch_starts)
    on_main_thread = log.calls["thread"] == log.pid
    return np.where(on_main_thread, _is_within(times, calls["start"], calls["end"]), _is_within(times, *epochs))


def _is_within(times: RowArray, starts: RowArray, ends: RowArray) -> RowArray:
    """Return for each time whether it lies in any of the intervals."""
    order = np.argsort(starts, kind="stable")
    latest = np.searchsorted(starts[order], times, "right") - 1
    is_within: RowArray = (latest >= 0) & (times <= np.maximum.accumulate(ends[order])[latest])
    return is_within


def _split_by_stage(profile: LoaderProfile, table: FileCallTable, rows: RowArray) -> dict[_StageLabel, RowArray]:
    """Divide a loader's rows among its stages, slowest first.

    Few calls have a stack. Each other call goes with the nearest of those that are most like it: the same operation on
    the same file, or else the same file, the same operation on the same pattern of files, or the same pattern.
    """
    stack_by_row = {
        first_row + position: stack
        for first_row, log in zip(table.log_starts.tolist(), table.logs, strict=False)
        for position, stack in _trusted_stacks(log).items()
    }
    sampled = np.flatnonzero(np.isin(rows, list(stack_by_row)))
    labeller, number_by_label = _StackLabeller(profile), {_NOT_SAMPLED: 0}
    sampled_labels = [labeller.label(stack_by_row[row]) for row in rows[sampled].tolist()]
    sampled_stages = np.array(
        [number_by_label.setdefault(label, len(number_by_label)) for label in sampled_labels], int
    )
    stages = np.zeros(len(rows), int)
    if len(sampled):
        files, operations = table.file[rows].astype(np.int64), table.operation[rows]
        patterns, operation_count = table.pattern_by_file[files].astype(np.int64), int(operations.max()) + 1
        for groups in (files * operation_count + operations, files, patterns * operation_count + operations, patterns):
            stages = np.where(stages == 0, _nearest_sampled_stage(groups, sampled, sampled_stages), stages)
    labels = list(number_by_label)
    return {labels[stage]: stage_rows for stage, stage_rows in table.slowest_groups(rows, stages, _MAX_STAGES)}


def _trusted_stacks(log: IoLog) -> dict[int, _CallerStack]:
    """Return a log's stacks by the position of their call, without empty ones from threads that do run Python.

    faulthandler shows nothing while another thread uses it, so a thread is native only if it never shows a frame.
    """
    threads = log.calls["thread"]
    python_threads = {log.pid, *(int(threads[position]) for position, stack in log.stacks.items() if stack)}
    return {
        position: stack
        for position, stack in log.stacks.items()
        if stack or int(threads[position]) not in python_threads
    }


def _nearest_sampled_stage(groups: RowArray, sampled: RowArray, sampled_stages: RowArray) -> RowArray:
    """Return for each call the stage of the last sampled call in its group, or else of the next, or else 0.

    `groups` has a number for each call. `sampled` has the positions of the calls whose stages are `sampled_stages`.
    """
    sort_keys = groups * len(groups) + np.arange(len(groups))
    order = np.argsort(sort_keys[sampled])
    insertions = np.searchsorted(sort_keys[sampled][order], sort_keys, "right")
    previous, following = order[np.maximum(insertions - 1, 0)], order[np.minimum(insertions, len(order) - 1)]
    nearest = np.where(groups[sampled[previous]] == groups, previous, following)
    return np.where(groups[sampled[nearest]] == groups, sampled_stages[nearest], 0)


class _StackLabeller:
    """Names the stage of a file call's stack. That has bare function names, so the run's samples supply the classes."""

    def __init__(self, profile: LoaderProfile) -> None:
        streams = [*(consumer.stream for consumer in profile.recording.consumers), *profile.recording.workers]
        self._frames_by_function: dict[tuple[str, str], list[Frame]] = defaultdict(list)
        for frame in {frame for stream in streams for stack in stream.stacks.values() for frame in stack}:
            if frame.origin != "label":
                self._frames_by_function[frame.file, frame.function.rpartition(".")[2]].append(frame)
        self._stages = {(stage.file, stage.function): stage for stage in profile.loader.stages}
        self._label_by_stack: dict[_CallerStack, _StageLabel] = {(): _NATIVE}
        self._label_by_function: dict[tuple[str, str], _StageLabel] = {}

    def label(self, stack: _CallerStack) -> _StageLabel:
        """Return the name and location of the stage that a stack belongs to."""
        if stack not in self._label_by_stack:
            self._label_by_stack[stack] = self._find_label(stack)
        return self._label_by_stack[stack]

    def _find_label(self, stack: _CallerStack) -> _StageLabel:
        """Choose the innermost stage of the report, or function of the user's that was too quick to be one."""
        for file, line, function in stack:
            frame = self._nearest_frame(file, line, function)
            if frame and (stage := self._stages.get(naming.function_key(frame))):
                return stage.name, stage.location
            if not function.endswith(("comp>", "<genexpr>")) and not any(part in file for part in _LIBRARY_PATH_PARTS):
                return self._label_function(file, line, naming.display_name(frame) if frame else function)
        return self._label_function(*stack[0])

    def _nearest_frame(self, file: str, line: int, function: str) -> Frame | None:
        """Return the sampled frame nearest to the line. Several classes of a file may have a method of that name."""
        frames = self._frames_by_function.get((file, function), ())
        return min(frames, key=lambda frame: (abs(frame.line - line), frame.line, frame.function), default=None)

    def _label_function(self, file: str, line: int, name: str) -> _StageLabel:
        """Return a label for a function that is no stage, at the line where it was first seen."""
        return self._label_by_function.setdefault((file, name), (name, f"{file.rpartition('/')[2]}:{line}"))
