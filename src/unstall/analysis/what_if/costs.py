"""Build the model of a pipeline from what was recorded of it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.stages.totals import DEFAULT_COLLATE, HAND_OFF
from unstall.analysis.what_if.replay import MAX_BATCHES, Pipeline
from unstall.runfile.codes import CallKind

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

# The costs of workers, which a loader without any cannot show. They were measured with torch 2.13 on the machine that
# docs/performance.md describes.
_LAUNCH_SECONDS, _START_UP_SECONDS, _SHUTDOWN_SECONDS = 0.011, 0.012, 0.008
_RECEIVE_SECONDS, _RECEIVE_SECONDS_PER_TENSOR = 0.0007, 0.0006
_SEND_SECONDS, _SEND_SECONDS_PER_TENSOR = 0.0003, 0.00025
_SHARING_SECONDS_PER_BYTE, _FREEING_SECONDS_PER_BYTE = 0.9e-9, 0.2e-9
# Passing a tensor's descriptor needs the worker's GIL several times, and each may take a switch interval.
_GIL_WAIT_SECONDS_PER_TENSOR = 0.015
# Where nothing was seen of the GIL, a worker is taken to hold it for this share of the time.
_ASSUMED_GIL_SHARE = 0.5
# This share of stacking a large batch in a worker is page faults in shared memory, and not the copy.
_SHARING_SHARE_OF_COLLATE = 0.8
# The cost of sharing is an estimate, so it is trusted to leave at least this share of a batch's work.
_MIN_UNSHARED_WORK_SHARE = 0.25
# A step that waits for a core for longer than this share would leave too little to scale up.
_MAX_QUEUED_SHARE = 0.9
# A step with less than this share on the CPU gives too little CPU time to count its cores by.
_MIN_CPU_SHARE_FOR_CORES = 0.1
# A long run is replayed from so many unbroken stretches, which keep its bursts and cover its drift.
_STRETCHES = 10
# Receive times are means over the first so many batches, which bounds the cost, and need at least so many.
_MAX_RECEIVES, _MIN_RECEIVES = 2000, 3


class StepCpuUse(NamedTuple):
    """How a training step uses the CPU."""

    on_cpu_share: float
    """The part of the step that runs on the CPU, once waits for a core are taken out."""
    cores: float
    """The cores that it keeps busy meanwhile."""
    queued_share: float
    """The part of the step that waits for a core."""


def build_pipeline(profile: LoaderProfile) -> Pipeline | None:
    """Return the model of a loader and its loop, or None if too little was recorded, as when its workers were not."""
    source, times, loader = profile.source, profile.batch_times, profile.loader
    workers = source.num_workers or 0
    if loader.verdict == "inconclusive" or not profile.stages or (workers and not len(profile.worker_batches)):
        return None
    step, batch, gil = step_cpu_use(profile), profile.median_batch, profile.gil
    tensors, batch_bytes = (batch.tensors, batch.bytes) if batch else (1, 0)
    stages = [stage for stage, traits in profile.stages if stage.name != HAND_OFF and not traits.at_start_up]
    cpu, blocked = sum(stage.cpu_seconds for stage in stages), sum(stage.blocked_seconds for stage in stages)
    unqueued_share = (cpu + blocked) / sum(stage.seconds for stage in stages) if cpu + blocked else 1
    gil_share = gil.held / gil.looks if gil.looks else _ASSUMED_GIL_SHARE
    pipeline = Pipeline(
        epochs=tuple(np.diff([*times.epoch_starts, loader.batches]).tolist()),
        work=_representative_costs(profile.fetch_times * unqueued_share),
        work_cores=(cpu * profile.native_thread_factor / (cpu + blocked)) if cpu + blocked else 1,
        step=_representative_costs(times.step * (1 - step.queued_share)),
        step_on_cpu=step.on_cpu_share,
        step_cores=step.cores,
        workers=workers,
        prefetch=source.prefetch,
        in_order=source.in_order is not False,
        persistent=bool(source.persistent_workers),
        background=times.background_seconds is not None,
        send=_SEND_SECONDS + _SEND_SECONDS_PER_TENSOR * tensors,
        receive=_RECEIVE_SECONDS + _RECEIVE_SECONDS_PER_TENSOR * tensors,
        receive_delay=_GIL_WAIT_SECONDS_PER_TENSOR * tensors * gil_share**2,
        freeing=_FREEING_SECONDS_PER_BYTE * batch_bytes,
        sharing=_SHARING_SECONDS_PER_BYTE * batch_bytes,
        opening=profile.seconds_in(CallKind.OPENED) / loader.epoch_count,
        launch=_LAUNCH_SECONDS,
        start_up=0,
        shutdown=_SHUTDOWN_SECONDS,
        cores=profile.cores,
        other_load=profile.host.other_load,
    )
    if workers:
        return _with_measured_workers(pipeline, profile)
    # The step itself reads a lazy batch, and workers would not take that over.
    return replace(pipeline, serial=profile.seconds_in(CallKind.READ) / loader.batches)


def with_worker_count(pipeline: Pipeline, count: int) -> Pipeline:
    """Return the pipeline with so many workers. Shared memory and start-up come with the first and go with the last."""
    if bool(count) == bool(pipeline.workers):
        return replace(pipeline, workers=count)
    if count:
        return replace(pipeline, workers=count, work=pipeline.work + pipeline.sharing, start_up=_START_UP_SECONDS)
    work = np.maximum(pipeline.work - pipeline.sharing, pipeline.work * _MIN_UNSHARED_WORK_SHARE)
    return replace(pipeline, workers=0, work=work, start_up=max(pipeline.start_up - _START_UP_SECONDS, 0))


def step_cpu_use(profile: LoaderProfile) -> StepCpuUse:
    """Return how the steps use the CPU, from the trainer's counters between its snapshots, without the loading."""
    elapsed = own_cpu = other_threads_cpu = queued = 0.0
    for before, after in profile.trainer_snapshot_pairs:
        elapsed += after.time - before.time - (after.loading - before.loading)
        own_cpu += after.own_cpu - before.own_cpu - (after.loading_cpu - before.loading_cpu)
        other_threads_cpu += after.cpu - before.cpu - (after.own_cpu - before.own_cpu)
        if after.queued is not None and before.queued is not None:
            queued += after.queued - before.queued - (after.loading_queued - before.loading_queued)
    if elapsed <= 0:
        return StepCpuUse(on_cpu_share=0, cores=1, queued_share=0)
    if profile.batch_times.background_seconds is not None:
        # A prefetching thread took the snapshots, so the trainer is among the other threads.
        return StepCpuUse(on_cpu_share=min(other_threads_cpu / elapsed, 1), cores=1, queued_share=0)
    queued_share = min(max(queued / elapsed, 0), _MAX_QUEUED_SHARE)
    on_cpu_share = min(max(own_cpu / elapsed / (1 - queued_share), 0), 1)
    cores = min(1 + other_threads_cpu / own_cpu, profile.host.cores) if on_cpu_share > _MIN_CPU_SHARE_FOR_CORES else 1
    return StepCpuUse(on_cpu_share, cores, queued_share)


