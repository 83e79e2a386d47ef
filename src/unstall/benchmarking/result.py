"""What `bench` returns: a `Report` with one loader for each configuration. The fields are the JSON keys.

Counts and seconds are those of one repeat, averaged. Memory is counted from just before the factories ran.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from unstall.analysis.result import Loader, Percentiles, Report, Span
from unstall.runfile.trial import Setting

CacheState = Literal["warm", "cold", "mixed"]


@dataclass(frozen=True, kw_only=True)
class SpanWithInterval(Span):
    """A span with the 95% interval of its `samples_per_second`, which is known once there are two repeats."""

    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, kw_only=True)
class DetailedSpan(SpanWithInterval):
    """One epoch or all of them, split into warm-up and steady state, with its memory use."""

    warmup: Span | None
    steady: SpanWithInterval | None
    wait_percentiles: Percentiles | None
    peak_memory_bytes: int | None
    average_memory_bytes: int | None
    cache: CacheState | None


@dataclass(frozen=True, kw_only=True)
class FactoryCost:
    """The time that calling a factory took, and the memory that it added."""

    seconds: float
    peak_memory_bytes: int | None
    kept_memory_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Repeat(DetailedSpan):
    """The figures of one process run of a configuration."""

    number: int
    first_batch_seconds: float | None
    epochs: tuple[DetailedSpan, ...]
    dataset_build: FactoryCost | None
    loader_build: FactoryCost | None


@dataclass(frozen=True, kw_only=True)
class MemorySaving:
    """One way to need less memory."""

    kind: str
    message: str
    saved_bytes: int


@dataclass(frozen=True, kw_only=True)
class MemoryAdvice:
    """Where a loader's memory goes, and the possible savings with the largest first."""

    peak_bytes: int | None
    retained_bytes: int | None
    growth_bytes_per_batch: int | None
    batch_bytes: int | None
    prefetched_bytes: int | None
    savings: tuple[MemorySaving, ...]


@dataclass(frozen=True, kw_only=True)
class Configuration(Loader):
    """One factory with one set of arguments, averaged over its repeats. If none succeeded, it has only `error`."""

    batches: int | None  # type: ignore[assignment]
    seconds: float | None  # type: ignore[assignment]
    steady: SpanWithInterval | None
    epochs: tuple[DetailedSpan, ...]
    low: float | None
    high: float | None
    peak_memory_bytes: int | None
    average_memory_bytes: int | None
    cache: CacheState | None
    factory: str
    settings: dict[str, Setting]
    error: str | None
    warnings: tuple[str, ...]
    repeats: tuple[Repeat, ...]
    dataset_build: FactoryCost | None
    loader_build: FactoryCost | None
    data: str | None
    data_bytes: int | None
    shuffled: bool | None
    max_time: float | None
    warmup_asked: bool
    memory_advice: MemoryAdvice | None


@dataclass(frozen=True, kw_only=True)
class Benchmark(Report):
    """The report on a benchmark. It stands for its folder wherever a path is taken."""

    loaders: tuple[Configuration, ...]
    path: str

    def __fspath__(self) -> str:
        return self.path
