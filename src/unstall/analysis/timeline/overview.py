"""Lay a run out for the HTML page's timeline and flame graphs. Times are microseconds since the run began.

All that is drawn shares one budget, so a run with more ranks gets coarser lanes and no larger page.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.system.attempts import system_streams_by_host
from unstall.analysis.timeline import counters
from unstall.analysis.timeline.flame_graph import FlameGraph, build_flame_graph
from unstall.analysis.timeline.tracks import (
    Clock,
    Track,
    align_clocks,
    join_tracks,
    largest,
    loop_track,
    relay_track,
    worker_track,
)
from unstall.analysis.verdicts import leading_first
from unstall.common import units
from unstall.runfile.codes import CallFlag, CallKind
from unstall.runfile.run import Run, Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_MAX_LOADERS = 128
_MAX_WORKERS = 1024
_MAX_WORKERS_PER_LOADER = 64
_MAX_FLAME_GRAPHS = 4
# These keep a whole page near 3 MB: a stretch takes about 20 bytes, a point 17 and a node 80.
_PAGE_STRETCHES = 100_000
_PAGE_POINTS = 40_000
_PAGE_FLAME_NODES = 4000
# These keep one redraw quick.
_MAX_WORKER_STRETCHES = 10_000
_MAX_CURVE_POINTS = 4000
# A loop's lane matters more than a worker's, and gets so many times its stretches.
_LOOP_WEIGHT = 4
# When the workers timed a smaller part of the batches, their lanes look idler than they were, and a note says so.
_MIN_TIMED_SHARE = 0.9
_MAX_STALLS = 10
# A stall is long enough to matter, clearly longer than most waits, and a good part of the usual time for a batch.
_MIN_STALL_SECONDS = 0.001
_MIN_STALL_TO_UPPER_QUARTILE_WAIT = 1.25
_MIN_STALL_TO_MEDIAN_CYCLE = 0.25
_STALL_CAUSES = {
    CallKind.OPENED: "starting an epoch",
    CallKind.EXHAUSTED: "ending an epoch",
    CallKind.RELEASED: "ending an epoch",
    CallKind.FAILED: "a call that failed",
    CallKind.FREED: "freeing batch {:,}",
    CallKind.READ: "reading batch {:,}",
}


@dataclass(frozen=True, kw_only=True)
class Lane:
    """A thinned track, as columns with one entry for each stretch. A stretch is one call, or several merged."""

    title: str
    kind: Literal["wait", "work"]
    """What the lane's busy time is."""
    start_deltas: list[int]
    """The time since the start of the stretch before, which takes fewer digits than the start itself."""
    length: list[int]
    busy: list[int]
    calls: list[int]
    batches: list[int]


@dataclass(frozen=True, kw_only=True)
class Curve:
    """A thinned counter."""

    title: str
    unit: str
    times: list[int]
    values: list[float]


@dataclass(frozen=True, kw_only=True)
class Stall:
    """One unusually long wait."""

    start: int
    length: int
    cause: str


@dataclass(frozen=True, kw_only=True)
class LoaderLanes:
    """The lanes and the curves of one loader on one rank."""

    host: str
    loop: Lane
    workers: list[Lane]
    curves: list[Curve]
    stalls: list[Stall]
    note: str


@dataclass(frozen=True, kw_only=True)
class Overview:
    """All that the page draws of one run over time."""

    loaders: list[LoaderLanes]
    leading: int
    """The index of the loader that the verdict is about, whose workers are shown at first."""
    hosts: dict[str, list[Curve]]
    flames: list[FlameGraph]
    note: str


@dataclass(frozen=True)
class _Limits:
    """The most stretches of a worker's lane, and the most points of a curve."""

    stretches: int
    points: int


