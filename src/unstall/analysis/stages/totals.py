"""A loader's stages, largest first."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from unstall.analysis.batches.batch_times import BatchTimes
from unstall.analysis.batches.grouping import LoaderRecording
from unstall.analysis.result import Stage
from unstall.analysis.stages import naming
from unstall.analysis.stages.attribution import StackTimes, StackWeights, attribute_time
from unstall.analysis.stages.naming import (
    FunctionKey,
    choose_stage_frame,
    classify_stack,
    find_shared_helpers,
    function_key,
)
from unstall.runfile.codes import TimeKind
from unstall.runfile.events import Frame

HAND_OFF = "hand-off to the trainer"
BOOKKEEPING = "loader bookkeeping"
START_UP = "worker start-up"
DEFAULT_COLLATE = "default_collate"
UNSAMPLED = "too short to sample"
NOT_SAMPLED = "not sampled"

_SERIAL_SHARE = 0.05
_SURE_TO_BE_SAMPLED_NS = 500_000_000


@dataclass(frozen=True)
class StageTraits:
    """What kind of work a stage does. The figures are parts of its time."""

    at_start_up: bool
    """It runs while a worker starts, and not for each batch."""
    in_trainer: bool
    """It runs in the trainer, although there are workers, or would even if there were."""
    collating_share: float
    opening_share: float
    """In a library's calls that open or close something."""
    reading_share: float
    """In a library that reads files or sockets."""
    native_share: float
    """In its own lines, or in native code that they call."""
    receiving_share: float
    """On a queue or a pipe, with nobody seen at work behind it."""


@dataclass
class _Tally:
    """One stage, in nanoseconds. `blame` is the part of its time that counts towards its share."""

    blame: float = 0
    cpu: float = 0
    blocked: float = 0
    queued: float = 0
    lines: Counter[Frame] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)
    details: Counter[str | None] = field(default_factory=Counter)


_Tallies = dict[FunctionKey | str, _Tally]


def measure_stages(group: LoaderRecording, timeline: BatchTimes) -> tuple[tuple[Stage, StageTraits], ...]:
    """The stages of the loader's workers and of its consuming thread, merged by function."""
    seconds, wait_seconds = (float(times.sum()) + timeline.unused_wait for times in (timeline.cycle, timeline.wait))
    serial, parallel = StackWeights(), StackWeights()
    for part in group.consumers:
        serial.add(part.stream, part.sources)
    for worker in group.workers:
        parallel.add(worker)
    has_workers = bool(group.workers or group.source.num_workers)
    if has_workers and not parallel.total(TimeKind.TOTAL_WALL):
        return ()
    tallies: _Tallies = defaultdict(_Tally)
    _add(tallies, attribute_time(serial, awaits_workers=has_workers), 1, awaits_workers=has_workers)
    serial_ns = sum(tally.blame for tally in tallies.values())
    hand_off = parallel.total(TimeKind.TOTAL_HAND_OFF)
    weight = 1.0
    if has_workers and timeline.wait_is_known and serial_ns > _SERIAL_SHARE * seconds * 1e9:
        # The loop waits for all of its own thread's work, but for the workers' only as far as the step did not hide it.
        weight = min(max(wait_seconds * 1e9 - serial_ns, 0) / (parallel.total(TimeKind.TOTAL_WALL) + hand_off), 1)
    _add(tallies, attribute_time(parallel, awaits_workers=False), weight, awaits_workers=False)
    tallies[HAND_OFF] = _Tally(blame=weight * hand_off, cpu=hand_off)
    whole = sum(tally.blame for tally in tallies.values())
    ranked = sorted(tallies.items(), key=lambda item: -item[1].blame)
    return tuple((_stage(key, t, whole), _traits(t)) for key, t in ranked if whole and t.cpu + t.blocked > 0)


def _add(tallies: _Tallies, times: StackTimes, weight: float, *, awaits_workers: bool) -> None:
    stacks = {
        stack: (times.cpu.get(stack, 0), times.blocked.get(stack, 0), times.queued.get(stack, 0))
        for stack in (*times.cpu, *times.blocked, *times.queued)
    }
    helpers = find_shared_helpers((stack, sum(parts)) for stack, parts in stacks.items())
    for stack, (cpu, blocked, queued) in stacks.items():
        choice = choose_stage_frame(stack, helpers)
        frame = choice.frame
        if awaits_workers and (frame is None or naming.deals_with_workers(stack)):
            continue
        tally = tallies[function_key(frame) if frame else START_UP if naming.starts_worker(stack) else BOOKKEEPING]
        total = cpu + blocked + queued
        tally.blame += weight * total
        tally.cpu, tally.blocked, tally.queued = tally.cpu + cpu, tally.blocked + blocked, tally.queued + queued
        kinds = ["all", *classify_stack(stack, frame), *["serial"] * (awaits_workers or naming.is_lazy_read(stack))]
        tally.kinds.update(dict.fromkeys(kinds, round(total)))
        if frame is not None:
            tally.lines[frame] += round(total)
            tally.details[choice.detail] += round(total)
    unsampled = times.unsampled_cpu + times.unsampled_blocked
    # So much time passes without a single sample only where none are taken, as on a free-threaded Python.
    tally = tallies[NOT_SAMPLED if not stacks and unsampled > _SURE_TO_BE_SAMPLED_NS else UNSAMPLED]
    tally.blame += weight * unsampled
    tally.cpu, tally.blocked = tally.cpu + times.unsampled_cpu, tally.blocked + times.unsampled_blocked


def _traits(tally: _Tally) -> StageTraits:
    share = {kind: time / max(tally.kinds["all"], 1) for kind, time in tally.kinds.items()}.get
    parts = {f"{kind}_share": share(kind, 0) for kind in ("collating", "opening", "reading", "native", "receiving")}
    return StageTraits(at_start_up=share("starting", 0) > 0.5, in_trainer=share("serial", 0) > 0.5, **parts)


def _stage(key: FunctionKey | str, tally: _Tally, whole: float) -> Stage:
    frame = tally.lines.most_common(1)[0][0] if tally.lines else None
    return Stage(
        name=naming.display_name(frame) if frame else str(key),
        function=key[1] if frame else None,
        location=f"{frame.short_file}:{frame.line}" if frame else None,
        file=frame.file if frame else None,
        line=frame.line if frame else None,
        detail=tally.details.most_common(1)[0][0] if frame else None,
        share=tally.blame / whole,
        seconds=(tally.cpu + tally.blocked + tally.queued) / 1e9,
        cpu_seconds=tally.cpu / 1e9,
        blocked_seconds=tally.blocked / 1e9,
    )