def _with_measured_workers(pipeline: Pipeline, profile: LoaderProfile) -> Pipeline:
    """Replace the assumed costs of workers with those that the run measured."""
    loader, work, startup = profile.loader, profile.worker_batches, profile.worker_startup
    # Workers that start at once share the cores, and the replay adds that delay itself.
    workers_per_core = max(pipeline.workers / pipeline.cores, 1)
    from_idle, from_busy = _mean_receive_seconds(profile)
    receive = from_idle if from_idle is not None else min(pipeline.receive, from_busy or pipeline.receive)
    hand_off_seconds = sum(stage.cpu_seconds for stage in loader.stages if stage.name == HAND_OFF)
    collate_seconds = sum(stage.cpu_seconds for stage in loader.stages if stage.function == DEFAULT_COLLATE)
    stacks_large_batches = collate_seconds and pipeline.sharing > receive
    shutdowns = 0 if pipeline.persistent else loader.epoch_count * pipeline.workers
    return replace(
        pipeline,
        sharing=_SHARING_SHARE_OF_COLLATE * collate_seconds / loader.batches
        if stacks_large_batches
        else pipeline.sharing,
        usable_workers=profile.busy_workers if profile.busy_workers < pipeline.workers else None,
        send=min(float((work["sent"] - work["sending"]).mean()) / 1e9, hand_off_seconds / loader.batches),
        receive=receive,
        receive_delay=pipeline.receive_delay if from_busy is None else max(from_busy - receive, 0),
        freeing=(loader.freeing_seconds or 0) / loader.batches,
        serial=sum(stage.seconds for stage, traits in profile.stages if traits.in_trainer) / loader.batches,
        opening=max(pipeline.opening - startup.launch_seconds * startup.worker_count / loader.epoch_count, 0),
        refill=startup.refill_seconds / workers_per_core,
        launch=startup.launch_seconds,
        start_up=startup.start_up_seconds / workers_per_core,
        shutdown=profile.seconds_in(CallKind.EXHAUSTED) / shutdowns if shutdowns else _SHUTDOWN_SECONDS,
    )


def _representative_costs(costs: RowArray) -> RowArray:
    """Return as many costs as a replay takes: a few unbroken stretches from all over the run, scaled to its mean."""
    if len(costs) <= MAX_BATCHES:
        return costs
    length = MAX_BATCHES // _STRETCHES
    starts = np.linspace(0, len(costs) - length, _STRETCHES).astype(int)
    taken = np.concatenate([costs[start : start + length] for start in starts])
    scaled: RowArray = taken * (costs.mean() / taken.mean()) if taken.any() else taken + costs.mean()
    return scaled


def _mean_receive_seconds(profile: LoaderProfile) -> tuple[float | None, float | None]:
    """Return the mean seconds to receive a batch from a worker that is idle by then, and from one that is busy."""
    consumer = profile.recording.consumers[0]
    calls = consumer.calls[:_MAX_RECEIVES]
    calls = calls[(calls["kind"] == CallKind.BATCH) & (calls["receive"] >= 0)]
    # Tickets start anew in each epoch, so a batch is received by the first call with its ticket after it was sent.
    receives_by_ticket: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for ticket, end, receive_us in calls[["ticket", "end", "receive"]].tolist():
        receives_by_ticket[ticket].append((end, receive_us))
    from_idle: list[float] = []
    from_busy: list[float] = []
    for worker in profile.recording.workers:
        work = worker.work[:_MAX_RECEIVES] if worker.process.consumer == consumer.stream.name else worker.work[:0]
        for ticket, sent in work[["ticket", "sent"]].tolist():
            for end, receive_us in receives_by_ticket[ticket]:
                if end >= sent:
                    midpoint = end - 1000 * receive_us // 2
                    latest = int(np.searchsorted(work["start"], midpoint)) - 1
                    is_busy = latest >= 0 and work["collated"][latest] > midpoint
                    (from_busy if is_busy else from_idle).append(receive_us / 1e6)
                    break
    idle, busy = (float(np.mean(times)) if len(times) >= _MIN_RECEIVES else None for times in (from_idle, from_busy))
    return idle, busy
