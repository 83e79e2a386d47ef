"""What was seen of one loader, in the terms that predictions and findings ask in. Each is worked out when asked for."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstall.analysis import naming
from unstall.analysis.groups import Group
from unstall.analysis.hosts import Host
from unstall.analysis.stages import Traits
from unstall.analysis.timeline import Timeline
from unstall.analysis.verdicts import ORDINARY_RECEIVE_SECONDS
from unstall.model.codes import Call, Weight
from unstall.model.looks import Batch, Gil, Look
from unstall.model.report import Loader, Stage
from unstall.model.run import Frame, Source, Stream

if TYPE_CHECKING:
    from unstall.analysis.timeline import Intervals
    from unstall.model.run import Rows

_ALL_TIMED = 0.9
_SAMPLED = (Weight.CPU, Weight.BLOCKED, Weight.HELPER_CPU, Weight.HELPER_BLOCKED)


class Starts(NamedTuple):
    """What starting the workers cost, in seconds."""

    started: int
    launch: float
    """In the trainer, for each worker."""
    start_up: float
    """Then in all the workers at once, until they make batches at their usual speed."""
    refill: float
    """What a stream's first batch takes over the usual one. It is paid in every epoch, also by persistent workers."""


@dataclass(frozen=True, eq=False)
class Observed:
    """One loader on one rank."""

    group: Group
    loader: Loader
    timeline: Timeline
    stages: tuple[tuple[Stage, Traits], ...]
    host: Host

    @property
    def source(self) -> Source:
        """Its settings."""
        return self.group.source

    def seconds_in(self, kind: int) -> float:
        """The time in one kind of call."""
        calls = [part.calls[part.calls["kind"] == kind] for part in self.group.parts]
        return sum(float(np.maximum(rows["end"] - rows["start"], 0).sum()) for rows in calls) / 1e9

    @cached_property
    def work(self) -> Rows:
        """The batches that were timed in workers, in the order in which they began."""
        rows = np.concatenate([self.group.parts[0].stream.work[:0], *(worker.work for worker in self.group.workers)])
        return rows[np.argsort(rows["start"], kind="stable")]

    @cached_property
    def making(self) -> Rows:
        """The seconds that each batch took to make. A worker's first takes the usual time here; see `starts`."""
        if not len(self.work):
            calls = [part.calls[["start", "end"]][part.calls["kind"] == Call.BATCH] for part in self.group.parts]
            return np.concatenate([np.maximum(rows["end"] - rows["start"], 0) for rows in calls]) / 1e9  # type: ignore[no-any-return]
        seconds: Rows = np.maximum(self.work["collated"] - self.work["start"], 0) / 1e9
        if self._first_excess:
            firsts = np.isin(self.work["start"], [start for start, _ in self._firsts])
            seconds[firsts] = np.maximum(seconds[firsts] - self._first_excess, self._usual)
        ahead = (self.source.num_workers or 0) * (self.source.prefetch_factor or 2) * self.loader.epoch_count
        if seconds.any() and not _ALL_TIMED * self.loader.batches <= len(seconds) <= self.loader.batches + ahead:
            # Only the slower ones were timed, or the loop takes other batches than the workers make.
            total = sum(stage.seconds for stage, traits in self.stages if stage.function and not traits.beside)
            seconds *= total / self.loader.batches / seconds.mean()
        return seconds

    @cached_property
    def starts(self) -> Starts:
        """Typical figures over all the epochs."""
        launches = self.group.launches
        opens = np.sort(
            np.concatenate([p.calls[p.calls["kind"] == Call.OPENED] for p in self.group.parts]), order="start"
        )
        began = np.array([worker.work["start"][0] for worker in self.group.workers if len(worker.work)], np.int64)
        # The first indices are handed out just before `iter()` returns, so a worker may begin a little earlier.
        opened = np.searchsorted(opens["start"], began) - 1
        delays = (began[opened >= 0] - opens["end"][opened[opened >= 0]]).tolist()
        excess = (0, self._first_excess) if self.source.iterable else (self._first_excess, 0)
        launch = sum(x.end - x.start for x in launches) / len(launches) / 1e9 if launches else 0
        return Starts(len(launches), launch, max(median(delays or [0]), 0) / 1e9 + excess[0], excess[1])

    @cached_property
    def batches_by_worker(self) -> list[int]:
        """How many timed batches each made."""
        counts = [0] * max(self.source.num_workers or 0, 1)
        for worker in self.group.workers:
            counts[(worker.process.worker or 0) % len(counts)] += len(worker.work)
        return counts

    @property
    def busy_workers(self) -> int:
        """How many workers would make a stream's batches if each made as many as the busiest."""
        counts = self.batches_by_worker
        # Half a worker's share is enough to round down, but a batch more or less is not.
        return (
            math.ceil(sum(counts) / max(max(counts) - 1, 1) - 0.5)
            if self.source.iterable and any(counts)
            else len(counts)
        )

    @cached_property
    def cores(self) -> float:
        """Those that this rank's workers may really use."""
        limits = [self.host.cores / self.host.ranks, (self.host.quota or self.host.cores) / self.host.ranks]
        return min(*limits, len(self.worker_cores) or self.host.cores)

    @cached_property
    def worker_cores(self) -> frozenset[int]:
        """Those that some worker was allowed on; none if that is not known."""
        return frozenset(core for worker in self.group.workers if worker.setup for core in worker.setup.cores or ())

    @cached_property
    def trainer_looks(self) -> list[list[Look]]:
        """Those of each process that took the loader's batches."""
        return [[x for x in part.stream.looks if x.source in part.sources] for part in self.group.parts]

    @cached_property
    def looks(self) -> list[list[Look]]:
        """Those of each process that made the batches."""
        series = [list(worker.looks) for worker in self.group.workers] or self.trainer_looks
        return [looks for looks in series if looks]

    @cached_property
    def trainer_intervals(self) -> list[tuple[Look, Look]]:
        """Pairs of successive looks within one epoch."""
        pairs = (pair for looks in self.trainer_looks for pair in pairwise(looks))
        return [(a, b) for a, b in pairs if a.source == b.source and self.epoch_at(a.time) == self.epoch_at(b.time)]

    def epoch_at(self, time: int) -> int:
        """The epoch that was running, counted from 0."""
        return max(int(np.searchsorted(self._epoch_times, time, "right")) - 1, 0)

    @cached_property
    def batches(self) -> list[Batch]:
        """Those that were looked at."""
        return [look.batch for looks in self.looks for look in looks if look.batch]

    @cached_property
    def batch(self) -> Batch | None:
        """The one of median size."""
        return sorted(self.batches, key=lambda batch: batch.bytes)[len(self.batches) // 2] if self.batches else None

    @cached_property
    def gil(self) -> Gil:
        """Summed over the processes that made the batches."""
        lasts = [look for looks in self.looks for look in {look.source: look for look in looks}.values()]
        return Gil(*map(sum, zip(*(astuple(look.gil) for look in lasts), strict=True)))

    @cached_property
    def thread_factor(self) -> float:
        """The workers' CPU time with their native threads, over that without."""
        series = [looks for looks in self.looks if looks[-1].native_threads] if self.group.workers else []
        own = sum(looks[-1].own_cpu for looks in series)
        return sum(looks[-1].cpu for looks in series) / own if own else 1

    @cached_property
    def starved(self) -> float:
        """The seconds that the loop waited for batches that were not ready, other than at the start of an epoch."""
        timeline, loader = self.timeline, self.loader
        times = loader.worker_times
        taking = (loader.freeing_seconds or 0) / max(loader.batches, 1) if self.group.workers else 0
        if times and times.receive_seconds and not self.source.pin_memory and timeline.background_seconds is None:
            # Any more than the usual is a wait for the GIL of a worker that is busy with a stage.
            taking += min(times.receive_seconds, 1.5 * ORDINARY_RECEIVE_SECONDS)
        inner = np.ones(loader.batches, bool)
        inner[timeline.epoch_starts] = False
        waited = float(timeline.wait[inner].sum()) - (self.seconds_in(Call.EXHAUSTED) if self.group.workers else 0)
        return max(waited - taking * int(inner.sum()), 0) if timeline.wait_is_known else 0

    def pauses(self) -> tuple[Rows, Rows]:
        """The nanoseconds of the garbage collector's pauses: in the trainer during the epochs, and in the workers."""
        in_trainer, in_workers = [np.zeros(0)], [np.zeros(0)]
        for worker in self.group.workers:
            in_workers.append(worker.weights["nanoseconds"][worker.weights["kind"] == Weight.COLLECTING])
        for part in self.group.parts:
            pauses = part.stream.weights[part.stream.weights["kind"] == Weight.COLLECTING]
            if len(part.calls) and len(pauses):
                at = np.searchsorted(part.calls["end"], pauses["time"]).clip(max=len(part.calls) - 1)
                calls = part.calls[at]
                in_step = (at > 0) & (part.calls["epoch"][at - 1] == calls["epoch"])
                during = (pauses["time"] <= calls["end"]) & (in_step | (pauses["time"] >= calls["start"]))
                in_trainer.append(pauses["nanoseconds"][during])
        return np.concatenate(in_trainer), np.concatenate(in_workers)

    def rival(self) -> tuple[Frame | None, int]:
        """Where another thread was seen most while it kept the GIL from the loader, and how often any was."""
        seen: Counter[Frame] = Counter()
        for stream in self.group.workers or [part.stream for part in self.group.parts]:
            for stack, count in Counter(
                stream.weights["stack"][stream.weights["kind"] == Weight.RIVAL].tolist()
            ).items():
                if frame := naming.choose(stream.stacks.get(stack, ()), frozenset()).frame:
                    seen[frame] += count
        return max(seen, key=seen.__getitem__, default=None), seen.total()

    def batches_before(self, look: Look) -> int:
        """How many batches the process that looked had made by then."""
        return int(np.searchsorted(self._batch_ends, look.time, "right")) - 1 if look.made is None else look.made

    def sampled_during(self, windows: Callable[[Stream], Intervals]) -> Stage | None:
        """The function that was sampled most within the times that `windows` gives, in order, for each process."""
        by_name = {(stage.file, stage.function): stage for stage, _ in self.stages}
        weights: Counter[Stage] = Counter()
        for stream in [*self.group.workers, *(part.stream for part in self.group.parts)]:
            starts, ends = windows(stream)
            rows = stream.weights[np.isin(stream.weights["kind"], _SAMPLED)] if len(starts) else stream.weights[:0]
            at = np.searchsorted(starts, rows["time"]) - 1
            for stack, nanoseconds in rows[(at >= 0) & (rows["time"] <= ends[at])][["stack", "nanoseconds"]].tolist():
                frame = naming.choose(stream.stacks.get(stack, ()), frozenset()).frame
                if frame and (stage := by_name.get((frame.file, naming.function_of(frame)[1]))):
                    weights[stage] += nanoseconds
        return weights.most_common(1)[0][0] if weights else None

    @cached_property
    def epoch_openings(self) -> Intervals:
        """From each epoch's first call until its first batch had come."""
        ends = self._batch_ends
        return self._epoch_times, ends[np.searchsorted(ends, self._epoch_times).clip(max=len(ends) - 1)]

    @cached_property
    def _batch_ends(self) -> Rows:
        return np.sort(np.concatenate([p.calls["end"][p.calls["kind"] == Call.BATCH] for p in self.group.parts]))

    @cached_property
    def _epoch_times(self) -> Rows:
        calls = [part.calls for part in self.group.parts]
        return np.sort(np.concatenate([c["start"][np.diff(c["epoch"], prepend=0) != 0] for c in calls]))

    @cached_property
    def _firsts(self) -> list[tuple[int, float]]:
        """When each worker's first batch began, and how long it took; for a stream, its first of each epoch."""
        found: list[tuple[int, float]] = []
        for worker in self.group.workers:
            rows = worker.work
            epochs = np.searchsorted(self._epoch_times, rows["start"], "right")
            firsts = rows[np.diff(epochs, prepend=-1) != 0] if self.source.iterable else rows[:1]
            found += zip(firsts["start"].tolist(), ((firsts["collated"] - firsts["start"]) / 1e9).tolist(), strict=True)
        return found

    @cached_property
    def _usual(self) -> float:
        return float(np.median(self.work["collated"] - self.work["start"])) / 1e9

    @cached_property
    def _first_excess(self) -> float:
        times = sorted(seconds for _, seconds in self._firsts)
        return max(times[(len(times) - 1) // 2] - self._usual, 0) if times else 0
