"""The figures of one loader."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis import verdicts
from unstall.analysis.batches.batch_times import BatchTimes
from unstall.analysis.batches.grouping import LoaderRecording
from unstall.analysis.result import Loader, Percentiles, Span, Stage, WorkerTimes
from unstall.analysis.stages.graph import build_graph
from unstall.analysis.system.devices import measure_device_times
from unstall.analysis.verdicts import judge_loader
from unstall.runfile.codes import CallKind
from unstall.runfile.events import Role

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

MAX_LISTED_EPOCHS = 10_000


def measure_loader(
    group: LoaderRecording,
    role: Role,
    timeline: BatchTimes,
    stages: tuple[Stage, ...],
    warm: int | None = None,
    attempt_of: Mapping[str, int] = MappingProxyType({}),
) -> Loader:
    """All that the report says about the group. `warm` is the batches of a warm-up that was asked for.

    `attempt_of` says, by a stream's name, which start of a restarted job it belongs to.
    """
    source, batches = group.source, len(timeline.wait)
    whole = measure_span(timeline, 0, batches, timeline.unused_wait)
    if warm is None:
        # Until the queue of prefetched batches has turned over once, waits tell of start-up and not of the pipeline.
        warm = min(max(source.batches_ahead, 2), max(batches // 4, 1))
    warm = min(warm, batches)
    settled, rewarmed = _after_warm_ups(group, timeline, warm, attempt_of)
    steady = measure_span(settled, 0, len(settled.wait)) if len(settled.wait) else None
    device = measure_device_times(group, steady, warm, rewarmed)
    fraction = verdicts.lost_fraction(steady, device)
    verdict = judge_loader(batches, steady, device, source.num_workers)
    bounds = [*timeline.epoch_starts[: MAX_LISTED_EPOCHS + 1].tolist(), batches][: MAX_LISTED_EPOCHS + 1]
    measured = steady is not None and timeline.wait_is_known
    return Loader(
        **vars(whole),
        name=source.name,
        role=role,
        rank=source.rank,
        host=group.consumers[0].stream.process.host,
        location=source.location,
        num_workers=source.num_workers,
        batch_size=source.batch_size,
        verdict=verdict,
        max_speedup=None if verdict == "inconclusive" else verdicts.max_speedup(fraction),
        background_seconds=timeline.background_seconds,
        freeing_seconds=_freeing_seconds(group),
        first_batch_seconds=float(timeline.wait[0]) if batches and timeline.wait_is_known else None,
        warmup=measure_span(timeline, 0, warm) if warm else None,
        steady=steady,
        wait_percentiles=percentiles(settled.wait) if measured else None,
        step_percentiles=percentiles(settled.step) if measured else None,
        epoch_count=len(timeline.epoch_starts),
        epochs=tuple(measure_span(timeline, first, last) for first, last in pairwise(bounds)),
        worker_times=_worker_times(group),
        stages=stages,
        graph=build_graph(group),
        device=device,
    )


def _after_warm_ups(
    group: LoaderRecording, timeline: BatchTimes, warm: int, attempt_of: Mapping[str, int]
) -> tuple[BatchTimes, dict[str, int]]:
    """The steady batches; and since a job warms up again after each restart, how many that took in each stream."""
    rewarmed, is_steady, first, attempt = {}, np.arange(len(timeline.wait)) >= warm, 0, 0
    for part in group.consumers:
        name, count = part.stream.name, int(np.count_nonzero(part.calls["kind"] == CallKind.BATCH))
        if count and first and attempt_of.get(name, 0) > attempt:
            rewarmed[name] = min(warm, max(count // 4, 1))
            is_steady[first : first + rewarmed[name]] = False
        first, attempt = first + count, attempt_of.get(name, 0) if count else attempt
    kept = is_steady if rewarmed else slice(warm, None)  # a slice copies nothing
    columns = {name: getattr(timeline, name) for name in ("wait", "cycle", "samples", "peer_wait")}
    return replace(timeline, **{name: rows[kept] for name, rows in columns.items() if rows is not None}), rewarmed


def measure_span(timeline: BatchTimes, first: int, last: int, more_wait: float = 0) -> Span:
    """Of the batches from `first` up to `last`."""
    counts = timeline.samples[first:last]
    samples = None if (counts < 0).any() else int(counts.sum(dtype=np.int64))
    seconds = float(timeline.cycle[first:last].sum()) + more_wait
    wait = float(timeline.wait[first:last].sum()) + more_wait if timeline.wait_is_known else None
    timed = seconds > 0 and last > first
    return Span(
        batches=last - first,
        samples=samples,
        seconds=seconds,
        wait_seconds=wait,
        wait_fraction=wait / seconds if wait is not None and seconds > 0 else None,
        peer_wait_seconds=None if timeline.peer_wait is None else float(timeline.peer_wait[first:last].sum()),
        samples_per_second=samples / seconds if samples is not None and timed else None,
        batches_per_second=(last - first) / seconds if timed else None,
    )


def percentiles(seconds: RowArray) -> Percentiles:
    """Of at least one value."""
    p50, p90, p99, most = np.percentile(seconds, [50, 90, 99, 100]).tolist()
    return Percentiles(p50=p50, p90=p90, p99=p99, max=most)


def _freeing_seconds(group: LoaderRecording) -> float | None:
    """None if no freeing was slow enough to be recorded, or none could be timed."""
    freed = [rows[rows["kind"] == CallKind.FREED] for part in group.consumers for rows in (part.calls, part.relayed)]
    return sum(float((rows["end"] - rows["start"]).sum()) for rows in freed) / 1e9 or None


def _worker_times(group: LoaderRecording) -> WorkerTimes | None:
    count = sum(len(worker.work) for worker in group.workers)
    if not count or any((worker.work["size"] < 0).any() for worker in group.workers):  # only torch's are followed
        return None

    def mean(first: str, last: str) -> float:
        return sum(float((worker.work[last] - worker.work[first]).sum()) for worker in group.workers) / count / 1e9

    received = np.concatenate([part.calls["receive"][part.calls["receive"] >= 0] for part in group.consumers])
    return WorkerTimes(
        fetch_seconds=mean("start", "fetched"),
        collate_seconds=mean("fetched", "collated"),
        hand_off_seconds=mean("sending", "sent"),
        receive_seconds=float(received.mean()) / 1e6 if len(received) else None,
    )
