"""What one trial says about other settings."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.verdicts import INPUT_BOUND_FRACTION
from unstall.analysis.what_if import costs
from unstall.analysis.what_if.predictor import Predictor
from unstall.analysis.what_if.replay import replay_seconds
from unstall.benchmarking.measured import Figures
from unstall.runfile.events import DEFAULT_PREFETCH

_MANY_EPOCHS, _LONG_EPOCH = 20, 10_000
_STARVED = 0.05
_IDLE_WORKER_BYTES = 10 << 20


class Knobs(NamedTuple):
    """They sort from the cheapest."""

    workers: int
    prefetch: int = 0
    """0 without workers, or if it cannot be set."""
    persistent: bool = False


class Forecast:
    """Rates are batches a second once warmed up."""

    def __init__(self, knobs: Knobs, figures: Figures, observed: LoaderProfile) -> None:
        self.knobs, self.figures = knobs, figures
        span = figures.repeat.steady or figures.repeat
        self.rate = span.batches_per_second or 0
        self.ceiling = 1 / max(float(observed.batch_times.step.mean()), 1e-9)
        """With no wait at all."""
        self.starves = observed.starved_seconds > _STARVED * observed.loader.seconds
        brief = (span.wait_fraction or 0) < INPUT_BOUND_FRACTION
        self.fed = brief or (not self.starves and observed.loader.verdict == "compute-bound")
        self.on_cpu, self.core_speed = observed.loading_cpu_share, observed.core_speed
        self.restarts = observed.loader.epoch_count > 1
        self._seconds: dict[Knobs, float] = {}
        # The replay is of torch's queues.
        predictor = Predictor.fit(observed) if observed.source.num_workers == knobs.workers else None
        epochs = (observed.loader.epochs[0].batches,) * _MANY_EPOCHS if self.restarts else (_LONG_EPOCH,)
        self._pipeline = replace(predictor.pipeline, epochs=epochs) if predictor else None

    def rate_at(self, knobs: Knobs) -> float:
        """Without a replay, the hopeful guess that workers scale."""
        if self._pipeline is not None:
            return min(self.rate * self._replayed(self.knobs) / self._replayed(knobs), max(self.ceiling, self.rate))
        if not self.starves:
            return self.rate if 2 * knobs.workers >= self.knobs.workers else 0
        making = 1 / self.rate - (0 if self.knobs.workers else 1 / self.ceiling)
        each = making * max(self.knobs.workers, 1)
        return min(knobs.workers / each, self.ceiling) if knobs.workers else 1 / (each + 1 / self.ceiling)

    def memory_at(self, knobs: Knobs) -> float:
        """The peak above the baseline; 0 if memory was not measured."""
        repeat, batch = self.figures.repeat, self.figures.advice.batch_bytes or 0
        built = sum(build.kept_memory_bytes or 0 for build in (repeat.dataset_build, repeat.loader_build) if build)
        iterating = max((epoch.peak_memory_bytes or 0 for epoch in repeat.epochs), default=0) - built
        # Queues fill up only behind a loader that keeps ahead.
        queued = batch * self.knobs.workers * self.knobs.prefetch * (not self.starves)
        each = max(iterating - queued - batch, 0) / max(self.knobs.workers, 1)
        each += 0 if self.knobs.workers else _IDLE_WORKER_BYTES * bool(knobs.workers)
        return built + batch + each * max(knobs.workers, 1) + batch * knobs.workers * max(knobs.prefetch - 1, 0)

    def _replayed(self, knobs: Knobs) -> float:
        assert self._pipeline is not None
        if knobs not in self._seconds:
            changed = costs.with_worker_count(self._pipeline, knobs.workers)
            self._seconds[knobs] = replay_seconds(
                replace(changed, prefetch=knobs.prefetch or DEFAULT_PREFETCH, persistent=knobs.persistent)
            )
        return self._seconds[knobs]
