"""Add up the time of a loader's stacks into its stages, and rank them by how much they hold up the loop."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from unstall.analysis.batches.batch_times import BatchTimes
from unstall.analysis.batches.grouping import LoaderRecording
from unstall.analysis.result import Stage
from unstall.analysis.stages import naming
from unstall.analysis.stages.attribution import StackTimes, StackWeights, attribute_time
from unstall.runfile.codes import TimeKind
from unstall.runfile.events import Frame

# The names of the stages that are no function.
HAND_OFF = "hand-off to the trainer"
BOOKKEEPING = "loader bookkeeping"
START_UP = "worker start-up"
UNSAMPLED = "too short to sample"
NOT_SAMPLED = "not sampled"
DEFAULT_COLLATE = "default_collate"

# Work in the trainer's own thread outranks the workers' only if it takes more than this share of the loop's time.
# Below that, the workers' stages are listed as they are, even when the step hides them all.
_MIN_TRAINER_WORK_SHARE = 0.05
# So much time passes without a single sample only where none are taken, as on a free-threaded Python.
_SURE_TO_BE_SAMPLED_NS = 500_000_000


@dataclass(frozen=True)
class StageTraits:
    """What kind of work a stage does. The shares are parts of its own time."""

    at_start_up: bool
    """Whether it runs while a worker starts, and not for each batch."""
    in_trainer: bool
    """Whether it runs in the trainer although there are workers, or would even if there were."""
    collating_share: float
    """The share spent inside the loader's collate function."""
    opening_share: float
    """The share spent in a library's calls that open or close something."""
    reading_share: float
    """The share spent in a library that reads files or sockets."""
    native_share: float
    """The share spent in its own lines, or in native code that they call."""
    receiving_share: float
    """The share spent on a queue or a pipe, with nobody seen at work behind it."""


@dataclass
class _StageTotal:
    """The running totals of one stage, in nanoseconds."""

    counted: float = 0
    """The part of its time that counts towards its share."""
    cpu: float = 0
    blocked: float = 0
    queued: float = 0
    sampled: int = 0
    """The time that has a stack. The fields below divide it in different ways."""
    in_trainer: int = 0
    by_kind: Counter[naming.WorkKind] = field(default_factory=Counter)
    by_line: Counter[Frame] = field(default_factory=Counter)
    by_detail: Counter[str | None] = field(default_factory=Counter)


_StageTotals = dict[naming.FunctionKey | str, _StageTotal]


def measure_stages(recording: LoaderRecording, times: BatchTimes) -> tuple[tuple[Stage, StageTraits], ...]:
    """Return the stages of the loader's workers and of its consuming thread, merged by function, largest first."""
    in_trainer, in_workers = StackWeights(), StackWeights()
    for consumer in recording.consumers:
        in_trainer.add(consumer.stream, consumer.sources)
    for worker in recording.workers:
        in_workers.add(worker)
    has_workers = bool(recording.workers or recording.source.num_workers)
    if has_workers and not in_workers.total(TimeKind.TOTAL_WALL):
        return ()
    totals: _StageTotals = defaultdict(_StageTotal)
    _add_stacks(totals, attribute_time(in_trainer, awaits_workers=has_workers), 1, awaits_workers=has_workers)

    trainer_ns, hand_off_ns = sum(total.counted for total in totals.values()), in_workers.total(TimeKind.TOTAL_HAND_OFF)
    seconds, wait_seconds = (float(column.sum()) + times.unused_wait for column in (times.cycle, times.wait))
    worker_weight = 1.0
    if has_workers and times.wait_is_known and trainer_ns > _MIN_TRAINER_WORK_SHARE * seconds * 1e9:
        # The loop waits for all of its own thread's work, but for the workers' only as far as the step did not hide it.
        worker_ns = in_workers.total(TimeKind.TOTAL_WALL) + hand_off_ns
        worker_weight = min(max(wait_seconds * 1e9 - trainer_ns, 0) / worker_ns, 1)
    _add_stacks(totals, attribute_time(in_workers, awaits_workers=False), worker_weight, awaits_workers=False)
    totals[HAND_OFF] = _StageTotal(counted=worker_weight * hand_off_ns, cpu=hand_off_ns)

    whole = sum(total.counted for total in totals.values())
    return tuple(
        (_build_stage(key, totals[key], whole), _build_traits(totals[key]))
        for key in sorted(totals, key=lambda key: -totals[key].counted)
        if whole and totals[key].cpu + totals[key].blocked > 0
    )


def _add_stacks(totals: _StageTotals, times: StackTimes, weight: float, *, awaits_workers: bool) -> None:
    """Add each stack's time to its stage. The part `weight` of it counts towards the stage's share."""
    time_by_stack = {
        stack: (times.cpu.get(stack, 0), times.blocked.get(stack, 0), times.queued.get(stack, 0))
        for stack in (*times.cpu, *times.blocked, *times.queued)
    }
    helpers = naming.find_shared_helpers((stack, sum(parts)) for stack, parts in time_by_stack.items())
    for stack, (cpu, blocked, queued) in time_by_stack.items():
        chosen = naming.choose_stage_frame(stack, helpers)
        frame, nanoseconds = chosen.frame, cpu + blocked + queued
        if awaits_workers and (frame is None or naming.is_managing_workers(stack)):
            continue
        if frame is None:
            total = totals[START_UP if naming.is_starting_worker(stack) else BOOKKEEPING]
        else:
            total = totals[naming.function_key(frame)]
            total.by_line[frame] += round(nanoseconds)
            total.by_detail[chosen.detail] += round(nanoseconds)
        total.counted += weight * nanoseconds
        total.cpu += cpu
        total.blocked += blocked
        total.queued += queued
        total.sampled += round(nanoseconds)
        total.by_kind.update(dict.fromkeys(naming.classify_stack(stack, frame), round(nanoseconds)))
        if awaits_workers or naming.is_lazy_read(stack):
            total.in_trainer += round(nanoseconds)
    unsampled = times.unsampled_cpu + times.unsampled_blocked
    total = totals[NOT_SAMPLED if not time_by_stack and unsampled > _SURE_TO_BE_SAMPLED_NS else UNSAMPLED]
    total.counted += weight * unsampled
    total.cpu += times.unsampled_cpu
    total.blocked += times.unsampled_blocked


def _build_traits(total: _StageTotal) -> StageTraits:
    sampled, by_kind = max(total.sampled, 1), total.by_kind
    return StageTraits(
        at_start_up=2 * by_kind["starting"] > sampled,
        in_trainer=2 * total.in_trainer > sampled,
        collating_share=by_kind["collating"] / sampled,
        opening_share=by_kind["opening"] / sampled,
        reading_share=by_kind["reading"] / sampled,
        native_share=by_kind["native"] / sampled,
        receiving_share=by_kind["receiving"] / sampled,
    )


def _build_stage(key: naming.FunctionKey | str, total: _StageTotal, whole: float) -> Stage:
    """Return the stage, placed at the line where it spent most time."""
    frame = max(total.by_line, key=total.by_line.__getitem__, default=None)
    _, function = naming.function_key(frame) if frame else (None, None)
    return Stage(
        name=naming.display_name(frame) if frame else str(key),
        function=function,
        location=f"{frame.short_file}:{frame.line}" if frame else None,
        file=frame.file if frame else None,
        line=frame.line if frame else None,
        detail=max(total.by_detail, key=total.by_detail.__getitem__, default=None),
        share=total.counted / whole,
        seconds=(total.cpu + total.blocked + total.queued) / 1e9,
        cpu_seconds=total.cpu / 1e9,
        blocked_seconds=total.blocked / 1e9,
    )
