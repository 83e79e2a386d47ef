"""What was seen of one loader, in the terms that predictions and findings ask in. Each is worked out when asked for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batch_times import Timeline
from unstall.analysis.groups import Group
from unstall.analysis.hosts import Host
from unstall.analysis.making import Starts, split_making
from unstall.analysis.result import Loader, Stage
from unstall.analysis.stages import Traits
from unstall.analysis.verdicts import ORDINARY_RECEIVE_SECONDS
from unstall.runfile.codes import Call, Weight
from unstall.runfile.run import Source
from unstall.runfile.snapshots import Batch, Gil, Look

if TYPE_CHECKING:
    from unstall.analysis.batch_times import Intervals
    from unstall.runfile.run import Rows

_ALL_TIMED = 0.9
_NATIVE_LIBRARIES = ("tensorflow",)


@dataclass(frozen=True)
class Reopenings:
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
class Observed:
    """One loader on one rank."""

    group: Group
    loader: Loader
    timeline: Timeline
    stages: tuple[tuple[Stage, Traits], ...]
    host: Host
    reopenings: Mapping[tuple[str, str | None], Reopenings] = field(default_factory=dict)
    """By the name and line of the stage that opened them."""

    @property
    def source(self) -> Source:
        """Its settings."""
        return self.group.source

    def seconds_in(self, kind: int) -> float:
        """The time in one kind of call."""
        starts, ends = self.group.times_of(kind)
        return float(np.maximum(ends - starts, 0).sum()) / 1e9

    @cached_property
    def work(self) -> Rows:
        """The batches that were timed in workers, in the order in which they began."""
        rows = np.concatenate([self.group.parts[0].stream.work[:0], *(worker.work for worker in self.group.workers)])
        return rows[np.argsort(rows["start"], kind="stable")]

    @cached_property
    def making(self) -> Rows:
        """The seconds that each batch took to make. A worker's first takes the usual time here; see `starts`."""
        seconds = self._making[0]
        ahead = self.source.batches_ahead * self.loader.epoch_count
        one_each = _ALL_TIMED * self.loader.batches <= len(seconds) <= self.loader.batches + ahead
        if seconds.any() and not one_each:
            # Only the slower ones were timed, or the loop takes other batches than the workers make.
            total = sum(stage.seconds for stage, traits in self.stages if stage.function and not traits.beside)
            return seconds * (total / max(self.loader.batches, 1) / float(seconds.mean()))
        return seconds

    @property
    def starts(self) -> Starts:
        """What starting the workers cost."""
        return self._making[1]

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
    def last_looks(self) -> list[Look]:
        """Those with the final totals: of each process, and of each time that the loader was rebuilt."""
        return [look for looks in self.looks for look in {look.source: look for look in looks}.values()]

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
        return Gil(*map(sum, zip(*(astuple(look.gil) for look in self.last_looks), strict=True)))

    @property
    def has_pool(self) -> bool:
        """Whether several threads work on its batches at once."""
        return 2 * self.gil.pool_looks > self.gil.looks or any((node.threads or 0) > 1 for node in self.loader.graph)

    @cached_property
    def thread_factor(self) -> float:
        """The workers' CPU time with their native threads, over that without."""
        series = [looks for looks in self.looks if looks[-1].native_threads] if self.group.workers else []
        own = sum(looks[-1].own_cpu for looks in series)
        return sum(looks[-1].cpu for looks in series) / own if own else 1

    @property
    def is_made_elsewhere(self) -> bool:
        """Whether its batches come from a pool of processes that no adapter knows, and so was not sampled."""
        return not self.group.workers and sum(stage.share * traits.receiving for stage, traits in self.stages) > 0.5

    @property
    def is_made_natively(self) -> bool:
        """Whether its library makes the batches in threads of native code, where no stack can be sampled."""
        return self.source.library in _NATIVE_LIBRARIES

    @cached_property
    def core_speed(self) -> float | None:
        """Yardsticks a second on the threads that made the batches, averaged over the time."""
        tables = [worker.weights for worker in self.group.workers] or [
            part.stream.weights[np.isin(part.stream.weights["source"], [0, *part.sources])] for part in self.group.parts
        ]
        done = elapsed = 0.0
        for rows in (table[(table["kind"] == Weight.YARDSTICK) & (table["nanoseconds"] > 0)] for table in tables):
            speeds, gaps = 1e9 / rows["nanoseconds"], np.maximum(np.diff(rows["time"]), 0)
            done, elapsed = done + float(np.dot(speeds[1:] + speeds[:-1], gaps)) / 2, elapsed + float(gaps.sum())
        return done / elapsed if elapsed else None

    @cached_property
    def loading_on_cpu(self) -> float:
        """The part of making batches that goes with the CPU's speed."""
        stages = [stage for stage, traits in self.stages if not traits.beside]
        whole = sum(stage.seconds for stage in stages)
        seen = 1 - sum(stage.blocked_seconds for stage in stages) / whole if whole else 1
        # A stage that waits for threads or processes which were not sampled is waiting for their CPU.
        return seen if self.group.workers else max(seen, min(self.host.own_load * (self.loader.wait_fraction or 0), 1))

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

    def batches_before(self, look: Look) -> int:
        """How many batches the process that looked had made by then."""
        return int(np.searchsorted(self._batch_ends, look.time, "right")) - 1 if look.made is None else look.made

    @cached_property
    def epoch_openings(self) -> Intervals:
        """From each epoch's first call until its first batch had come."""
        ends = self._batch_ends
        return self._epoch_times, ends[np.searchsorted(ends, self._epoch_times).clip(max=len(ends) - 1)]

    @cached_property
    def _batch_ends(self) -> Rows:
        return np.sort(self.group.times_of(Call.BATCH)[1])

    @cached_property
    def _epoch_times(self) -> Rows:
        calls = [part.calls for part in self.group.parts]
        return np.sort(np.concatenate([c["start"][np.diff(c["epoch"], prepend=0) != 0] for c in calls]))

    @cached_property
    def _making(self) -> tuple[Rows, Starts]:
        return split_making(self.group, self.work, self._epoch_times)
