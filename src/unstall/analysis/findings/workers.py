"""Too few workers, idle ones, and the time lost starting them and starting epochs."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from unstall.analysis.findings.subject import ORDINARY_START_SECONDS, Fault, Subject
from unstall.analysis.loaders.instant_events import busiest_stage_during
from unstall.analysis.result import NEARLY_BEST
from unstall.analysis.what_if import costs
from unstall.runfile.codes import Call

_WORTH_MORE_WORKERS = 1.15  # below this, the gain is within the prediction's own error
_LARGE_DATASET_BYTES = 8 << 20


def too_few_workers(subject: Subject) -> Fault | None:
    """The replay runs faster with more. The advice is the fewest that give nearly all of the gain."""
    if not subject.starves or (predictor := subject.predictor) is None:
        return None
    if subject.observed.source.num_workers is None and subject.observed.has_thread_pool:
        return None  # the replay knows nothing of another library's threads
    pipeline = predictor.pipeline
    # More busy workers than cores would only take them from other programs.
    most = math.ceil(pipeline.cores / max(pipeline.work_cores, 0.01) - 0.25)
    counts = [count for count in predictor.worker_counts() if pipeline.workers < count <= most]
    speedups = {count: predictor.speedup(costs.with_worker_count(pipeline, count)) for count in counts}
    if max(speedups.values(), default=0) < _WORTH_MORE_WORKERS:
        return None
    advised = min(count for count in counts if speedups[count] >= NEARLY_BEST * max(speedups.values()))
    evidence = {
        "num_workers": subject.observed.source.num_workers,
        "advised": advised,
        "cores": pipeline.cores,
        "blocked_share": max(1 - pipeline.work_cores, 0),
        "iterable": subject.observed.source.iterable,
    }
    return Fault(
        "too-few-workers", evidence, predictor.saved_seconds(costs.with_worker_count(pipeline, advised)), subject.top
    )


def idle_workers(subject: Subject) -> Fault | None:
    """A stream gives some workers little or nothing to do, while the loop waits for the others."""
    observed = subject.observed
    workers = observed.source.num_workers or 0
    if observed.busy_workers >= workers or not subject.starves or (predictor := subject.predictor) is None:
        return None
    evidence = {"num_workers": workers, "batches_by_worker": observed.batches_by_worker}
    return Fault(
        "idle-workers", evidence, predictor.saved_seconds(replace(predictor.pipeline, usable_workers=None)), subject.top
    )


def worker_restart(subject: Subject) -> Fault | None:
    """Workers are started anew for each epoch, and that is slow."""
    observed = subject.observed
    processes = len(observed.recording.consumers)  # each restart of the job has to start its workers
    restarts, needed = observed.loader.epoch_count - processes, (observed.source.num_workers or 0) * processes
    if restarts < 1 or observed.worker_startup.worker_count <= needed or subject.predictor is None:
        return None
    saved = subject.predictor.saved_seconds(replace(subject.predictor.pipeline, persistent=True))
    if not subject.recurs_notably(saved, restarts):
        return None
    stage = next((stage for stage, traits in observed.stages if traits.at_start_up and stage.function), None)
    evidence = {
        "restarts": restarts,
        "seconds_each": saved / restarts,
        "rebuilt": bool(observed.source.persistent_workers),
        "loaders": len(observed.recording.keys),
    }
    return Fault("worker-restart", evidence, saved, stage, explains=True)


def dataset_copied(subject: Subject) -> Fault | None:
    """A large dataset is pickled to each worker, and the next cannot start until that one has taken it."""
    observed = subject.observed
    launches = observed.recording.launches
    size = max((launch.pickled_bytes for launch in launches), default=0)
    pickling = sum(launch.pickling for launch in launches) / 1e9
    if size < _LARGE_DATASET_BYTES and pickling < ORDINARY_START_SECONDS * max(len(launches), 1):
        return None
    # Workers with nothing to unpickle start side by side, so one bare start in each round is no loss.
    rounds = len(launches) / (observed.source.num_workers or 1)
    bare = max(observed.worker_startup.launch_seconds - 2 * pickling / len(launches), 0)
    saved = observed.worker_startup.launch_seconds * len(launches) - bare * rounds
    evidence = {
        "pickled_bytes": size,
        "workers_started": len(launches),
        "seconds_each": observed.worker_startup.launch_seconds,
    }
    return Fault("dataset-copied", evidence, saved) if saved > ORDINARY_START_SECONDS else None


def epoch_boundary_stall(subject: Subject) -> Fault | None:
    """The loop waits between epochs for something that persistent workers would not spare it."""
    observed = subject.observed
    timeline, source, starts = observed.batch_times, observed.source, observed.worker_startup
    # The first epoch of each process follows no other: a restart of the job is no boundary.
    firsts = np.cumsum(
        [0, *(np.count_nonzero(part.calls["kind"] == Call.BATCH) for part in observed.recording.consumers)]
    )
    boundaries, workers = np.setdiff1d(timeline.epoch_starts, firsts), source.num_workers or 0
    if not len(boundaries) or not timeline.wait_is_known:
        return None
    restarts = starts.worker_count > workers * len(observed.recording.consumers)
    # Workers deliver in waves, so a whole wave is compared. An epoch's last wait is its workers' exit, if they exit.
    near = np.zeros(len(timeline.wait) + workers + 1, bool)
    for offset in range(0 if restarts else -1, max(workers, 1)):
        near[boundaries + offset] = True
    near = near[: len(timeline.wait)]
    inner = ~near
    inner[boundaries - 1] = False
    for first in firsts:
        inner[first : first + max(workers, 1)] = False
    if not inner.any():
        return None
    saved = float(timeline.wait[near].sum() - timeline.wait[inner].mean() * near.sum())
    saved -= len(boundaries) * (starts.launch_seconds * workers + starts.start_up_seconds) if restarts else 0
    if not subject.recurs_notably(saved, len(boundaries)):
        return None
    stage = busiest_stage_during(observed, lambda _: observed.epoch_start_intervals)
    return Fault(
        "epoch-boundary-stall",
        {"boundaries": len(boundaries), "seconds_each": saved / len(boundaries)},
        saved,
        stage,
        explains=True,
    )
