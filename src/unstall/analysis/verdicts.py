"""Decide whether training waits for data."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unstall.analysis.result import DeviceTimes, Loader, Span, Verdict
from unstall.analysis.system.ranks import format_ranks
from unstall.runfile.events import ROLES, Role
from unstall.runfile.run import Run

MIN_BATCHES = 8
NOTABLE_SHARE = 0.05
INPUT_BOUND_FRACTION = 0.1
# Taking a ready batch from a worker costs about 2 ms, and twice that on a busy machine. Beside a short step that
# alone would pass the limit, so it is allowed for, up to a point.
ORDINARY_RECEIVE_SECONDS = 0.004
_ALWAYS_INPUT_BOUND = 0.25
_SEVERAL = 3

_USE_WATCH = "unstall.watch(...)"


@dataclass(frozen=True)
class RunVerdict:
    """The verdict on a whole run. The figures are those of the steady state on the rank that waits most."""

    verdict: Verdict
    reason: str
    wait_fraction: float | None = None


def judge_loader(batches: int, steady: Span | None, device: DeviceTimes | None, num_workers: int | None) -> Verdict:
    """The verdict on one loader."""
    if batches < MIN_BATCHES or steady is None or (fraction := lost_fraction(steady, device)) is None:
        return "inconclusive"
    return _judge(fraction, _ordinary_wait(steady, num_workers) / steady.seconds)


def lost_fraction(span: Span | None, device: DeviceTimes | None = None) -> float | None:
    """The part of the time spent waiting for this rank's loader, or in collectives for another's."""
    if span is None or span.wait_fraction is None:
        return None
    return min((_own_wait(span, device) + (span.peer_wait_seconds or 0)) / span.seconds, 1)


def _own_wait(steady: Span, device: DeviceTimes | None) -> float:
    """The device's where that was measured: it may work through its queue while the host waits."""
    return (steady.wait_seconds or 0) if device is None or device.lost_seconds is None else device.lost_seconds


def _ordinary_wait(steady: Span, num_workers: int | None) -> float:
    return ORDINARY_RECEIVE_SECONDS * steady.batches if num_workers else 0


def _judge(fraction: float, ordinary: float) -> Verdict:
    return "input-bound" if fraction >= min(INPUT_BOUND_FRACTION + ordinary, _ALWAYS_INPUT_BOUND) else "compute-bound"


def max_speedup(wait_fraction: float | None) -> float | None:
    """How much faster the loop would be if it never waited."""
    return None if wait_fraction is None or wait_fraction >= 1 else 1 / (1 - wait_fraction)


def judge_run(run: Run, loaders: list[Loader], beside: list[bool]) -> RunVerdict:
    """`beside` marks the loaders that feed the same steps as an earlier one, so that their seconds count once."""
    if not loaders:
        return RunVerdict("inconclusive", _why_no_loader(run))
    role = next(role for role in ROLES if any(loader.role == role for loader in loaders))
    judged = [(loader, twin) for loader, twin in zip(loaders, beside, strict=True) if loader.role == role]
    waits: dict[int, float] = defaultdict(float)
    for_peers: dict[int, float] = defaultdict(float)
    ordinary: dict[int, float] = defaultdict(float)
    seconds: dict[int, float] = defaultdict(float)
    counted = [(loader, twin) for loader, twin in judged if loader.verdict != "inconclusive"]
    for loader, twin in counted + _short_loaders(list(zip(loaders, beside, strict=True)), role):
        span = loader.steady or loader
        waits[loader.rank] += _own_wait(span, loader.device)
        for_peers[loader.rank] += span.peer_wait_seconds or 0
        ordinary[loader.rank] += _ordinary_wait(span, loader.num_workers)
        seconds[loader.rank] += 0 if twin and seconds[loader.rank] else span.seconds
    if not waits:
        return RunVerdict("inconclusive", _why_undecided(judged[0][0]))
    rank = _leading_rank(loaders)
    fraction = min((waits[rank] + for_peers[rank]) / seconds[rank], 1.0)
    who = {"train": "Training", "eval": "Evaluation", "unknown": "The loop"}[role]
    if any(one.rank == rank and one.device and one.device.lost_seconds is not None for one, _ in judged):
        who = "The GPU"
    where = f" on rank {rank}" if len(waits) > 1 else ""
    share = f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"
    reason = f"{who}{where} waits for data {share} of the time, once warmed up."
    if left_out := sorted({loader.rank for loader in loaders} - waits.keys()):
        reason += f" That leaves out {format_ranks(left_out)}, with too few measured batches."
    return RunVerdict(_judge(fraction, ordinary[rank] / seconds[rank]), reason, fraction)


def leading_loader(loaders: Sequence[Loader]) -> Loader | None:
    """Return the loader that the report is about: the first in the judged role, on the rank that the verdict names.

    Pass `report.loaders`, or any loaders in the report's order. There is none only if there are no loaders.
    """
    return min(loaders, key=leading_first(loaders), default=None)


