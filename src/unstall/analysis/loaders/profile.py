"""How long each batch took to make, and apart from that, what it cost to get workers going."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstall.analysis.batches.batch_times import BatchTimes
from unstall.analysis.batches.grouping import LoaderRecording
from unstall.analysis.result import Loader, Stage
from unstall.analysis.stages.totals import StageTraits
from unstall.analysis.system.attempts import split_attempts
from unstall.analysis.system.ranks import stated_world_size
from unstall.analysis.system.resources import Host
from unstall.analysis.verdicts import ORDINARY_RECEIVE_SECONDS
from unstall.runfile.codes import CallKind, TimeKind
from unstall.runfile.events import BatchSnapshot, BatchSource, BatchStructure, GilCounts
from unstall.runfile.run import Run

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray


class WorkerStartup(NamedTuple):
    """Typical seconds, over all the epochs."""

    worker_count: int
    """How many workers."""
    launch_seconds: float
    """In the trainer, for each worker."""
    start_up_seconds: float
    """Then in all the workers at once, until they make batches at their usual speed."""
    refill_seconds: float
    """What a stream's first batch takes over the usual one. It is paid in every epoch, also by persistent workers."""


def split_making(group: LoaderRecording, work: RowArray, epoch_times: RowArray) -> tuple[RowArray, WorkerStartup]:
    """`work` are the workers' rows in order. What their first batches take over the usual goes to the starts."""
    if not len(work):
        starts, ends = group.call_times(CallKind.BATCH)
        return np.maximum(ends - starts, 0) / 1e9, _starts(group, 0)
    seconds: RowArray = np.maximum(work["collated"] - work["start"], 0) / 1e9
    firsts = np.searchsorted(work["start"], _first_starts(group, epoch_times))
    usual = float(np.median(seconds))
    excess = max(float(np.sort(seconds[firsts])[(len(firsts) - 1) // 2]) - usual, 0)
    seconds[firsts] = np.maximum(seconds[firsts] - excess, np.minimum(seconds[firsts], usual))
    return seconds, _starts(group, excess)


def _first_starts(group: LoaderRecording, epoch_times: RowArray) -> RowArray:
    """When each worker's first batch began; for a stream, its first of each epoch."""
    found = []
    for worker in group.workers:
        starts = worker.work["start"]
        epochs = np.searchsorted(epoch_times, starts, "right")
        found.append(starts[np.diff(epochs, prepend=-1) != 0] if group.source.iterable else starts[:1])
    return np.concatenate(found)


def _starts(group: LoaderRecording, first_excess: float) -> WorkerStartup:
    opening, opened = map(np.sort, group.call_times(CallKind.OPENED))
    began = np.array([worker.work["start"][0] for worker in group.workers if len(worker.work)], np.int64)
    # The first indices are handed out just before `iter()` returns, so a worker may begin a little earlier.
    epoch = np.searchsorted(opening, began) - 1
    delays = began[epoch >= 0] - opened[epoch[epoch >= 0]]
    delay = max(float(np.median(delays)), 0) / 1e9 if len(delays) else 0
    launches = [launch.end - launch.start for launch in group.launches]
    launch = sum(launches) / len(launches) / 1e9 if launches else 0
    if group.source.iterable:
        return WorkerStartup(len(launches), launch, delay, first_excess)
    return WorkerStartup(len(launches), launch, delay + first_excess, 0)


if TYPE_CHECKING:
    from unstall.analysis.batches.batch_times import Intervals
    from unstall.runfile.run import RowArray

_ALL_TIMED = 0.9
_NATIVE_LIBRARIES = ("tensorflow",)


@dataclass(frozen=True)
class ReopenedFiles:
    """What `--io` saw of files that were opened more often than once by each worker in each epoch."""

    name: str
    """Of the one that was opened most."""
    files: int
    times: int
    seconds: float
    """In the calls that opened them."""
    open_seconds: float
    """From each opening to the last call before the next."""


@dataclass(frozen=True, eq=False)
class LoaderProfile:
    """One loader on one rank."""

    recording: LoaderRecording
    loader: Loader
    batch_times: BatchTimes
    stages: tuple[tuple[Stage, StageTraits], ...]
    host: Host
    reopenings: Mapping[tuple[str, str | None], ReopenedFiles] = field(default_factory=dict)
    """By the name and line of the stage that opened them."""

    @property
    def source(self) -> BatchSource:
        """Its settings."""
        return self.recording.source

    def seconds_in(self, kind: int) -> float:
        """The time in one kind of call."""
        starts, ends = self.recording.call_times(kind)
        return float(np.maximum(ends - starts, 0).sum()) / 1e9

    @cached_property
    def worker_batches(self) -> RowArray:
        """The batches that were timed in workers, in the order in which they began."""
        rows = np.concatenate(
            [self.recording.consumers[0].stream.work[:0], *(worker.work for worker in self.recording.workers)]
        )
        return rows[np.argsort(rows["start"], kind="stable")]

    @cached_property
    def fetch_times(self) -> RowArray:
        """The seconds that each batch took to make. A worker's first takes the usual time here; see `starts`."""
        seconds = self._making[0]
        ahead = self.source.batches_ahead * self.loader.epoch_count
        one_each = _ALL_TIMED * self.loader.batches <= len(seconds) <= self.loader.batches + ahead
        if seconds.any() and not one_each:
            # Only the slower ones were timed, or the loop takes other batches than the workers make.
            total = sum(stage.seconds for stage, traits in self.stages if stage.function and not traits.at_start_up)
            return seconds * (total / max(self.loader.batches, 1) / float(seconds.mean()))
        return seconds

    @property
    def worker_startup(self) -> WorkerStartup:
        """What starting the workers cost."""
        return self._making[1]

    @cached_property
    def batches_by_worker(self) -> list[int]:
        """How many timed batches each made."""
        counts = [0] * max(self.source.num_workers or 0, 1)
        for worker in self.recording.workers:
            counts[(worker.process.worker or 0) % len(counts)] += len(worker.work)
        return counts

    @property
    def busy_workers(self) -> int:
        """How many workers would make a stream's batches if each made as many as the busiest."""
        counts = self.batches_by_worker
        if not self.source.iterable or not any(counts):
            return len(counts)
        # Half a worker's share is enough to round down, but a batch more or less is not.
        return math.ceil(sum(counts) / max(max(counts) - 1, 1) - 0.5)

    @cached_property
    def cores(self) -> float:
        """Those that this rank's workers may really use."""
        limits = [self.host.cores / self.host.ranks, (self.host.quota or self.host.cores) / self.host.ranks]
        return min(*limits, len(self.worker_cores) or self.host.cores)

    @cached_property
    def worker_cores(self) -> frozenset[int]:
        """Those that some worker was allowed on; none if that is not known."""
        return frozenset(core for worker in self.recording.workers if worker.setup for core in worker.setup.cores or ())

    @cached_property
    def trainer_snapshots(self) -> list[list[BatchSnapshot]]:
        """Those of each process that took the loader's batches."""
        return [[x for x in part.stream.snapshots if x.source in part.sources] for part in self.recording.consumers]

    @cached_property
    def producer_snapshots(self) -> list[list[BatchSnapshot]]:
        """Those of each process that made the batches."""
        series = [list(worker.snapshots) for worker in self.recording.workers] or self.trainer_snapshots
        return [looks for looks in series if looks]

    @cached_property
    def last_snapshots(self) -> list[BatchSnapshot]:
        """Those with the final totals: of each process, and of each time that the loader was rebuilt."""
        return [look for looks in self.producer_snapshots for look in {look.source: look for look in looks}.values()]

    @cached_property
    def trainer_snapshot_pairs(self) -> list[tuple[BatchSnapshot, BatchSnapshot]]:
        """Pairs of successive looks within one epoch."""
        pairs = (pair for looks in self.trainer_snapshots for pair in pairwise(looks))
        return [(a, b) for a, b in pairs if a.source == b.source and self.epoch_at(a.time) == self.epoch_at(b.time)]

    def epoch_at(self, time: int) -> int:
        """The epoch that was running, counted from 0."""
        return max(int(np.searchsorted(self._epoch_times, time, "right")) - 1, 0)

    @cached_property
    def sampled_batches(self) -> list[BatchStructure]:
        """Those that were looked at."""
        return [look.batch for looks in self.producer_snapshots for look in looks if look.batch]

    @cached_property
    def median_batch(self) -> BatchStructure | None:
        """The one of median size."""
        return (
            sorted(self.sampled_batches, key=lambda batch: batch.bytes)[len(self.sampled_batches) // 2]
            if self.sampled_batches
            else None
        )

    @cached_property
    def gil(self) -> GilCounts:
        """Summed over the processes that made the batches."""
        return GilCounts(*map(sum, zip(*(astuple(look.gil) for look in self.last_snapshots), strict=True)))

    @property
    def has_thread_pool(self) -> bool:
        """Whether several threads work on its batches at once."""
        return 2 * self.gil.pool_looks > self.gil.looks or any((node.threads or 0) > 1 for node in self.loader.graph)

    @cached_property
    def native_thread_factor(self) -> float:
        """The workers' CPU time with their native threads, over that without."""
        series = (
            [looks for looks in self.producer_snapshots if looks[-1].native_threads] if self.recording.workers else []
        )
        own = sum(looks[-1].own_cpu for looks in series)
        return sum(looks[-1].cpu for looks in series) / own if own else 1

    @property
    def has_unsampled_workers(self) -> bool:
        """Whether its batches come from a pool of processes that no adapter knows, and so was not sampled."""
        return (
            not self.recording.workers
            and sum(stage.share * traits.receiving_share for stage, traits in self.stages) > 0.5
        )

    @property
    def has_native_pipeline(self) -> bool:
        """Whether its library makes the batches in threads of native code, where no stack can be sampled."""
        return self.source.library in _NATIVE_LIBRARIES

    @cached_property
    def core_speed(self) -> float | None:
        """Yardsticks a second on the threads that made the batches, averaged over the time."""
        tables = [worker.weights for worker in self.recording.workers] or [
            part.stream.weights[np.isin(part.stream.weights["source"], [0, *part.sources])]
            for part in self.recording.consumers
        ]
        done = elapsed = 0.0
        for rows in (table[(table["kind"] == TimeKind.YARDSTICK) & (table["nanoseconds"] > 0)] for table in tables):
            speeds, gaps = 1e9 / rows["nanoseconds"], np.maximum(np.diff(rows["time"]), 0)
            done, elapsed = done + float(np.dot(speeds[1:] + speeds[:-1], gaps)) / 2, elapsed + float(gaps.sum())
        return done / elapsed if elapsed else None

    @cached_property
    def loading_cpu_share(self) -> float:
        """The part of making batches that goes with the CPU's speed."""
        stages = [stage for stage, traits in self.stages if not traits.at_start_up]
        whole = sum(stage.seconds for stage in stages)
        seen = 1 - sum(stage.blocked_seconds for stage in stages) / whole if whole else 1
        # A stage that waits for threads or processes which were not sampled is waiting for their CPU.
        return (
            seen if self.recording.workers else max(seen, min(self.host.own_load * (self.loader.wait_fraction or 0), 1))
        )

    @cached_property
    def starved_seconds(self) -> float:
        """The seconds that the loop waited for batches that were not ready, other than at the start of an epoch."""
        timeline, loader = self.batch_times, self.loader
        times = loader.worker_times
        taking = (loader.freeing_seconds or 0) / max(loader.batches, 1) if self.recording.workers else 0
        if times and times.receive_seconds and not self.source.pin_memory and timeline.background_seconds is None:
            # Any more than the usual is a wait for the GIL of a worker that is busy with a stage.
            taking += min(times.receive_seconds, 1.5 * ORDINARY_RECEIVE_SECONDS)
        inner = np.ones(loader.batches, bool)
        inner[timeline.epoch_starts] = False
        waited = float(timeline.wait[inner].sum()) - (
            self.seconds_in(CallKind.EXHAUSTED) if self.recording.workers else 0
        )
        return max(waited - taking * int(inner.sum()), 0) if timeline.wait_is_known else 0

    def batches_before(self, look: BatchSnapshot) -> int:
        """How many batches the process that looked had made by then."""
        return int(np.searchsorted(self._batch_ends, look.time, "right")) - 1 if look.made is None else look.made

    @cached_property
    def epoch_start_intervals(self) -> Intervals:
        """From each epoch's first call until its first batch had come."""
        ends = self._batch_ends
        return self._epoch_times, ends[np.searchsorted(ends, self._epoch_times).clip(max=len(ends) - 1)]

    @cached_property
    def _batch_ends(self) -> RowArray:
        return np.sort(self.recording.call_times(CallKind.BATCH)[1])

    @cached_property
    def _epoch_times(self) -> RowArray:
        calls = [part.calls for part in self.recording.consumers]
        return np.sort(np.concatenate([c["start"][np.diff(c["epoch"], prepend=0) != 0] for c in calls]))

    @cached_property
    def _making(self) -> tuple[RowArray, WorkerStartup]:
        return split_making(self.recording, self.worker_batches, self._epoch_times)


_Start = tuple[int, int | None]
"""The number of an attempt, and the job's size: an elastic launcher changes that within one attempt."""


def participation_shares(run: Run, loaders: Sequence[LoaderProfile], *, is_steady: bool) -> list[float]:
    """Return the part of the job's time, or of its time after warm-ups, that each rank's loader was there for."""
    start_of: dict[str, _Start] = {}
    for number, attempt in enumerate(split_attempts(run)):
        size = stated_world_size(attempt.streams)
        start_of |= {stream.name: (number, stated_world_size([stream]) or size) for stream in attempt.streams}
    each = [_seconds_in_starts(one, start_of, is_steady) for one in loaders]
    lengths: dict[_Start, float] = defaultdict(float)
    for own in each:
        lengths |= {start: max(lengths[start], seconds) for start, seconds in own.items()}
    whole = sum(lengths.values())
    return [1 - sum(lengths[start] for start in lengths.keys() - own.keys()) / (whole or 1) for own in each]


def _seconds_in_starts(one: LoaderProfile, start_of: dict[str, _Start], is_steady: bool) -> dict[_Start, float]:
    seconds: dict[_Start, float] = {}
    first, warm = 0, one.loader.warmup.batches if is_steady and one.loader.warmup else 0
    for part in one.recording.consumers:
        if count := int(np.count_nonzero(part.calls["kind"] == CallKind.BATCH)):
            start = start_of[part.stream.name]
            skipped = 0 if start in seconds else min(warm, max(count // 4, 1))
            seconds[start] = seconds.get(start, 0) + float(one.batch_times.cycle[first + skipped : first + count].sum())
            first += count
    return seconds
