"""Run the rules, and keep the findings that are worth a reader's time."""

from __future__ import annotations

from collections import defaultdict

from unstall.analysis.findings import (
    cores,
    coverage,
    data,
    emulated,
    hand_off,
    interpreter,
    memory,
    production,
    ranks,
    storage,
    wording,
    workers,
)
from unstall.analysis.findings.subject import NOTABLE_SHARE, Fault, Rule, Subject
from unstall.analysis.result import Finding
from unstall.analysis.stages.naming import function_key

RULES: dict[str, Rule] = {
    rule.__name__.replace("_", "-"): rule
    for rule in (
        *(production.slow_stage, production.slow_collate, production.per_item_overhead, production.slow_outliers),
        *(workers.too_few_workers, workers.idle_workers, workers.worker_restart, workers.dataset_copied),
        workers.epoch_boundary_stall,
        *(hand_off.heavy_hand_off, hand_off.many_small_tensors, hand_off.shared_memory_pressure),
        *(interpreter.gil_contention, interpreter.gc_pauses),
        *(cores.thread_oversubscription, cores.workers_pinned, cores.cpu_quota),
        *(storage.storage_latency, storage.reopened_files, storage.read_amplification, storage.page_cache_illusion),
        *(memory.copy_on_write_growth, memory.memory_growth),
        *(data.duplicate_samples, data.duplicate_randomness, data.padding_waste),
        ranks.straggler_rank,
    )
}
# The findings on a stage that say nothing new once another explains it. These two say only that it is slow.
_ONLY_SLOW = ("slow-stage", "slow-collate")
_SYMPTOMS = {
    "reopened-files": ("read-amplification", "storage-latency", "per-item-overhead"),
    "slow-outliers": ("storage-latency",),
    "gil-contention": ("storage-latency", "per-item-overhead"),
    "gc-pauses": ("slow-outliers",),
    "worker-restart": ("slow-outliers", "storage-latency"),
    "epoch-boundary-stall": ("slow-outliers", "storage-latency"),
}
_ENOUGH_SAID = 3  # findings on one stage
_OF_THE_PROCESS = ("memory-growth", "cpu-quota")


def diagnose(subjects: list[Subject]) -> tuple[tuple[Finding, ...], dict[str, list[str]]]:
    """The findings, and by reason the codes that could not be checked.

    A fault that several ranks have is reported once, for the first of the subjects that has it.
    """
    findings: list[Finding] = []
    settled: set[tuple[str, str]] = set()
    unchecked: dict[str, list[str]] = defaultdict(list)
    for subject in subjects:
        asked = emulated.REMEDIES.keys() if subject.observed.source.is_emulated else RULES.keys()
        gaps = [
            (reason, [code for code in codes if code in asked]) for reason, codes in coverage.gaps(subject.observed)
        ]
        gaps = [gap for gap in gaps if gap[1]]
        for reason, codes in gaps:
            unchecked[reason] += [code for code in codes if code not in unchecked[reason]]
        silent = {code for _, codes in gaps for code in codes} | (RULES.keys() - asked)
        keys = {code: (code, "" if code in _OF_THE_PROCESS else subject.observed.source.key) for code in RULES}
        found = (rule(subject) for code, rule in RULES.items() if code not in silent and keys[code] not in settled)
        faults = [f for f in found if f and (f.saved is None or f.saved >= NOTABLE_SHARE * subject.rank_seconds)]
        faults = list(filter(emulated.applies, faults)) if subject.observed.source.is_emulated else faults
        for fault in faults:
            covered = fault.code in _ONLY_SLOW and sum(other.stage is fault.stage for other in faults) > _ENOUGH_SAID
            if not covered and not any(_makes_redundant(other, fault) for other in faults):
                findings.append(_finding(fault, subject))
        settled.update(keys[fault.code] for fault in faults)
    # What can spoil a model or end a run has no price in seconds, and comes first.
    ranked = sorted(findings, key=lambda f: -(float("inf") if f.saved_seconds is None else f.saved_seconds))
    return tuple(ranked), unchecked


def _makes_redundant(other: Fault, fault: Fault) -> bool:
    # The cost of handling single items is spread over all the stages.
    same_stage = other.stage is fault.stage or other.code == "per-item-overhead"
    return other.explains and same_stage and fault.code in (*_ONLY_SLOW, *_SYMPTOMS.get(other.code, ()))


def _finding(fault: Fault, subject: Subject) -> Finding:
    loader, stage = subject.observed.loader, fault.stage
    message, remedy = wording.of(fault, loader, subject.observed.source.library)
    if subject.observed.source.is_emulated:
        remedy = emulated.remedy(fault)
    function, location = (stage.function, stage.location) if stage else (None, loader.location)
    if (frame := fault.culprit) is not None:
        function, location = function_key(frame)[1], f"{frame.short_file}:{frame.line}"
    left = None if fault.saved is None else loader.seconds - fault.saved
    return Finding(
        code=fault.code,
        message=message,
        evidence=dict(fault.evidence),
        remedy=remedy,
        function=function,
        location=location,
        loader=loader.name,
        rank=loader.rank,
        saved_seconds=fault.saved,
        speedup=loader.seconds / left if left and left > 0 else None,
    )
