"""Take a pipeline's costs from what was recorded of it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.stages.totals import DEFAULT_COLLATE, HAND_OFF
from unstall.analysis.what_if.replay import MAX_BATCHES, Pipeline
from unstall.runfile.codes import CallKind

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

# What a loader without workers cannot show, in seconds. From torch 2.13 on the machine of docs/performance.md.
_LAUNCH, _START_UP, _SHUTDOWN = 0.011, 0.012, 0.008
_RECEIVE, _RECEIVE_A_TENSOR = 0.0007, 0.0006
_SEND, _SEND_A_TENSOR = 0.0003, 0.00025
_SHARE_A_BYTE, _FREE_A_BYTE = 0.9e-9, 0.2e-9
_SHARING_IN_COLLATE = 0.8  # of stacking a large batch: page faults, and not the copy
_GIL_WAIT_A_TENSOR = 0.015  # passing a tensor's descriptor needs the worker's GIL several times

_BLOCKS = 10
_JOINED_BATCHES = 2000
_MIN_SEEN = 3


def build_pipeline(observed: LoaderProfile) -> Pipeline | None:
    """None if too little was recorded, as when the workers were not."""
    source, timeline, loader = observed.source, observed.batch_times, observed.loader
    workers = source.num_workers or 0
    if loader.verdict == "inconclusive" or not observed.stages or (workers and not len(observed.worker_batches)):
        return None
    step_on_cpu, step_cores, step_queued = step_cpu_use(observed)
    tensors, size = (observed.median_batch.tensors, observed.median_batch.bytes) if observed.median_batch else (1, 0)
    making = [stage for stage, traits in observed.stages if stage.name != HAND_OFF and not traits.at_start_up]
    cpu, blocked = sum(stage.cpu_seconds for stage in making), sum(stage.blocked_seconds for stage in making)
    unqueued = (cpu + blocked) / sum(stage.seconds for stage in making) if cpu + blocked else 1
    gil = observed.gil
    pipeline = Pipeline(
        epochs=tuple(np.diff([*timeline.epoch_starts, loader.batches]).tolist()),
        work=_typical(observed.fetch_times * unqueued),
        work_cores=(cpu * observed.native_thread_factor / (cpu + blocked)) if cpu + blocked else 1,
        step=_typical(timeline.step * (1 - step_queued)),
        step_on_cpu=step_on_cpu,
        step_cores=step_cores,
        workers=workers,
        prefetch=source.prefetch,
        in_order=source.in_order is not False,
        persistent=bool(source.persistent_workers),
        background=timeline.background_seconds is not None,
        send=_SEND + _SEND_A_TENSOR * tensors,
        receive=_RECEIVE + _RECEIVE_A_TENSOR * tensors,
        receive_delay=_GIL_WAIT_A_TENSOR * tensors * (gil.held / gil.looks if gil.looks else 0.5) ** 2,
        freeing=_FREE_A_BYTE * size,
        sharing=_SHARE_A_BYTE * size,
        opening=observed.seconds_in(CallKind.OPENED) / loader.epoch_count,
        launch=_LAUNCH,
        start_up=0,
        shutdown=_SHUTDOWN,
        cores=observed.cores,
        other_load=observed.host.other_load,
    )
    if workers:
        return _with_workers(pipeline, observed)
    return replace(
        pipeline, serial=observed.seconds_in(CallKind.READ) / loader.batches
    )  # workers would not take that over


def with_worker_count(pipeline: Pipeline, count: int) -> Pipeline:
    """Writing into shared memory, and the start-up, come with the first worker and go with the last."""
    if bool(count) == bool(pipeline.workers):
        return replace(pipeline, workers=count)
    if count:
        return replace(pipeline, workers=count, work=pipeline.work + pipeline.sharing, start_up=_START_UP)
    work = np.maximum(pipeline.work - pipeline.sharing, pipeline.work / 4)
    return replace(pipeline, workers=0, work=work, start_up=max(pipeline.start_up - _START_UP, 0))


def _with_workers(pipeline: Pipeline, observed: LoaderProfile) -> Pipeline:
    loader, work, starts = observed.loader, observed.worker_batches, observed.worker_startup
    crowding = max(pipeline.workers / pipeline.cores, 1)
    idle, busy = _receive_times(observed)
    receive = idle if idle is not None else min(pipeline.receive, busy or pipeline.receive)
    hand_off = sum(stage.cpu_seconds for stage in loader.stages if stage.name == HAND_OFF)
    stacking = sum(stage.cpu_seconds for stage in loader.stages if stage.function == DEFAULT_COLLATE)
    stops = 0 if pipeline.persistent else loader.epoch_count * pipeline.workers
    launching = starts.launch_seconds * starts.worker_count
    return replace(
        pipeline,
        sharing=_SHARING_IN_COLLATE * stacking / loader.batches
        if stacking and pipeline.sharing > receive
        else pipeline.sharing,
        usable_workers=observed.busy_workers if observed.busy_workers < pipeline.workers else None,
        send=min(float((work["sent"] - work["sending"]).mean()) / 1e9, hand_off / loader.batches),
        receive=receive,
        receive_delay=pipeline.receive_delay if busy is None else max(busy - receive, 0),
        freeing=(loader.freeing_seconds or 0) / loader.batches,
        serial=sum(stage.seconds for stage, traits in observed.stages if traits.in_trainer) / loader.batches,
        opening=max(pipeline.opening - launching / loader.epoch_count, 0),
        refill=starts.refill_seconds / crowding,
        launch=starts.launch_seconds,
        start_up=starts.start_up_seconds / crowding,
        shutdown=observed.seconds_in(CallKind.EXHAUSTED) / stops if stops else _SHUTDOWN,
    )


def _typical(costs: RowArray) -> RowArray:
    """A few unbroken stretches from all over the run, which keeps its bursts, scaled to its mean."""
    if len(costs) <= MAX_BATCHES:
        return costs
    length = MAX_BATCHES // _BLOCKS
    starts = np.linspace(0, len(costs) - length, _BLOCKS).astype(int)
    taken = np.concatenate([costs[start : start + length] for start in starts])
    return taken * (costs.mean() / taken.mean()) if taken.any() else taken + costs.mean()  # type: ignore[no-any-return]


def step_cpu_use(observed: LoaderProfile) -> tuple[float, float, float]:
    """The part of a step that is on the CPU, the cores that it uses then, and the part spent waiting for one."""
    elapsed = own = others = queued = 0.0
    for before, after in observed.trainer_snapshot_pairs:
        elapsed += after.time - before.time - (after.loading - before.loading)
        own += after.own_cpu - before.own_cpu - (after.loading_cpu - before.loading_cpu)
        others += after.cpu - before.cpu - (after.own_cpu - before.own_cpu)
        if after.queued is not None and before.queued is not None:
            queued += after.queued - before.queued - (after.loading_queued - before.loading_queued)
    if elapsed <= 0:
        return 0, 1, 0
    if observed.batch_times.background_seconds is not None:  # the looks were not the trainer's own
        return min(others / elapsed, 1), 1, 0
    queued = min(max(queued / elapsed, 0), 0.9)
    on_cpu = min(max(own / elapsed / (1 - queued), 0), 1)
    return on_cpu, min(1 + others / own, observed.host.cores) if on_cpu > 0.1 else 1, queued


def _receive_times(observed: LoaderProfile) -> tuple[float | None, float | None]:
    """The mean seconds to receive a batch from a worker that is idle by then, and from one that is busy."""
    part = observed.recording.consumers[0]
    calls = part.calls[:_JOINED_BATCHES]
    calls = calls[(calls["kind"] == CallKind.BATCH) & (calls["receive"] >= 0)]
    by_ticket: dict[int, list[tuple[int, int]]] = {}
    for ticket, end, receive in calls[["ticket", "end", "receive"]].tolist():
        by_ticket.setdefault(ticket, []).append((end, receive))
    times: tuple[list[float], list[float]] = ([], [])
    for worker in observed.recording.workers:
        rows = worker.work[:_JOINED_BATCHES] if worker.process.consumer == part.stream.name else worker.work[:0]
        for ticket, sent in rows[["ticket", "sent"]].tolist():
            if taken := next((call for call in by_ticket.get(ticket, ()) if call[0] >= sent), None):
                middle = taken[0] - 500 * taken[1]
                at = int(np.searchsorted(rows["start"], middle)) - 1
                times[bool(at >= 0 and rows["collated"][at] > middle)].append(taken[1] / 1e6)
    idle, busy = (float(np.mean(some)) if len(some) >= _MIN_SEEN else None for some in times)
    return idle, busy
