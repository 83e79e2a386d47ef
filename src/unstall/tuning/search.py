"""Choose the loader settings to try next: the cheapest that are nearly as fast as any.

Settings that have not been tried are estimated optimistically from the nearest trials, so that a trial must disprove
them. Rates are batches a second after warm-up, and memory is the peak above the baseline.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.verdicts import INPUT_BOUND_FRACTION
from unstall.analysis.what_if import costs
from unstall.analysis.what_if.predictor import Predictor
from unstall.analysis.what_if.replay import Pipeline, replay_seconds
from unstall.benchmarking.figures import TrialFigures
from unstall.benchmarking.trials.job import PERSISTENT, PREFETCH
from unstall.runfile.events import DEFAULT_PREFETCH

_NEARLY_BEST = 0.97  # of the best rate; a smaller gain is within the noise of two trials
_AT_CEILING = 0.995  # of the rate without any wait; more workers need not be estimated from here
_WORKER_COUNTS = (*range(9), 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 128)
_MIN_WORKER_LIMIT = 32  # workers that wait for storage help far beyond the number of cores
_PREFETCH_FACTORS = (2, 4, 8)
_WORTH_SAVING_BYTES = 16 << 20  # less is no reason to lower prefetch_factor from torch's default
_SLOWED_CORE_RATIO = 1.15  # cores that were this much slower than the fastest seen have disturbed their trial
_STARVED_SHARE = 0.05  # of the time; a loop that waits longer on empty queues is held up by the loader
_IDLE_WORKER_BYTES = 10 << 20  # what a forked worker copies just by running
# The replay stands for a long training: many epochs if the trial got through one, and otherwise one long epoch.
_REPLAYED_EPOCHS = 20
_REPLAYED_BATCHES = 10_000


class WorkerSettings(NamedTuple):
    """The settings that the search varies. They sort with the cheapest first."""

    workers: int
    prefetch: int = 0
    """0 without workers, and where it cannot be set."""
    persistent: bool = False


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What one successful trial showed, from which other settings are estimated."""

    settings: WorkerSettings
    rate: float
    ceiling: float
    """The rate if the step never waited."""
    is_starved: bool
    """Whether the step waited for batches to be made, and not only for them to be handed over."""
    is_fed: bool
    peak_bytes: int = 0
    built_bytes: int = 0
    """What the factories kept."""
    iterating_bytes: int = 0
    """What iterating added to that, at its peak."""
    batch_bytes: int = 0
    cpu_share: float = 0
    """The fraction of the loading time that is spent on the CPU."""
    core_speed: float | None = None
    has_several_epochs: bool = False
    pipeline: Pipeline | None = None
    """The model of the loader's queues, which exists only for torch."""
    _replayed_seconds: dict[WorkerSettings, float] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def from_trial(cls, settings: WorkerSettings, figures: TrialFigures, profile: LoaderProfile) -> Measurement:
        """Take what the search needs from a trial that ran with these settings."""
        repeat, loader = figures.repeat, profile.loader
        span = repeat.steady or repeat
        is_starved = profile.starved_seconds > _STARVED_SHARE * loader.seconds
        waits_little = (span.wait_fraction or 0) < INPUT_BOUND_FRACTION
        built_bytes = sum(cost.kept_memory_bytes or 0 for cost in (repeat.dataset_build, repeat.loader_build) if cost)
        predictor = Predictor.fit(profile) if profile.source.num_workers == settings.workers else None
        has_several_epochs = loader.epoch_count > 1
        epochs = (loader.epochs[0].batches,) * _REPLAYED_EPOCHS if has_several_epochs else (_REPLAYED_BATCHES,)
        return cls(
            settings=settings,
            rate=span.batches_per_second or 0,
            ceiling=1 / max(float(profile.batch_times.step.mean()), 1e-9),
            is_starved=is_starved,
            is_fed=waits_little or (not is_starved and loader.verdict == "compute-bound"),
            peak_bytes=repeat.peak_memory_bytes or 0,
            built_bytes=built_bytes,
            iterating_bytes=max((epoch.peak_memory_bytes or 0 for epoch in repeat.epochs), default=0) - built_bytes,
            batch_bytes=figures.memory_advice.batch_bytes or 0,
            cpu_share=profile.loading_cpu_share,
            core_speed=profile.core_speed,
            has_several_epochs=has_several_epochs,
            pipeline=replace(predictor.pipeline, epochs=epochs) if predictor else None,
        )

    def predict_rate(self, settings: WorkerSettings) -> float:
        """Estimate the rate under other settings: by a replay of torch's queues, or else as if workers scaled."""
        if self.pipeline is not None:
            speedup = self._replay(self.pipeline, self.settings) / self._replay(self.pipeline, settings)
            return min(self.rate * speedup, max(self.ceiling, self.rate))
        if not self.is_starved:  # nothing shows how much room there is, so half of the workers may be tried
            return self.rate if 2 * settings.workers >= self.settings.workers else 0
        step_seconds = 1 / self.ceiling
        load_seconds = self.settings.workers / self.rate if self.settings.workers else 1 / self.rate - step_seconds
        if not settings.workers:
            return 1 / (load_seconds + step_seconds)
        return min(settings.workers / load_seconds, self.ceiling)

    def predict_memory(self, settings: WorkerSettings) -> float:
        """Estimate the peak memory under other settings. It is 0 if memory was not measured."""
        # Queues fill up only behind a loader that keeps ahead.
        queued_bytes = 0 if self.is_starved else self.batch_bytes * self.settings.workers * self.settings.prefetch
        worker_bytes = max(self.iterating_bytes - queued_bytes - self.batch_bytes, 0) / max(self.settings.workers, 1)
        if settings.workers and not self.settings.workers:
            worker_bytes += _IDLE_WORKER_BYTES
        held_batches = 1 + settings.workers * max(settings.prefetch - 1, 0)
        return self.built_bytes + worker_bytes * max(settings.workers, 1) + self.batch_bytes * held_batches

    def _replay(self, pipeline: Pipeline, settings: WorkerSettings) -> float:
        if settings not in self._replayed_seconds:
            pipeline = costs.with_worker_count(pipeline, settings.workers)
            pipeline = replace(pipeline, prefetch=settings.prefetch or DEFAULT_PREFETCH, persistent=settings.persistent)
            self._replayed_seconds[settings] = replay_seconds(pipeline)
        return self._replayed_seconds[settings]


