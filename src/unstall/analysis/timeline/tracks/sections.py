"""From a run to the sections of its trace: one for each process, in the order in which they are read."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import numpy as np

from unstall.analysis.batches import roles
from unstall.analysis.batches.grouping import group_by_loader
from unstall.analysis.batches.roles import assign_roles
from unstall.analysis.system.attempts import incomplete_reason
from unstall.analysis.system.ranks import missing_ranks_note
from unstall.analysis.timeline.tracks import clocks, counters, files, loaders, moments, thinning
from unstall.analysis.timeline.tracks.loaders import Reading
from unstall.analysis.timeline.tracks.records import Section, Slices, Track
from unstall.runfile.events import ROLES
from unstall.runfile.run import Run, Stream

# In all the run. Perfetto loads what these allow in well under a minute, and within a browser tab's memory.
MAX_CALLS, MAX_FILE_CALLS, MAX_MOMENTS = 100_000, 200_000, 50_000

_KEPT = "The first, the longest of each stretch and the longest of all are kept."
_UNJOINED = "They came too quickly to be timed in their worker, its record ends early, or their order is not certain."


def of_run(run: Run) -> list[Section]:
    """The first has notes on the trace itself."""
    clock, readings = clocks.of_run(run), _readings(run)
    sections = _empty_sections(run, readings, clock)
    notes = {
        "cut off": incomplete_reason(run),
        "missing ranks": missing_ranks_note(run),
        **_add_loaders(sections, readings),
    }
    notes |= _add_moments(sections, run, readings)
    notes |= _add_files(sections, run, clock)
    began = datetime.fromtimestamp(0, timezone.utc) + timedelta(microseconds=clock.origin // 1000)
    start = (f"Time 0 is {began.isoformat()}. " if run.streams else "") + f"Command: {shlex.join(run.manifest.command)}"
    notes = {"start": start, "no batches": None if readings else "No loader was recorded.", **notes}
    zero = np.zeros(1, np.int64)
    said = [
        Track(name, [[Slices(name, zero, zero, {"note": np.array([text], object)}, are_instants=True)]])
        for name, text in notes.items()
        if text
    ]
    return [Section("about this trace", None, 0, said), *sections.values()]


def _readings(run: Run) -> list[Reading]:
    role_of = assign_roles(group_by_loader(run))
    training, found = defaultdict(list), []
    for group in (group for group, role in role_of.items() if role == "train"):
        training[group.source.rank].append(group)
    seen: Counter[tuple[int, str]] = Counter()
    for group in sorted(role_of, key=lambda one: (one.source.rank, ROLES.index(role_of[one]))):
        role, rank, is_background = role_of[group], group.source.rank, roles.is_background(group)
        label = group.source.name if role == "unknown" else f"{group.source.name} ({role})"
        seen[rank, label] += 1
        label += f" #{seen[rank, label]}" if seen[rank, label] > 1 else ""
        for part in group.consumers:
            workers = {one.name: one for one in group.workers if one.process.consumer == part.stream.name}
            ordered = sorted(workers.values(), key=lambda one: (one.process.worker or 0, one.process.started))
            bounds = [] if role == "train" else training[rank]
            found.append(Reading(label, group.source, part, ordered, is_background, bounds))
    return found


def _empty_sections(run: Run, readings: list[Reading], clock: clocks.Clock) -> dict[str, Section]:
    """By the names of their streams: each rank's trainer and then its workers, and the hosts last."""
    names: dict[str, str] = {}
    for reading in readings:
        rank = f"rank {reading.source.rank}"
        names.setdefault(reading.part.stream.name, f"{rank} trainer")
        for worker in reading.workers:
            names.setdefault(worker.name, f"{rank} worker {worker.process.worker} of {reading.label}")
    for stream in sorted(run.streams, key=lambda one: one.process.kind == "system"):
        names.setdefault(
            stream.name, {"system": "whole program", "worker": "worker"}.get(stream.process.kind, "process")
        )
    streams, sections = {stream.name: stream for stream in run.streams}, {}
    for key, name in names.items():
        process, is_host = streams[key].process, streams[key].process.kind == "system"
        sections[key] = Section(_on(name, process.host, clock), None if is_host else process.pid, clock.of_stream[key])
        sections[key].counters += counters.of_host(streams[key]) if is_host else []
    return sections


def _on(name: str, host: str, clock: clocks.Clock) -> str:
    return f"{name} on {host}" if len(clock.of_host) > 1 else name


def _add_loaders(sections: dict[str, Section], readings: list[Reading]) -> dict[str, str | None]:
    most = thinning.cap([max(len(one.part.calls), len(one.part.relayed)) for one in readings], MAX_CALLS)
    most = max(most, MAX_CALLS // max(len(readings), 1))  # workers may have more rows than their loader has calls
    first_arrow, merged, unjoined = 1, 0, 0
    for reading in readings:
        drawn = loaders.draw(reading, most, first_arrow)
        for name, tracks in drawn.tracks.items():
            sections[name].tracks += tracks
        sections[reading.part.stream.name].counters += counters.of_loader(reading)
        first_arrow += len(reading.part.calls)
        merged, unjoined = merged + drawn.merged_batches, unjoined + drawn.unjoined_batches
    too_many = f"Batches that are merged, since a trace shows about {MAX_CALLS:,}: {merged:,}. {_KEPT}"
    missing = f"Batches without an arrow: {unjoined:,}. {_UNJOINED}"
    return {"batches were merged": too_many if merged else None, "arrows are missing": missing if unjoined else None}


def _add_moments(sections: dict[str, Section], run: Run, readings: list[Reading]) -> dict[str, str | None]:
    found = [(one.part.stream.name, f"epochs: {one.label}", moments.epochs(one)) for one in readings]
    found += [(stream.name, *named) for stream in run.streams for named in moments.of_process(stream).items()]
    most = thinning.cap([len(slices) for _, _, slices in found], MAX_MOMENTS)
    for stream, name, slices in found:
        sections[stream].tracks.append(Track(name, [[slices[thinning.notable(slices.end - slices.start, most)]]]))
    left = sum(max(len(slices) - most, 0) for _, _, slices in found)
    note = f"Epochs, launches, collections and stuck stacks that are left out: {left:,}. {_KEPT}"
    return {"events were left out": note if left else None}


def _add_files(sections: dict[str, Section], run: Run, clock: clocks.Clock) -> dict[str, str | None]:
    streams: dict[tuple[str, int], list[Stream]] = defaultdict(list)
    for stream in sorted(run.streams, key=lambda one: one.process.started):
        if stream.process.kind != "system":
            streams[stream.process.host, stream.process.pid].append(stream)
    logs = [log for log in run.io if len(log.calls)]
    most = thinning.cap([len(log.calls) for log in logs], MAX_FILE_CALLS)
    paths = {file: path for log in run.io for file, path in log.paths.items()}  # a fork uses its parent's too
    for log in logs:
        if same := streams[log.host, log.pid]:  # a long run may see a pid again
            key = [same[0], *(one for one in same if one.process.started <= log.calls["end"].max())][-1].name
        else:
            key = f"{log.host}/{log.pid}"
            sections.setdefault(key, Section(_on("process", log.host, clock), log.pid, clock.of_host[log.host]))
        files.add(sections[key].tracks, replace(log, paths=paths), most)
    left, short = sum(max(len(log.calls) - most, 0) for log in logs), sum(log.is_cut_short for log in run.io)
    return {
        "file calls were left out": f"File calls that are left out: {left:,}. {_KEPT}" if left else None,
        "file calls end early": f"Processes whose file calls were not all recorded: {short:,}." if short else None,
    }
