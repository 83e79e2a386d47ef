"""From the recent rows of a run to its status."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.analysis.system import ranks
from unstall.analysis.system import ranks as system_ranks
from unstall.analysis.system.ranks import largest_world_size
from unstall.live import hosts, loaders
from unstall.live.moment import Moment
from unstall.live.status import Status, Stuck
from unstall.runfile.codes import CallKind, TimeKind
from unstall.runfile.run import Stream

_MAX_STUCK = 16


def status(moment: Moment, last: Status | None) -> Status:
    """`last` is the reading before, whose loaders stay although their rows have left the window."""
    ages = [(now - moment.started[host]) / 1e9 for host, now in moment.now.items()]
    streams = (stream for stream in moment.run.streams if stream.end is None and stream.name not in moment.gone)
    shown = loaders.of(moment, last.loaders if last else ())
    world_size = largest_world_size([ranks.world_size(moment.run), last.world_size if last else None])
    return Status(
        is_running=moment.is_running,
        seconds=max(ages, default=None),
        quiet_seconds=_quiet_seconds(moment),
        loaders=shown,
        hosts=hosts.of(moment),
        stuck=_stuck(moment, list(streams)) if moment.is_running else (),
        world_size=world_size,
        missing_ranks=system_ranks.missing_ranks({one.rank for one in shown}, world_size) if shown else (),
    )


def _quiet_seconds(moment: Moment) -> float | None:
    since_batch, since_start = [], []
    for stream in (stream for stream in moment.run.streams if stream.process.kind == "consumer" and stream.sources):
        now, ends = moment.now[stream.process.host], stream.calls["end"]
        if len(given := ends[stream.calls["kind"] == CallKind.BATCH]):
            since_batch.append(now - int(given.max()))
        else:
            since_start.append(now - (int(stream.calls["start"].min()) if len(ends) else stream.process.started))
    return max(min(quiet) / 1e9, 0) if (quiet := since_batch or since_start) else None


def _stuck(moment: Moment, alive: list[Stream]) -> tuple[Stuck, ...]:
    """A trainer that waits for a stuck worker has nothing to add. Those inside a loader come first."""
    seen = [(stream, source, stack) for stream in alive for source, stack in _standing(stream)]
    waiting = {stream.process.consumer for stream, _, _ in seen}
    ranks = {s.name: source.rank for s in moment.run.streams for source in s.sources.values()}
    found = []
    for stream, _, stack in sorted(seen, key=lambda one: not one[1]):
        process = stream.process
        if stream.name not in waiting and stack in stream.stacks:
            who = f"worker {process.worker}" if process.kind == "worker" else "the trainer"
            rank = f" of rank {ranks.get(process.consumer or stream.name, 0)}" if any(ranks.values()) else ""
            frames = tuple(f"{frame.function} ({frame.short_file}:{frame.line})" for frame in stream.stacks[stack])
            found.append(Stuck(process=who + rank, host=process.host, pid=process.pid, frames=frames))
    return tuple(found[:_MAX_STUCK])


def _standing(stream: Stream) -> Iterator[tuple[int, int]]:
    """The source and stack of each thread that was last seen stuck, unless a call has finished since."""
    weights = stream.weights
    if len(rows := weights[weights["kind"] == TimeKind.STUCK]):
        latest, finished = rows["time"].max(), weights["time"][weights["kind"] == TimeKind.TOTAL_WALL]
        if latest > max(finished.max(initial=0), stream.calls["end"].max(initial=0)):
            yield from dict.fromkeys(rows[rows["time"] == latest][["source", "stack"]].tolist())
