"""Spread the metered time of producing threads over stacks, in the proportions that the samplers saw."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.stages.naming import FunctionKey, Stack, function_key
from unstall.runfile.codes import TimeKind
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

Shares = dict[Stack, float]

# Samples that explain this much of the blocked time are scaled to all of it.
_EXPLAINED = 0.85
# A few chance samples must not be blown up to cover time that was lost in some other way.
_MAX_SCALE = 2.0
_HICCUP_FACTOR = 3


@dataclass
class StackWeights:
    """The weights of one or more threads that do the same job, in nanoseconds."""

    by_kind: dict[int, Shares] = field(default_factory=lambda: defaultdict(lambda: defaultdict(float)))
    tails: dict[FunctionKey | None, Shares] = field(default_factory=lambda: defaultdict(lambda: defaultdict(float)))

    def add(self, stream: Stream, sources: Collection[int] | None = None) -> None:
        """Take in a stream's weights: those of `sources`, or all."""
        rows = stream.weights
        if sources is not None:
            rows = rows[np.isin(rows["source"], list(sources))]
        keys = (rows["landing"].astype(np.uint64) << 24 | rows["stack"] & 0xFFFFFF) << 8 | rows["kind"]
        _, first, index = np.unique(keys, return_index=True, return_inverse=True)
        sums = np.bincount(index, _without_hiccups(rows))
        for row, nanoseconds in zip(rows[first][["kind", "stack", "landing"]].tolist(), sums.tolist(), strict=True):
            kind, stack, landing = row[0], stream.stacks.get(row[1], ()), stream.stacks.get(row[2], ())
            if nanoseconds > 0:
                shares = self.tails[_leaf(landing)] if kind == TimeKind.TRACED_TAIL else self.by_kind[kind]
                shares[stack] += nanoseconds

    def total(self, kind: int) -> float:
        """The sum of one kind of weight."""
        return sum(self.by_kind[kind].values())


@dataclass(frozen=True)
class StackTimes:
    """Nanoseconds by stack. Time in the run queue is in `queued`; `unsampled` has no stack."""

    cpu: Shares
    blocked: Shares
    queued: Shares
    unsampled_cpu: float
    unsampled_blocked: float


def attribute_time(evidence: StackWeights, *, awaits_workers: bool) -> StackTimes:
    """If the thread `awaits_workers`, blocked time that no sample explains was spent on them, and is left out."""
    cpu_total, queued_total = evidence.total(TimeKind.TOTAL_CPU), evidence.total(TimeKind.TOTAL_QUEUED)
    blocked_total = max(evidence.total(TimeKind.TOTAL_WALL) - cpu_total - queued_total, 0)
    on_cpu = _move_tails(evidence)
    helper_cpu, helper_blocked = _in_helpers(evidence)
    blocked = _sum(evidence.by_kind[TimeKind.BLOCKED], helper_blocked)
    sampled = sum(blocked.values()) + sum(helper_cpu.values())
    unseen = {} if awaits_workers or sampled >= _EXPLAINED * blocked_total else _unseen(evidence, blocked_total)
    unseen = _spread(min(sum(unseen.values()), blocked_total - sampled), unseen)
    left = blocked_total - sum(unseen.values())
    scale = min(left / sampled, 1 if awaits_workers else _MAX_SCALE) if sampled else 0
    rest = 0 if awaits_workers else max(left - scale * sampled, 0)
    # With nothing else to go by, the rest is taken as waits for the GIL, which fall where the thread runs.
    fallback = on_cpu or blocked
    blocked = _spread(scale * sum(blocked.values()), blocked)
    waking = min(evidence.total(TimeKind.TOTAL_WAKING), queued_total) if blocked else 0
    return StackTimes(
        cpu=_sum(_spread(cpu_total, on_cpu), _spread(scale * sum(helper_cpu.values()), helper_cpu)),
        blocked=_sum(blocked, unseen, _spread(rest, fallback)),
        queued=_sum(_spread(queued_total - waking, on_cpu or blocked), _spread(waking, blocked)),
        unsampled_cpu=0 if on_cpu or awaits_workers else cpu_total,
        unsampled_blocked=0 if fallback else rest,
    )


def _without_hiccups(rows: RowArray) -> RowArray:
    """The nanoseconds. Traces are so few that one stall of the machine within one would set their proportions."""
    nanoseconds: RowArray = rows["nanoseconds"].astype(float)
    traced = np.flatnonzero(rows["kind"] == TimeKind.TRACED_BLOCKED)
    for stack in np.unique(rows["stack"][traced]):
        same = traced[rows["stack"][traced] == stack]
        usual = np.sort(nanoseconds[same])[(len(same) - 1) // 2]
        nanoseconds[same] = np.minimum(nanoseconds[same], _HICCUP_FACTOR * usual)
    return nanoseconds


def _leaf(stack: Stack) -> FunctionKey | None:
    return function_key(stack[-1]) if stack else None


def _sum(*parts: Shares) -> Shares:
    return {stack: sum(part.get(stack, 0) for part in parts) for some in parts for stack in some}


def _spread(total: float, shares: Shares) -> Shares:
    whole = sum(shares.values())
    return {stack: total * weight / whole for stack, weight in shares.items()} if whole and total else {}


def _move_tails(evidence: StackWeights) -> Shares:
    """Give back to a function the CPU samples that landed in its caller, by the proportions of the trace."""
    own: dict[FunctionKey | None, float] = defaultdict(float)
    for stack, nanoseconds in evidence.by_kind[TimeKind.TRACED_OWN].items():
        own[_leaf(stack)] += nanoseconds
    moved: Shares = defaultdict(float)
    for stack, weight in evidence.by_kind[TimeKind.CPU].items():
        tails = evidence.tails.get(_leaf(stack), {})
        whole = own[_leaf(stack)] + sum(tails.values())
        moved[stack] += weight * own[_leaf(stack)] / whole if tails else weight
        for origin, nanoseconds in tails.items():
            moved[origin] += weight * nanoseconds / whole
    return moved


def _in_helpers(evidence: StackWeights) -> tuple[Shares, Shares]:
    """The waits for other threads, moved to where those ran and to where they were blocked."""
    cpu, blocked = evidence.total(TimeKind.HELPER_CPU), evidence.total(TimeKind.HELPER_BLOCKED)
    if not cpu + blocked:
        return {}, evidence.by_kind[TimeKind.HELPER_WAIT]
    scale = evidence.total(TimeKind.HELPER_WAIT) / (cpu + blocked)
    return (
        _spread(scale * cpu, evidence.by_kind[TimeKind.HELPER_CPU]),
        _spread(scale * blocked, evidence.by_kind[TimeKind.HELPER_BLOCKED]),
    )


def _unseen(evidence: StackWeights, blocked_total: float) -> Shares:
    """Where the trace found more blocking than the watcher thread did: calls that block with the GIL held."""
    seen: dict[FunctionKey | None, float] = defaultdict(float)
    for stack, weight in evidence.by_kind[TimeKind.BLOCKED].items():
        seen[_leaf(stack)] += weight
    unseen = {}
    waits = {_leaf(stack) for stack in evidence.by_kind[TimeKind.HELPER_WAIT]}
    for stack, expected in _spread(blocked_total, evidence.by_kind[TimeKind.TRACED_BLOCKED]).items():
        if _leaf(stack) in waits:
            continue
        explained = min(seen[_leaf(stack)], expected)
        seen[_leaf(stack)] -= explained
        if expected > explained:
            unseen[stack] = expected - explained
    return unseen
