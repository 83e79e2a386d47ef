"""The report on a benchmark: a `Report` with one loader for each configuration. These classes are public too.

Counts and seconds are those of one repeat, averaged. Memory is above the baseline before the factories ran.
"""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.result import Loader, Percentiles, Report, Span
from unstall.runfile.trial import Cache, Setting


@dataclass(frozen=True, kw_only=True)
class Rate(Span):
    """A span with the 95% interval of its `samples_per_second`, which takes two repeats."""

    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, kw_only=True)
class Stretch(Rate):
    """An epoch, or all of them."""

    warmup: Span | None
    steady: Rate | None
    wait_percentiles: Percentiles | None
    peak_memory_bytes: int | None
    average_memory_bytes: int | None
    cache: Cache | None


@dataclass(frozen=True, kw_only=True)
class Build:
    """What calling a factory cost. Memory is above what there was before the call."""

    seconds: float
    peak_memory_bytes: int | None
    kept_memory_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Repeat(Stretch):
    """One process."""

    number: int
    first_batch_seconds: float | None
    epochs: tuple[Stretch, ...]
    dataset_build: Build | None
    loader_build: Build | None


@dataclass(frozen=True, kw_only=True)
class Saving:
    """One way to need less memory."""

    kind: str
    message: str
    saved_bytes: int


@dataclass(frozen=True, kw_only=True)
class MemoryAdvice:
    """Where the memory goes, and the savings from the largest down."""

    peak_bytes: int | None
    retained_bytes: int | None
    growth_bytes_per_batch: int | None
    batch_bytes: int | None
    prefetched_bytes: int | None
    savings: tuple[Saving, ...]


@dataclass(frozen=True, kw_only=True)
class Configuration(Loader, Stretch):
    """One factory with one set of arguments. If no repeat succeeded, it has `error` and no figures."""

    batches: int | None  # type: ignore[assignment]
    seconds: float | None  # type: ignore[assignment]
    steady: Rate | None
    epochs: tuple[Stretch, ...]
    factory: str
    settings: dict[str, Setting]
    error: str | None
    warnings: tuple[str, ...]
    repeats: tuple[Repeat, ...]
    dataset_build: Build | None
    loader_build: Build | None
    data: str | None
    data_bytes: int | None
    shuffled: bool | None
    max_time: float | None
    warmup_asked: bool
    memory_advice: MemoryAdvice | None


@dataclass(frozen=True, kw_only=True)
class Benchmark(Report):
    """It stands for its folder wherever a path is taken."""

    loaders: tuple[Configuration, ...]
    path: str

    def __fspath__(self) -> str:
        return self.path


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One set of loader settings, measured under the step."""

    settings: dict[str, Setting]
    samples_per_second: float | None
    low: float | None
    high: float | None
    wait_fraction: float | None
    peak_memory_bytes: int | None
    predicted_samples_per_second: float | None
    repeats: int
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The result of `tune`. The first of the `attempts` is the factory as it was."""

    schema: int = 1
    settings: dict[str, Setting]
    arguments: str
    fed: bool
    reason: str
    data_change: str
    step_seconds: float
    best: Attempt
    attempts: tuple[Attempt, ...]
    notes: tuple[str, ...]
    path: str
