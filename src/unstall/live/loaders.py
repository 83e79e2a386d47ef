"""Measure each loader of a growing run over its last window."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches import grouping
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.summary import profile_loaders
from unstall.live.buffer import MAX_LOADERS, STAGE_WINDOWS, RunBuffer
from unstall.live.status import LoaderStatus, Rates, Totals, WorkerStatus
from unstall.runfile.codes import CallKind, TimeKind
from unstall.runfile.events import ROLES, Role
from unstall.runfile.run import Run

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

# A rate covers at least so many batches, even if they take longer than the window.
_MIN_BATCHES = 4
# The first batches are slow even without workers.
_MIN_WARMUP_BATCHES = 2
# Of the window. The last batch's step is left out, so the batches never quite fill it.
_FULL_WINDOW = 0.9
# A slow loader is idle only after so many times its slowest batch.
_IDLE_CYCLES = 3


@dataclass(frozen=True, kw_only=True)
class RecentRun:
    """The buffered rows as a run, with what the follower knows of its processes."""

    run: Run
    buffer: RunBuffer
    now: Mapping[str, int]
    """The present time on each host's own clock, in nanoseconds."""
    dead_streams: Set[str]
    """The streams whose processes have gone without writing an end."""
    is_running: bool


def measure_loaders(recent: RecentRun, previous: Sequence[LoaderStatus], *, in_detail: bool) -> list[LoaderStatus]:
    """Return every loader so far, training loaders first. One whose rows have left the buffer stays, as idle.

    Stages and graphs cost most. Without `in_detail`, they are taken over from the `previous` status.
    """
    profiles = profile_loaders(recent.run if in_detail else _without_stages(recent.run))
    profiles = sorted((profile for profile in profiles if profile.loader.batches), key=_last_batch_time)
    known = {(loader.rank, loader.key): loader for loader in previous}
    for profile in profiles:
        # The first few loaders of a series were listed by themselves, until they were seen to be a series.
        for key in profile.recording.keys - {profile.source.key}:
            known.pop((profile.source.rank, key), None)
    current = {(profile.source.rank, profile.source.key): profile for profile in profiles}
    totals = {loader_id: _sum_totals(recent.buffer, profile) for loader_id, profile in current.items()}
    most_batches: Counter[int] = Counter()
    for (rank, _), total in ({loader_id: loader.totals for loader_id, loader in known.items()} | totals).items():
        most_batches[rank] = max(most_batches[rank], total.batches)
    name_counts = Counter((loader.rank, loader.name.rpartition(" #")[0] or loader.name) for loader in known.values())

    loaders = {loader_id: _as_idle(loader) if recent.is_running else loader for loader_id, loader in known.items()}
    for (rank, key), profile in current.items():
        before, total = known.get((rank, key)), totals[rank, key]
        rates, steady_rates = _measure_window(profile, total.batches, recent.buffer.window_seconds)
        detail = profile.loader if in_detail else before
        loader = LoaderStatus(
            key=key,
            name=before.name if before else _number_name(name_counts, rank, profile.source.name),
            role=_choose_role(profile, before, has_most_batches=total.batches >= most_batches[rank]),
            rank=rank,
            totals=total,
            rates=rates,
            steady_rates=steady_rates,
            stages=detail.stages if detail else (),
            graph=detail.graph if detail else (),
            workers=tuple(_measure_workers(recent, profile)) if recent.is_running else (),
        )
        loaders[rank, key] = _as_idle(loader) if _is_idle(recent, profile) else loader
    ordered = sorted(
        loaders.values(), key=lambda loader: (ROLES.index(loader.role), loader.rank, -loader.totals.batches)
    )
    return ordered[:MAX_LOADERS]


def _without_stages(run: Run) -> Run:
    streams = (
        replace(
            stream,
            weights=stream.weights[stream.weights["kind"] == TimeKind.TOTAL_WALL],
            flow=stream.flow[:0],
            operations={},
        )
        for stream in run.streams
    )
    return replace(run, streams=tuple(streams))


def _number_name(name_counts: Counter[tuple[int, str]], rank: int, name: str) -> str:
    """Count a new loader's name, and return it as `Images #2` if the rank has that name already."""
    name_counts[rank, name] += 1
    return f"{name} #{name_counts[rank, name]}" if name_counts[rank, name] > 1 else name


def _last_batch_time(profile: LoaderProfile) -> int:
    _, ends = profile.recording.call_times(CallKind.BATCH)
    return int(ends.max())


def _is_idle(recent: RecentRun, profile: LoaderProfile) -> bool:
    patience_seconds = max(recent.buffer.window_seconds, _IDLE_CYCLES * float(profile.batch_times.cycle.max()))
    return recent.is_running and recent.now[profile.loader.host] - _last_batch_time(profile) > patience_seconds * 1e9


