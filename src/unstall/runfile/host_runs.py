"""Join the runs that the hosts of one job have each recorded into a folder of their own."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

from unstall.runfile import layout, tasks
from unstall.runfile.run import Process, Run, Stream


def joined(runs: list[Run]) -> Run | None:
    """Return them as one run, in which a copied process counts once. None if they are separate runs."""
    fullest: dict[Process, Stream] = {}
    parts: list[list[Process]] = []
    for run in runs:
        parts.append([stream.process for stream in run.streams if stream.process not in fullest])
        fullest |= {s.process: max(fullest.get(s.process, s), s, key=_extent) for s in run.streams}
    originals = [[fullest[process] for process in part] for part in parts if part]
    if not all(run.streams for run in runs) or not _are_one_job(originals):
        return None
    ended = [{s.name + layout.STREAM_SUFFIX for s in run.streams if s.end}.difference(run.torn) for run in runs]
    torn = {name for run in runs for name in run.torn}.difference(*ended)
    logs = sorted((log for run in runs for log in run.io), key=lambda log: len(log.calls))
    return replace(
        min(runs, key=lambda run: (not run.manifest.created, run.manifest.started)),
        streams=tuple(fullest.values()),
        torn=tuple(sorted(torn)),
        attached=any(run.attached for run in runs),
        emulation=None,
        io=tuple({(log.host, log.pid, log.calls[:1].tobytes()): log for log in logs}.values()),
    )


def _extent(stream: Stream) -> tuple[bool, int]:
    return stream.end is not None, sum(map(len, (stream.calls, stream.work, stream.weights, stream.usage)))


def _are_one_job(parts: list[list[Stream]]) -> bool:
    """Whether each has ranks of its own, or took them over in a restart, or ran the same command without a loader."""
    holders: dict[int, list[tuple[int, int, Stream | None]]] = defaultdict(list)
    for number, streams in enumerate(parts):
        system_of = tasks.system_of_consumers(streams)
        for stream in streams:
            for rank in tasks.ranks_of([stream]):
                holders[rank].append((tasks.began(stream), number, system_of.get(stream.name)))
    for held in holders.values():
        for (_, one, earlier), (_, other, later) in pairwise(sorted(held, key=lambda entry: entry[0])):
            if one != other and not (earlier and later and _is_restart(earlier, later)):
                return False
    commands = [{(stream.task.job, stream.task.command) for stream in streams if stream.task} for streams in parts]
    with_loader = {one for own, streams in zip(commands, parts, strict=True) if tasks.ranks_of(streams) for one in own}
    return all(tasks.ranks_of(streams) or own & with_loader for own, streams in zip(commands, parts, strict=True))


def _is_restart(earlier: Stream, later: Stream) -> bool:
    """Of two system streams in different folders. The runs of a sweep are in one job too, but in one of its starts."""
    old, new = earlier.task, later.task
    if old is None or new is None or old.job != new.job:
        return False
    if old.restart != new.restart:
        return True
    has_moved = earlier.process.host != later.process.host and tasks.stopped(earlier) < tasks.began(later)
    return not new.counts_restarts and old.command == new.command and has_moved
