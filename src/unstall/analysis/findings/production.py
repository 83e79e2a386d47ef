"""Batches take too long to make."""

from __future__ import annotations

from dataclasses import replace

from unstall.analysis.findings.subject import Fault, Subject
from unstall.analysis.result import Stage
from unstall.analysis.stages.totals import DEFAULT_COLLATE
from unstall.analysis.what_if.predictor import without_peaks

_DOMINANT = 0.3
_SURE_GAIN = 1.1  # workers that just keep up show a few percent, which is within the replay's error
_CHEAP_SECONDS, _TRIVIAL_SECONDS = 150e-6, 50e-6
_MANY_ITEMS = 16
_BATCHED_COST = 0.1


def slow_stage(subject: Subject) -> Fault | None:
    """One function of the dataset dominates."""
    stage = subject.largest(lambda _, traits: traits.collating_share < 0.5)
    return _dominant("slow-stage", subject, stage, subject.share_of(lambda other, _: other is stage))


def slow_collate(subject: Subject) -> Fault | None:
    """The collate function, with all that it calls, dominates."""
    stage = subject.largest(lambda _, traits: traits.collating_share >= 0.5)
    return _dominant("slow-collate", subject, stage, subject.share_of(lambda _, traits: traits.collating_share))


def _dominant(code: str, subject: Subject, stage: Stage | None, share: float) -> Fault | None:
    if stage is None or share < _DOMINANT or not subject.starves or (predictor := subject.predictor) is None:
        return None
    faster = predictor.with_stage(stage, 0.5)
    # Workers that would keep up on an idle machine are not to blame; the report's notes name the other programs' load.
    if predictor.pipeline.workers:
        alone, faster_alone = (predictor.speedup(replace(p, other_load=0)) for p in (predictor.pipeline, faster))
        if faster_alone < _SURE_GAIN * alone:
            return None
    evidence = {
        "share": share,
        "seconds_per_batch": stage.seconds / subject.observed.loader.batches,
        "detail": stage.detail,
        "blocked_share": stage.blocked_seconds / stage.seconds,
    }
    return Fault(code, evidence, predictor.saved_seconds(faster), stage)


def per_item_overhead(subject: Subject) -> Fault | None:
    """Each item costs so little that the cost is in handling them one by one."""
    observed, stage = subject.observed, subject.top
    loader = observed.loader
    if not (observed.source.collates and loader.samples and stage and subject.starves):
        return None
    items = loader.samples / loader.batches
    seconds = sum(s.cpu_seconds + s.blocked_seconds for s, _ in subject.making) / loader.samples
    own_collate = subject.share_of(lambda s, traits: traits.collating_share * (s.function != DEFAULT_COLLATE))
    already_batched = str(stage.function).endswith("__getitems__") or own_collate > 0.5
    if items < _MANY_ITEMS or seconds > _CHEAP_SECONDS or already_batched or (predictor := subject.predictor) is None:
        return None
    saved = predictor.saved_seconds(replace(predictor.pipeline, work=predictor.pipeline.work * _BATCHED_COST))
    evidence = {
        "items_per_batch": observed.source.batch_size or round(items),
        "seconds_per_item": seconds,
        "iterable": observed.source.iterable,
    }
    return Fault("per-item-overhead", evidence, saved, stage, explains=seconds < _TRIVIAL_SECONDS)


def slow_outliers(subject: Subject) -> Fault | None:
    """A few batches take many times the usual, and ready ones queue behind them."""
    observed = subject.observed
    if observed.source.in_order is False or not subject.waits or (predictor := subject.predictor) is None:
        return None
    if (found := predictor.slow_batches) is None:
        return None
    pipeline = predictor.pipeline
    saved = predictor.saved_seconds(replace(pipeline, in_order=False)) if pipeline.workers > 1 else None
    without = predictor.saved_seconds(replace(pipeline, work=without_peaks(pipeline.work, found.share)))
    evidence = {
        "slow_batches": len(found.seconds),
        "batches": len(observed.fetch_times),
        "slow_seconds": float(found.seconds.mean()),
        "usual_seconds": found.usual_seconds,
        "overtaking_helps": saved is not None and saved > without / 4,
    }
    saved = saved if evidence["overtaking_helps"] else without
    return Fault("slow-outliers", evidence, saved, found.stage or subject.top, explains=True)
