"""Hold what is worked out from the host's waits to what the GPU really lost.

While the host waits, the device may work through its queue. No change to a loader wins that part of the wait back.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from unstall.analysis import verdicts
from unstall.analysis.batches.batch_times import BatchTimes
from unstall.analysis.result import Finding, Loader
from unstall.analysis.verdicts import NOTABLE_SHARE
from unstall.analysis.what_if.predictor import Outcome

# These cost time in the step, or spoil its work, so the wait is no bound on them.
_BEYOND_THE_WAIT = ("duplicate-samples", "padding-waste", "gil-contention", "gc-pauses", "cpu-quota")
# Nothing is queued before the first batch, so the device loses all of that wait, and this one shortens it.
_OF_THE_START = "dataset-copied"


def recoverable_seconds(loader: Loader) -> float | None:
    """The seconds that a perfect loader would save, at the steady state's rate. None where only the host was timed."""
    if loader.device is None or loader.device.lost_seconds is None:
        return None
    return (verdicts.lost_fraction(loader.steady, loader.device) or 0) * loader.seconds


def _speedup(loader: Loader, saved: float) -> float:
    return loader.seconds / (loader.seconds - saved) if saved < loader.seconds else float("inf")


def limit_outcomes_to_device(outcomes: list[Outcome], loader: Loader) -> Iterator[Outcome]:
    """The predictions, with no gain beyond the device's own pace. Only an interval may hope for a quicker start."""
    if (most := recoverable_seconds(loader)) is None:
        yield from outcomes
        return
    ceiling, at_best = _speedup(loader, most), _speedup(loader, most + (loader.first_batch_seconds or 0))
    gap = abs((verdicts.lost_fraction(loader.steady) or 0) * loader.seconds - most)
    for outcome in outcomes:
        if "accelerator_speedup" not in outcome.change:
            speedup, high = min(outcome.speedup, ceiling), min(outcome.high, at_best)
            yield outcome._replace(speedup=speedup, low=outcome.low * speedup / outcome.speedup, high=high)
        elif gap < NOTABLE_SHARE * loader.seconds:  # or else the host's step, which it halves, is not the device's
            yield outcome


def limit_findings_to_device(
    findings: tuple[Finding, ...], loaders: list[Loader], seconds: dict[int, float]
) -> tuple[Finding, ...]:
    """Without those whose wait costs the device too little. `seconds` is the time in all of each rank's loaders."""
    kept = []
    for finding in findings:
        named = [loader for loader in loaders if (loader.name, loader.rank) == (finding.loader, finding.rank)]
        saved, speedup = finding.saved_seconds, finding.speedup
        if saved is not None and finding.code not in _BEYOND_THE_WAIT:
            # Loaders may share a name; the finding's speed-up tells how long its own ran.
            whole = saved * speedup / (speedup - 1) if speedup and speedup > 1 else saved
            loader = min(named, key=lambda loader: abs(loader.seconds - whole))
            if (most := recoverable_seconds(loader)) is not None and finding.code == _OF_THE_START:
                most += loader.first_batch_seconds or 0
            if most is not None and most < min(saved, loader.seconds):
                if most < NOTABLE_SHARE * seconds[finding.rank]:
                    continue
                finding = replace(finding, saved_seconds=most, speedup=_speedup(loader, most))
        kept.append(finding)
    return tuple(sorted(kept, key=lambda f: -(float("inf") if f.saved_seconds is None else f.saved_seconds)))


def limit_peer_waits(timelines: list[BatchTimes], loaders: list[Loader]) -> list[BatchTimes]:
    """Of one loader on each rank. A rank is held up by the others only as far as one of their devices lost more."""
    losses = [lost for loader in loaders if loader.device and (lost := loader.device.lost_seconds) is not None]
    if len(losses) < len(loaders):
        return timelines
    found = []
    for timeline, loader, lost in zip(timelines, loaders, losses, strict=True):
        waited, owed = loader.steady.peer_wait_seconds if loader.steady else None, max(losses) - lost
        if timeline.peer_wait is not None and waited and waited > owed:
            timeline = replace(timeline, peer_wait=timeline.peer_wait * (owed / waited))
        found.append(timeline)
    return found
