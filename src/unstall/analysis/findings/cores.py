"""Cores that are misused, fenced off or throttled."""

from __future__ import annotations

from dataclasses import replace
from statistics import median_high

from unstall.analysis.findings.subject import Fault, Subject

_QUEUED_SHARE = 0.15
_THROTTLED = 0.2


def thread_oversubscription(subject: Subject) -> Fault | None:
    """Each worker runs a pool of native threads, and together they are more than the cores."""
    observed = subject.observed
    workers = observed.source.num_workers or 0
    each = 1 + median_high([looks[-1].native_threads or 0 for looks in observed.producer_snapshots] or [0])
    queued = _queued_share(subject)
    if each < 2 or workers * each <= observed.cores or queued < _QUEUED_SHARE or not subject.starves:
        return None
    if (predictor := subject.predictor) is None:
        return None
    # The pools' threads mostly spin while they wait for one another, so one thread does the work in about its own time.
    saved = predictor.saved_seconds(
        replace(predictor.pipeline, work_cores=predictor.pipeline.work_cores / observed.native_thread_factor)
    )
    evidence = {"num_workers": workers, "threads_each": each, "cores": observed.cores, "queued_share": queued}
    return Fault("thread-oversubscription", evidence, saved, subject.top, explains=True)


def workers_pinned(subject: Subject) -> Fault | None:
    """The workers may run on fewer cores than the program was given, and queue for them."""
    observed = subject.observed
    allowed, host = observed.worker_cores, observed.host
    if (
        not 0 < len(allowed) < host.cores / host.ranks
        or not subject.starves
        or (predictor := subject.predictor) is None
    ):
        return None
    if (queued := _queued_share(subject)) < _QUEUED_SHARE:
        return None
    saved = predictor.saved_seconds(replace(predictor.pipeline, cores=(host.quota or host.cores) / host.ranks))
    evidence = {
        "num_workers": observed.source.num_workers,
        "allowed": sorted(allowed),
        "cores": host.cores,
        "queued_share": queued,
    }
    return Fault("workers-pinned", evidence, saved)


def cpu_quota(subject: Subject) -> Fault | None:
    """The control group's CPU quota runs out in many of its periods."""
    host = subject.observed.host
    if (
        host.quota is None
        or (host.throttled or 0) < _THROTTLED
        or not subject.waits
        or (predictor := subject.predictor) is None
    ):
        return None
    saved = predictor.saved_seconds(replace(predictor.pipeline, cores=host.cores / host.ranks))
    return Fault(
        "cpu-quota", {"quota_cores": host.quota, "cores": host.cores, "throttled_share": host.throttled}, saved
    )


def _queued_share(subject: Subject) -> float:
    return subject.share_of(lambda stage, _: 1 - (stage.cpu_seconds + stage.blocked_seconds) / stage.seconds)
