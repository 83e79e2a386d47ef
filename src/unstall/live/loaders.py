"""Each loader's figures over the last window."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches import grouping
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.summary import profile_loaders
from unstall.live.moment import STAGE_WINDOWS, Moment
from unstall.live.status import LoaderNow, Rates, Totals, WorkerNow
from unstall.runfile.codes import CallKind, TimeKind
from unstall.runfile.events import ROLES, Role
from unstall.runfile.run import Run

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_MIN_ROWS = 4
_NEARLY_A_WINDOW = 0.9
_IDLE_CYCLES = 3
_MAX_LOADERS = 4096


def of(moment: Moment, last: Sequence[LoaderNow]) -> tuple[LoaderNow, ...]:
    """Training loaders first. Those of `last` that no rows tell of any more stay, as idle."""
    known = {(one.rank, one.key): one for one in last}
    run = moment.run if moment.in_detail else _without_detail(moment.run)
    seen = sorted((one for one in profile_loaders(run) if one.loader.batches), key=_last_batch)
    for one in seen:
        # The first few of a series had rows of their own until it was seen to be one.
        for key in one.recording.keys - {one.source.key}:
            known.pop((one.source.rank, key), None)
    found = {place: _idle(one) if moment.is_running else one for place, one in known.items()}
    latest = {(one.source.rank, one.source.key): one for one in seen}
    totals = {place: _totals(moment, one) for place, one in latest.items()}
    most: Counter[int] = Counter()
    for (rank, _), total in [*((place, one.totals) for place, one in known.items()), *totals.items()]:
        most[rank] = max(most[rank], total.batches)
    names = Counter((one.rank, one.name.rpartition(" #")[0] or one.name) for one in known.values())
    for place, one in latest.items():
        if place not in known:
            names[place[0], one.source.name] += 1
        twins = names[place[0], one.source.name]
        name = known[place].name if place in known else one.source.name + f" #{twins}" * (twins > 1)
        rates, usual = _rates(one, totals[place], moment.window)
        detail = one.loader if moment.in_detail else known.get(place)
        now = LoaderNow(
            key=place[1],
            name=name,
            role=_role(one, known.get(place), leads=totals[place].batches >= most[place[0]]),
            rank=place[0],
            totals=totals[place],
            rates=rates,
            usual=usual,
            stages=detail.stages if detail else (),
            graph=detail.graph if detail else (),
            workers=tuple(_workers(moment, one)),
        )
        patience = max(moment.window, _IDLE_CYCLES * float(one.batch_times.cycle.max()))
        is_idle = moment.is_running and moment.now[one.loader.host] - _last_batch(one) > patience * 1e9
        found[place] = _idle(now) if is_idle else now
    ordered = sorted(found.values(), key=lambda one: (ROLES.index(one.role), one.rank, -one.totals.batches))
    return tuple(ordered[:_MAX_LOADERS])


def _without_detail(run: Run) -> Run:
    streams = (
        replace(one, weights=one.weights[one.weights["kind"] == TimeKind.TOTAL_WALL], flow=one.flow[:0], operations={})
        for one in run.streams
    )
    return replace(run, streams=tuple(streams))


def _idle(loader: LoaderNow) -> LoaderNow:
    rates = Rates(samples_per_second=None if loader.totals.samples is None else 0, batches_per_second=0)
    return replace(loader, rates=rates, usual=None, is_idle=True, workers=())


def _last_batch(one: LoaderProfile) -> int:
    return int(one.recording.call_times(CallKind.BATCH)[1].max())


def _role(one: LoaderProfile, before: LoaderNow | None, *, leads: bool) -> Role:
    """The report's rules would take a loader that is alone in the window, as in a long validation, for training."""
    if one.source.role or one.recording.evaluates or one.recording.trains or (leads and one.loader.role == "train"):
        return one.loader.role
    return before.role if before else "unknown" if one.loader.role == "train" else one.loader.role


def _totals(moment: Moment, one: LoaderProfile) -> Totals:
    keys = {
        grouping.tally_key(part.stream.sources[id_].key) for part in one.recording.consumers for id_ in part.sources
    }
    parts = [moment.totals.get((one.source.rank, key), Totals()) for key in keys]
    samples = [part.samples for part in parts]
    return Totals(
        sum(part.batches for part in parts),
        None if None in samples else sum(filter(None, samples)),
        sum(part.wait_seconds or 0 for part in parts) if one.batch_times.background_seconds is None else None,
    )


def _rates(one: LoaderProfile, totals: Totals, window: float) -> tuple[Rates, Rates | None]:
    """Over the last batches that fill the window, and the same without the slowest."""
    counts = np.concatenate(
        [part.calls["batches"][part.calls["kind"] == CallKind.BATCH] for part in one.recording.consumers]
    )
    before = totals.batches - np.cumsum(counts[::-1])[::-1]
    warm = max(one.source.batches_ahead, 2)
    # The last batch's step is not over yet.
    steady = np.flatnonzero(before[:-1] >= warm)
    rows = steady if len(steady) else np.arange(len(counts) - 1)
    elapsed = np.cumsum(one.batch_times.cycle[rows][::-1])
    rows = rows[-max(int(np.searchsorted(elapsed, window)) + 1, _MIN_ROWS) :]
    if len(steady) < _MIN_ROWS or elapsed[-1] < _NEARLY_A_WINDOW * window:
        return _over(one, counts, rows), None
    return _over(one, counts, rows), _over(one, counts, np.delete(rows, one.batch_times.cycle[rows].argmax()))


def _over(one: LoaderProfile, counts: RowArray, rows: RowArray) -> Rates:
    timeline, device, steady = one.batch_times, one.loader.device, one.loader.steady
    if (seconds := float(timeline.cycle[rows].sum())) <= 0:
        return Rates(samples_per_second=None, batches_per_second=None)
    samples = timeline.samples[rows]
    wait = float(timeline.wait[rows].sum()) / seconds if timeline.wait_is_known else None
    lost = None
    if wait is not None and device and device.lost_seconds is not None and steady and steady.wait_seconds:
        lost = min(wait * device.lost_seconds / steady.wait_seconds, 1)
    return Rates(
        samples_per_second=None if (samples < 0).any() else int(samples.sum(dtype=np.int64)) / seconds,
        batches_per_second=int(counts[rows].sum()) / seconds,
        wait_fraction=wait,
        lost_fraction=lost,
    )


def _workers(moment: Moment, one: LoaderProfile) -> Iterator[WorkerNow]:
    """The latest in each place, if it still lives."""
    by_start = sorted(one.recording.workers, key=lambda worker: worker.process.started)
    for number, worker in sorted({worker.process.worker or 0: worker for worker in by_start}.items()):
        if worker.end is None and worker.name not in moment.gone and moment.is_running:
            rows = worker.weights[worker.weights["kind"] == TimeKind.TOTAL_WALL]
            rows = rows[rows["time"] > moment.now[worker.process.host] - STAGE_WINDOWS * moment.window * 1e9]
            # Each row holds the work since the one before.
            span = int(rows["time"][-1] - rows["time"][0]) if len(rows) else 0
            worked = int(rows["nanoseconds"][rows["time"] > rows["time"][0]].sum()) if span else 0
            yield WorkerNow(
                number=number,
                pid=worker.process.pid,
                busy_fraction=min(worked / span, 1) if span else None,
                memory_bytes=worker.snapshots[-1].memory if worker.snapshots else None,
            )