class SettingsSearch:
    """Keeps the measurements so far, and picks settings from them. `tunable` names the settings that can be set."""

    def __init__(self, tunable: Collection[str], cores: int, max_memory: float) -> None:
        self.measured: dict[WorkerSettings, list[Measurement]] = {}
        self._tunable, self._max_memory = tunable, max_memory
        self._max_workers = max(2 * cores, _MIN_WORKER_LIMIT)
        self._ruled_out: set[WorkerSettings] = set()

    def add(self, measurement: Measurement) -> None:
        """Take note of a trial that succeeded."""
        self.measured.setdefault(measurement.settings, []).append(measurement)

    def rule_out(self, settings: WorkerSettings) -> None:
        """Exclude settings that failed or spoiled the data, and with them any larger number of workers."""
        self._ruled_out.add(settings)
        if settings.workers and not settings.persistent:  # otherwise persistence may be the cause
            self._max_workers = min(self._max_workers, settings.workers - 1)

    def choose(self) -> WorkerSettings:
        """Return the settings to try next. Once they have been measured and are chosen again, they have won."""
        worker_counts = sorted({*_WORKER_COUNTS, *(settings.workers for settings in self.measured)})
        tiers = [tier for count in worker_counts if (tier := list(filter(self.is_allowed, self._candidates(count))))]
        if not tiers:
            leanest = WorkerSettings(0)
            return min(self.measured, key=self.expected_memory) if leanest in self._ruled_out else leanest
        ceiling = max(measurement.ceiling for measurement in self._all_measurements())
        best_rate = max(map(self.expected_rate, filter(self.is_allowed, self.measured)), default=0)
        # A replay takes time, so each tier is first judged by its last and fastest settings alone.
        for tier in tiers:
            if best_rate < _AT_CEILING * ceiling:
                best_rate = max(best_rate, self.expected_rate(tier[-1]))
        good_enough = _NEARLY_BEST * best_rate
        promising = (
            tier for tier in tiers if self.expected_rate(tier[-1]) >= good_enough or self.measured.keys() & set(tier)
        )
        return next(settings for tier in promising for settings in tier if self.expected_rate(settings) >= good_enough)

    def best_measured(self) -> WorkerSettings:
        """Return the winner among the settings that have been measured, for when there is no time to try more."""
        allowed = list(filter(self.is_allowed, self.measured)) or [min(self.measured, key=self.expected_memory)]
        good_enough = _NEARLY_BEST * max(map(self.expected_rate, allowed))
        return min(settings for settings in allowed if self.expected_rate(settings) >= good_enough)

    def expected_rate(self, settings: WorkerSettings) -> float:
        """Return the measured rate without the trials on slowed cores, or else the most hopeful estimate."""
        repeats = self.measured.get(settings)
        if not repeats:
            return max(measurement.predict_rate(settings) for measurement in self._nearest_measurements(settings))
        if len(repeats) == 1:
            return self._rate_at_full_speed(repeats[0])
        fastest = max(repeat.core_speed or 0 for repeat in repeats)
        return fmean(
            repeat.rate for repeat in repeats if _SLOWED_CORE_RATIO * (repeat.core_speed or fastest) >= fastest
        )

    def expected_memory(self, settings: WorkerSettings) -> float:
        """Return the highest measured peak, or else the most hopeful estimate."""
        if settings in self.measured:
            return max(measurement.peak_bytes for measurement in self.measured[settings])
        return min(measurement.predict_memory(settings) for measurement in self._nearest_measurements(settings))

    def is_allowed(self, settings: WorkerSettings) -> bool:
        """Return whether the settings work and fit in memory, as far as is known."""
        if settings in self._ruled_out or settings.workers > self._max_workers:
            return False
        too_large = (other for other in self.measured if self.expected_memory(other) > self._max_memory)
        if any(other.workers <= settings.workers and other.prefetch <= settings.prefetch for other in too_large):
            return False
        return self.expected_memory(settings) <= self._max_memory

    def _all_measurements(self) -> list[Measurement]:
        return [measurement for repeats in self.measured.values() for measurement in repeats]

    def _candidates(self, workers: int) -> list[WorkerSettings]:
        """List the settings to consider with so many workers, from the cheapest to the fastest."""
        first = self._all_measurements()[0]
        factors: tuple[int, ...] = (first.settings.prefetch,)
        if PREFETCH in self._tunable:
            has_large_batches = workers * first.batch_bytes >= _WORTH_SAVING_BYTES
            factors = (1, *_PREFETCH_FACTORS) if has_large_batches else _PREFETCH_FACTORS
        persistence: tuple[bool, ...] = (first.settings.persistent,)
        if PERSISTENT in self._tunable and any(repeats[0].has_several_epochs for repeats in self.measured.values()):
            persistence = (False, True)
        candidates = {WorkerSettings(workers, factor, persistent) for factor in factors for persistent in persistence}
        already_measured = {settings for settings in self.measured if settings.workers == workers}
        return sorted((candidates if workers else {WorkerSettings(0)}) | already_measured)

    def _nearest_measurements(self, settings: WorkerSettings) -> list[Measurement]:
        """Return the fastest repeat of the latest settings with the nearest worker count below, and of those above."""
        counts = [other.workers for other in self.measured]
        below = max((count for count in counts if count <= settings.workers), default=None)
        above = min((count for count in counts if count >= settings.workers), default=None)
        latest = {other.workers: repeats for other, repeats in self.measured.items() if other.workers in (below, above)}
        return [max(repeats, key=lambda repeat: repeat.rate) for repeats in latest.values()]

    def _rate_at_full_speed(self, measurement: Measurement) -> float:
        """Give a single trial that ran while the machine was slow the benefit of the doubt, and so another try."""
        fastest = max(other.core_speed or 0 for other in self._all_measurements())
        slowdown = fastest / measurement.core_speed if measurement.core_speed else 1
        if slowdown < _SLOWED_CORE_RATIO or not measurement.is_starved:
            return measurement.rate
        hoped_rate = measurement.rate * (1 + (slowdown - 1) * measurement.cpu_share)
        return max(min(hoped_rate, measurement.ceiling), measurement.rate)