def _as_idle(loader: LoaderStatus) -> LoaderStatus:
    rates = Rates(samples_per_second=None if loader.totals.samples is None else 0, batches_per_second=0)
    return replace(loader, rates=rates, steady_rates=None, is_idle=True, workers=())


def _choose_role(profile: LoaderProfile, before: LoaderStatus | None, *, has_most_batches: bool) -> Role:
    """Correct the report's guess, which takes a loader that is alone in the window, as in validation, for training."""
    role = profile.loader.role
    is_certain = profile.source.role or profile.recording.evaluates or profile.recording.trains
    if is_certain or (has_most_batches and role == "train"):
        return role
    if before is not None:
        return before.role
    return "unknown" if role == "train" else role


def _sum_totals(buffer: RunBuffer, profile: LoaderProfile) -> Totals:
    """Add up the totals of the loader's sources. A loader that a background thread reads has no known wait."""
    keys = {
        grouping.tally_key(consumer.stream.sources[source_id].key)
        for consumer in profile.recording.consumers
        for source_id in consumer.sources
    }
    parts = [buffer.totals.get((profile.source.rank, key), Totals()) for key in keys]
    samples = [part.samples for part in parts]
    is_in_background = profile.batch_times.background_seconds is not None
    return Totals(
        batches=sum(part.batches for part in parts),
        samples=None if None in samples else sum(filter(None, samples)),
        wait_seconds=None if is_in_background else sum(part.wait_seconds or 0 for part in parts),
    )


def _measure_window(profile: LoaderProfile, total_batches: int, window_seconds: float) -> tuple[Rates, Rates | None]:
    """Return the rates of the last batches that fill the window, and once it is full, those without the slowest."""
    calls = [consumer.calls for consumer in profile.recording.consumers]
    batches = np.concatenate([rows["batches"][rows["kind"] == CallKind.BATCH] for rows in calls])
    batches_before = total_batches - np.cumsum(batches[::-1])[::-1]
    # The last row is left out, because its step is not over yet.
    warm_rows = np.flatnonzero(batches_before[:-1] >= max(profile.source.batches_ahead, _MIN_WARMUP_BATCHES))
    rows = warm_rows if len(warm_rows) else np.arange(len(batches) - 1)
    cycles = profile.batch_times.cycle
    seconds_back = np.cumsum(cycles[rows][::-1])
    rows = rows[-max(int(np.searchsorted(seconds_back, window_seconds)) + 1, _MIN_BATCHES) :]
    rates = _measure_rates(profile, batches, rows)
    if len(warm_rows) < _MIN_BATCHES or seconds_back[-1] < _FULL_WINDOW * window_seconds:
        return rates, None
    return rates, _measure_rates(profile, batches, np.delete(rows, cycles[rows].argmax()))


def _measure_rates(profile: LoaderProfile, batches: RowArray, rows: RowArray) -> Rates:
    """Return the rates over the selected rows of the batch times. `batches` says how many each row stands for."""
    times, device, steady = profile.batch_times, profile.loader.device, profile.loader.steady
    seconds, samples = float(times.cycle[rows].sum()), times.samples[rows]
    if seconds <= 0:
        return Rates(samples_per_second=None, batches_per_second=None)
    wait_fraction = float(times.wait[rows].sum()) / seconds if times.wait_is_known else None
    gpu_wait_fraction = None
    if wait_fraction is not None and device and device.lost_seconds is not None and steady and steady.wait_seconds:
        gpu_wait_fraction = min(wait_fraction * device.lost_seconds / steady.wait_seconds, 1)
    return Rates(
        samples_per_second=None if (samples < 0).any() else int(samples.sum(dtype=np.int64)) / seconds,
        batches_per_second=int(batches[rows].sum()) / seconds,
        wait_fraction=wait_fraction,
        gpu_wait_fraction=gpu_wait_fraction,
    )


def _measure_workers(recent: RecentRun, profile: LoaderProfile) -> Iterator[WorkerStatus]:
    """Yield the latest worker of each number, if it is still alive."""
    by_start = sorted(profile.recording.workers, key=lambda worker: worker.process.started)
    for number, worker in sorted({worker.process.worker or 0: worker for worker in by_start}.items()):
        if worker.end is not None or worker.name in recent.dead_streams:
            continue
        since = recent.now[worker.process.host] - STAGE_WINDOWS * recent.buffer.window_seconds * 1e9
        rows = worker.weights[(worker.weights["kind"] == TimeKind.TOTAL_WALL) & (worker.weights["time"] > since)]
        times, busy_fraction = rows["time"], None
        if len(rows) and (elapsed_ns := int(times[-1] - times[0])):
            # Each row holds the work since the row before, so the first one's lies outside the stretch.
            busy_fraction = min(int(rows["nanoseconds"][times > times[0]].sum()) / elapsed_ns, 1)
        memory_bytes = worker.snapshots[-1].memory if worker.snapshots else None
        yield WorkerStatus(
            number=number, pid=worker.process.pid, busy_fraction=busy_fraction, memory_bytes=memory_bytes
        )