def leading_first(loaders: Sequence[Loader]) -> Callable[[Loader], tuple[int, bool, float]]:
    """Return a sort key that orders loaders by role, then puts the verdict's rank first, then the longest waits."""
    role, rank = (_judged_role(loaders), _leading_rank(loaders)) if loaders else (None, None)

    def key(loader: Loader) -> tuple[int, bool, float]:
        is_leading = (loader.role, loader.rank) == (role, rank)
        wait = _rank_wait(loader)
        return ROLES.index(loader.role), not is_leading, 0 if is_leading else -wait.wait_seconds / (wait.seconds or 1)

    return key


def _judged_role(loaders: Sequence[Loader]) -> Role:
    return min((loader.role for loader in loaders), key=ROLES.index)


def _leading_rank(loaders: Sequence[Loader]) -> int:
    role = _judged_role(loaders)
    judged = [loader for loader in loaders if loader.role == role]
    counted = [loader for loader in judged if loader.verdict != "inconclusive"]
    counted += [loader for loader, _ in _short_loaders([(loader, False) for loader in loaders], role)]
    return most_waiting_rank(map(_rank_wait, counted or judged))


class RankWait(NamedTuple):
    """How long a rank waited for one of its own loaders, out of how many seconds."""

    rank: int
    wait_seconds: float
    seconds: float


def most_waiting_rank(waits: Iterable[RankWait]) -> int:
    """Return the rank that spends the largest part of its time waiting for its own loaders. It holds up the others."""
    waited: dict[int, float] = defaultdict(float)
    seconds: dict[int, float] = defaultdict(float)
    for wait in waits:
        waited[wait.rank] += wait.wait_seconds
        seconds[wait.rank] += wait.seconds
    return max(waited, key=lambda rank: waited[rank] / (seconds[rank] or 1))


def _rank_wait(loader: Loader) -> RankWait:
    span = loader.steady or loader
    return RankWait(loader.rank, _own_wait(span, loader.device), span.seconds)


def _short_loaders(loaders: list[tuple[Loader, bool]], role: Role) -> list[tuple[Loader, bool]]:
    """Return those too short for verdicts of their own, on ranks where several of them gave most of the batches."""
    short: dict[int, list[tuple[Loader, bool]]] = defaultdict(list)
    in_others: Counter[int] = Counter()
    for loader, twin in loaders:
        if loader.role == role and loader.batches >= MIN_BATCHES:
            in_others[loader.rank] += loader.batches
        elif loader.role in (role, "unknown") and 0 < loader.batches < MIN_BATCHES:
            short[loader.rank] += [(loader, twin)] if (loader.steady or loader).wait_fraction is not None else []
    return [
        pair
        for rank, pairs in short.items()
        if len(pairs) >= _SEVERAL and sum(loader.batches for loader, _ in pairs) >= max(MIN_BATCHES, in_others[rank])
        for pair in pairs
    ]


def _why_no_loader(run: Run) -> str:
    if any(stream.end is not None and stream.end.recording_failed for stream in run.streams):
        return "Recording failed before any batch was written. Mend the cause that the warning gave, and run again."
    if run.emulation is not None:
        return "This workload only saves and loads checkpoints."
    if not run.attached:
        return (
            "No Python process reported in. That happens with python -I, -E or -S, with Python before 3.10, and when "
            "a launcher or container replaces PYTHONPATH. Start unstall inside it, or use unstall.record() in the code."
        )
    if run.manifest.sources and any(stream.end is None for stream in run.streams):
        return (
            f"No loader was seen, and no call of {' or '.join(run.manifest.sources)} is on record. A process that is "
            "killed or still running has not written its last second. If it ran for longer, check the name."
        )
    if run.manifest.sources:
        return (
            f"No loader was seen, and {' and '.join(run.manifest.sources)} was not called. --source takes a function "
            f"or method at the top level of a module. Check the name, or wrap the iterator in {_USE_WATCH}."
        )
    return (
        "No loader was seen. If batches come from no library that unstall knows, name the function that returns them "
        f"with --source FUNC, or wrap the iterator in {_USE_WATCH}."
    )


def _why_undecided(loader: Loader) -> str:
    if loader.batches < MIN_BATCHES:
        seen = "1 batch was" if loader.batches == 1 else f"{loader.batches} batches were"
        return f"Only {seen} seen, too few to tell. Run for at least {MIN_BATCHES} batches, and better 50."
    if loader.background_seconds is None:
        return (
            "The loop's wait could not be seen: each batch is a future or a lazy view, or is awaited under an event "
            "loop other than asyncio's. Name the function that gives the trainer its finished batch with --source FUNC."
        )
    return (
        "A background thread reads the loader, and the trainer's own wait could not be seen. Wrap what the "
        f"training loop iterates over in {_USE_WATCH}, or name the function that it calls with --source FUNC."
    )
