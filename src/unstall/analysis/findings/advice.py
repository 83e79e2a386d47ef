"""Add to the measured figures what follows from them: useful throughput, predictions and findings."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from unstall.analysis.batches.grouping import match_across_ranks
from unstall.analysis.findings.diagnosis import diagnose
from unstall.analysis.findings.subject import Subject
from unstall.analysis.loaders.duplicates import estimate_duplicates, with_useful_rates
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import Finding, Loader
from unstall.analysis.what_if.device_limits import limit_findings_to_device, limit_outcomes_to_device
from unstall.analysis.what_if.predictor import to_predictions

# Each loader that is looked into costs some tenths of a second.
_MAX_ADVISED = 8
_MAX_RANKS = 16


@dataclass(frozen=True)
class Advice:
    """`unchecked` has, by reason, the codes whose rules lacked what they need."""

    loaders: list[Loader]
    findings: tuple[Finding, ...]
    unchecked: dict[str, list[str]]


def advise(observed: list[LoaderProfile], beside: list[bool]) -> Advice:
    """`beside` marks the loaders that feed the same steps as an earlier one, so that their seconds count once."""
    seconds: dict[int, float] = defaultdict(float)
    for one, twin in zip(observed, beside, strict=True):
        seconds[one.loader.rank] += 0 if twin else one.loader.seconds
    by_group = {one.recording: one for one in observed}
    loaders = {one.recording: one.loader for one in observed}
    longest = sorted(match_across_ranks(by_group), key=lambda same: -by_group[same[0]].loader.seconds)
    subjects = []
    for same in longest[:_MAX_ADVISED]:
        # The rank that waits most sets the pace for all, so it is asked first, and its predictions stand for all.
        peers = sorted((by_group[group] for group in same), key=lambda one: -_lost_seconds(one.loader))
        # That every rank evaluates on all the data is usual, and harms nothing.
        compared = peers if peers[0].loader.role == "train" else peers[:1]
        copies = None if peers[0].source.is_emulated else estimate_duplicates(compared)
        peers = [replace(one, loader=with_useful_rates(one, copies)) for one in peers]
        asked = [Subject(one, tuple(peers), copies, seconds[one.loader.rank]) for one in peers[:_MAX_RANKS]]
        outcomes = asked[0].predictor.outcomes() if asked[0].predictor else []
        outcomes = list(limit_outcomes_to_device(outcomes, peers[0].loader))
        loaders.update(
            {one.recording: replace(one.loader, what_if=to_predictions(outcomes, one.loader)) for one in peers}
        )
        subjects += asked
    findings, unchecked = diagnose(subjects)
    advised = list(loaders.values())
    return Advice(advised, limit_findings_to_device(findings, advised, seconds), unchecked)


def _lost_seconds(loader: Loader) -> float:
    lost = loader.device.lost_seconds if loader.device else None
    return (loader.wait_seconds or 0) if lost is None else lost