def build_overview(run: Run, profiles: list[LoaderProfile], runs_on_page: int = 1) -> Overview:
    """Build the overview of a run from its loaders' profiles, which are in the report's order."""
    clock = align_clocks(run)
    used = [profile for profile in profiles if profile.loader.batches]
    importance = leading_first([profile.loader for profile in profiles])
    ranked = sorted(used, key=lambda profile: importance(profile.loader))[:_MAX_LOADERS]
    worker_counts, workers_left = {}, _MAX_WORKERS
    for profile in ranked:
        worker_counts[profile] = min(len(_streams_by_worker(profile)), _MAX_WORKERS_PER_LOADER, workers_left)
        workers_left -= worker_counts[profile]
    shown = [profile for profile in used if profile in worker_counts]
    systems = _select_systems(run, {profile.loader.host for profile in shown})
    lanes = max(_LOOP_WEIGHT * len(shown) + sum(worker_counts.values()), 1)
    curves = max(2 * (len(shown) + len(systems)), 1)
    limits = _Limits(
        stretches=min(_PAGE_STRETCHES // runs_on_page // lanes, _MAX_WORKER_STRETCHES),
        points=min(_PAGE_POINTS // runs_on_page // curves, _MAX_CURVE_POINTS),
    )
    left_out = len(used) - len(shown)
    return Overview(
        loaders=[_loader_lanes(profile, used, clock, worker_counts[profile], limits) for profile in shown],
        leading=shown.index(ranked[0]) if shown else 0,
        hosts={host: _host_curves(system, clock, limits.points) for host, system in systems.items()},
        flames=_flame_graphs(ranked, used, _PAGE_FLAME_NODES // runs_on_page),
        note=f"Left out: {units.count(left_out, 'loader')} or ranks that matter less." if left_out else "",
    )


def _select_systems(run: Run, hosts: set[str]) -> dict[str, Stream]:
    """Return the system streams of the hosts. If they have none, return that of the run's first host."""
    systems = {host: stream for host, stream in system_streams_by_host(run).items() if len(stream.usage)}
    return {host: stream for host, stream in systems.items() if host in hosts} or dict(list(systems.items())[:1])


def _title(profile: LoaderProfile, profiles: list[LoaderProfile]) -> str:
    """Return a loader's name, with its rank and its role where they tell it from the others."""
    loader, others = profile.loader, [other.loader for other in profiles]
    rank = f"rank {loader.rank}: " if any(other.rank for other in others) else ""
    has_namesake = any(other.name == loader.name and other.role != loader.role for other in others)
    return f"{rank}{loader.name} ({loader.role})" if has_namesake else f"{rank}{loader.name}"


def _flame_graphs(ranked: list[LoaderProfile], profiles: list[LoaderProfile], max_nodes: int) -> list[FlameGraph]:
    """Build a flame graph for each of the first loaders, on the rank where it comes first."""
    firsts: dict[tuple[str, str], LoaderProfile] = {}
    for profile in ranked:
        firsts.setdefault((profile.source.key, profile.loader.role), profile)
    chosen = list(firsts.values())[:_MAX_FLAME_GRAPHS]
    graphs = (build_flame_graph(first.recording, _title(first, profiles), max_nodes // len(chosen)) for first in chosen)
    return [graph for graph in graphs if graph]


def _streams_by_worker(profile: LoaderProfile) -> dict[int, list[Stream]]:
    """Group a loader's worker streams by the worker's number. Workers that restart in each epoch share a lane."""
    streams = defaultdict(list)
    for stream in profile.recording.workers:
        if len(stream.work):
            streams[stream.process.worker or 0].append(stream)
    return dict(sorted(streams.items()))


def _loader_lanes(
    profile: LoaderProfile, profiles: list[LoaderProfile], clock: Clock, max_workers: int, limits: _Limits
) -> LoaderLanes:
    wait_is_known = profile.batch_times.wait_is_known
    loop = _join_loop_tracks(profile, profiles, clock)
    stalled_calls = _find_stalls(profile, loop) if wait_is_known else np.zeros(0, int)
    stalls = [
        Stall(
            start=round(loop.start[call] / 1e3),
            length=round((loop.end[call] - loop.start[call]) / 1e3),
            cause=_STALL_CAUSES.get(loop.kind[call], "batch {:,}").format(batch_number),
        )
        for call, batch_number in zip(stalled_calls, np.cumsum(loop.is_batch)[stalled_calls].tolist(), strict=True)
    ]
    streams_by_worker, worker_lanes = _streams_by_worker(profile), []
    for number, streams in list(streams_by_worker.items())[:max_workers]:
        track = join_tracks([worker_track(stream).shift(clock.stream_shifts[stream.name]) for stream in streams])
        worker_lanes.append(_lane(f"worker {number}", "work", track, limits.stretches))
    notes = []
    if not wait_is_known:
        notes.append("A background thread read this loader, so its lane has that work, and not the trainer's wait.")
    timed = sum(len(worker.work) for worker in profile.recording.workers)
    if 0 < timed < _MIN_TIMED_SHARE * profile.loader.batches:
        notes.append(
            f"The workers' lanes have only the {units.count(timed, 'batch', 'batches')} that were timed there."
        )
    if len(worker_lanes) < len(streams_by_worker):
        notes.append(f"{len(worker_lanes)} of its {len(streams_by_worker)} workers are drawn.")
    return LoaderLanes(
        host=profile.loader.host,
        loop=_lane(
            _title(profile, profiles), "wait" if wait_is_known else "work", loop, _LOOP_WEIGHT * limits.stretches
        ),
        workers=worker_lanes,
        curves=_curves(counters.batch_counters(profile, clock), limits.points),
        stalls=stalls,
        note=" ".join(notes),
    )


def _join_loop_tracks(profile: LoaderProfile, profiles: list[LoaderProfile], clock: Clock) -> Track:
    """Return the trainer's calls to a loader on the run's clock. Without a known wait, return the reader's."""
    loader, batch_times = profile.loader, profile.batch_times
    same_rank = (other for other in profiles if other.loader.rank == loader.rank)
    training = (
        [] if loader.role == "train" else [other.recording for other in same_rank if other.loader.role == "train"]
    )
    tracks = []
    for consumer in profile.recording.consumers:
        own_tracks = [loop_track(consumer, training)]
        if batch_times.wait_is_known and batch_times.background_seconds is not None:
            on_main_thread = consumer.calls["flags"] & CallFlag.OFF_MAIN == 0
            own_tracks = [own_tracks[0][on_main_thread], relay_track(consumer.relayed)]
        tracks += [track.shift(clock.stream_shifts[consumer.stream.name]) for track in own_tracks]
    return join_tracks(tracks)


def _find_stalls(profile: LoaderProfile, loop: Track) -> RowArray:
    """Return the indexes of the loop's calls that count as stalls, the longest first."""
    min_seconds = max(
        _MIN_STALL_SECONDS,
        _MIN_STALL_TO_UPPER_QUARTILE_WAIT * float(np.percentile(profile.batch_times.wait, 75)),
        _MIN_STALL_TO_MEDIAN_CYCLE * float(np.median(profile.batch_times.cycle)),
    )
    longest = largest(loop.busy, _MAX_STALLS)
    return longest[loop[longest].busy >= 1e9 * min_seconds]


def _lane(title: str, kind: Literal["wait", "work"], track: Track, max_stretches: int) -> Lane:
    # Each call that is kept may be followed by a stretch of merged ones.
    max_kept = max_stretches if len(track) <= max_stretches else max(max_stretches // 2, 1)
    stretches = track.merge(track.thin(max_kept))
    return Lane(
        title=title,
        kind=kind,
        start_deltas=np.diff(_microseconds(stretches.start), prepend=0).tolist(),
        length=_microseconds(stretches.end - stretches.start).tolist(),
        busy=_microseconds(stretches.busy).tolist(),
        calls=stretches.calls.tolist(),
        batches=stretches.batches.tolist(),
    )


def _host_curves(system: Stream, clock: Clock, max_points: int) -> list[Curve]:
    readings = [counters.memory_counter(system), counters.mean_gpu_counter(system)]
    return _curves(readings, max_points, clock.stream_shifts[system.name])


def _curves(readings: Sequence[counters.Counter], max_points: int, shift_ns: int = 0) -> list[Curve]:
    """Thin each counter that has values into a curve, whose values have the four digits that the page can show."""
    curves = []
    for counter in (counter.thin(max_points) for counter in readings if len(counter.times)):
        order = np.argsort(counter.times, kind="stable")
        times = _microseconds(counter.times[order] + shift_ns).tolist()
        values = [float(f"{value:.4g}") for value in counter.values[order].tolist()]
        curves.append(Curve(title=counter.name, unit=counter.unit, times=times, values=values))
    return curves


def _microseconds(nanoseconds: RowArray) -> RowArray:
    return np.rint(nanoseconds / 1e3).astype(np.int64)
