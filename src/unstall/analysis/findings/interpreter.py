"""The GIL and the garbage collector."""

from __future__ import annotations

from dataclasses import replace

from unstall.analysis.findings.subject import Fault, Subject
from unstall.analysis.loaders.instant_events import count_gil_rivals, gc_pauses_in_epochs, long_gc_pauses
from unstall.analysis.what_if.predictor import without_peaks

_MIN_LOOKS = 10
_HELD, _RIVAL_SHARE = 0.5, 0.3
_POOL_HELD, _POOL_ON_CPU = 0.7, 0.6
_SWITCH_SECONDS = 0.005
_WAKEUPS_A_WAIT = 3  # from the call that ended, from the timeout that asks for the GIL, and when it comes
_MOST_LOST = 0.8  # the step's native calls go on meanwhile
_MIN_PAUSES = 3


def gil_contention(subject: Subject) -> Fault | None:
    """A loader's thread keeps the GIL from the trainer or from the rest of its pool, or another keeps it from that."""
    return _against_trainer(subject) or _within_pool(subject) or _against_loader(subject)


def _against_trainer(subject: Subject) -> Fault | None:
    observed = subject.observed
    gil, busy = observed.gil, observed.loader.background_seconds
    if not busy or observed.recording.workers or gil.looks < _MIN_LOOKS or not gil.beside:
        return None
    held = gil.held / gil.looks - gil.trainer_cpu / gil.beside
    wanted = gil.trainer_wakeups / _WAKEUPS_A_WAIT * _SWITCH_SECONDS / (gil.beside / 1e9)
    if gil.held < _HELD * gil.looks or held <= 0:
        return None
    lost = min(busy * min(held, wanted, _MOST_LOST), sum(stage.cpu_seconds for stage, _ in subject.making))
    return Fault("gil-contention", {"held_share": min(held, 1), "against": "trainer"}, lost, subject.top, explains=True)


def _within_pool(subject: Subject) -> Fault | None:
    gil = subject.observed.gil
    if gil.pool_looks < max(_MIN_LOOKS, gil.looks / 2) or gil.pool_held < _POOL_HELD * gil.pool_looks:
        return None
    on_cpu = subject.share_of(lambda stage, _: stage.cpu_seconds / stage.seconds)
    if on_cpu < _POOL_ON_CPU or not subject.starves or (predictor := subject.predictor) is None:
        return None
    pipeline = predictor.pipeline
    saved = predictor.saved_seconds(replace(pipeline, work=pipeline.work / 2, work_cores=2 * pipeline.work_cores))
    evidence = {"held_share": gil.pool_held / gil.pool_looks, "against": "pool"}
    return Fault("gil-contention", evidence, saved, subject.top, explains=True)


def _against_loader(subject: Subject) -> Fault | None:
    observed = subject.observed
    rivals = count_gil_rivals(observed)
    if (sightings := rivals.total()) < max(_MIN_LOOKS, _RIVAL_SHARE * observed.gil.looks) or not subject.starves:
        return None
    if (predictor := subject.predictor) is None:
        return None
    pipeline = predictor.pipeline
    saved = predictor.saved_seconds(replace(pipeline, work=pipeline.work * min(pipeline.work_cores, 1), work_cores=1))
    evidence = {"held_share": min(sightings / observed.gil.looks, 1), "against": "loader"}
    return Fault("gil-contention", evidence, saved, subject.top, culprit=rivals.most_common(1)[0][0], explains=True)


def gc_pauses(subject: Subject) -> Fault | None:
    """Full collections stop the trainer, or workers that it then waits for, again and again."""
    group = subject.observed.recording
    in_trainer = [ns / 1e9 for part in group.consumers for ns in gc_pauses_in_epochs(part)["nanoseconds"].tolist()]
    in_workers = [ns / 1e9 for worker in group.workers for ns in long_gc_pauses(worker)["nanoseconds"].tolist()]
    # Each process is due one full collection after its imports, or after its fork.
    if len(in_trainer) < _MIN_PAUSES and len(in_workers) < _MIN_PAUSES + len(group.workers):
        return None
    pauses, saved = in_trainer + in_workers, sum(in_trainer)
    making = sum(stage.seconds for stage, _ in subject.making)
    if in_workers and making and subject.waits and (predictor := subject.predictor) is not None:
        work = without_peaks(predictor.pipeline.work, sum(in_workers) / making)
        saved += predictor.saved_seconds(replace(predictor.pipeline, work=work))
    evidence = {
        "pauses": len(pauses),
        "seconds": sum(pauses),
        "longest_seconds": max(pauses),
        "in_workers": len(in_workers),
    }
    # The samples charge a pause to the line that set it off, if that was in the loader.
    stage = subject.top
    in_stage = stage is not None and subject.waits and stage.seconds / 2 <= sum(pauses) <= 1.2 * making
    return Fault("gc-pauses", evidence, saved, stage if in_stage else None, explains=True)
