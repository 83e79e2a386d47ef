"""What is compared, and the results of `compare`, `check` and `history`. A change is a fraction of the baseline."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from unstall.runfile.trial import Setting

Better = Literal["higher", "lower"]
Outcome = Literal["regressed", "improved", "unchanged", "inconclusive"]


@dataclass(frozen=True)
class Metric:
    """A figure's name, its unit, and which way is better."""

    name: str
    unit: str = ""
    better: Better | None = None


def merged(known: Metric, other: Metric) -> Metric:
    """Two definitions of one metric, each filling in what the other lacks."""
    return Metric(known.name, known.unit or other.unit, known.better or other.better)


def clash(known: Metric, other: Metric) -> tuple[str, str] | None:
    """The units or the directions of two definitions of one metric, if they contradict each other."""
    pairs = ((known.unit, other.unit), (known.better, other.better))
    return next(((ours, theirs) for ours, theirs in pairs if ours and theirs and ours != theirs), None)


STEADY = Metric("steady_samples_per_second", "samples/s", "higher")
OVERALL = Metric("samples_per_second", "samples/s", "higher")
BATCHES = Metric("batches_per_second", "batches/s", "higher")
FIRST_BATCH = Metric("first_batch_seconds", "s", "lower")
PEAK_MEMORY = Metric("peak_memory_bytes", "B", "lower")
DATASET_MEMORY = Metric("dataset_memory_bytes", "B", "lower")
LOADER_MEMORY = Metric("loader_memory_bytes", "B", "lower")
THROUGHPUTS = (STEADY, OVERALL, BATCHES)
CHECKPOINTS = tuple(Metric(f"{name}_bytes_per_second", "B/s", "higher") for name in ("save", "load"))


@dataclass(frozen=True)
class Cost:
    """A stage's seconds for each sample, or for each batch where samples could not be counted."""

    seconds: float
    function: str | None = None
    location: str | None = None


@dataclass(frozen=True, kw_only=True)
class Observation:
    """The figures of one process run."""

    values: dict[str, float]
    repeat: int | None = None
    """The round of its benchmark."""
    costs: dict[str, Cost] = field(default_factory=dict)
    cpu_share: float | None = None
    """How much of its time went with the CPU's speed."""
    core_speed: float | None = None
    """Of the cores that made its batches, by a fixed piece of work; only ratios of it mean anything."""
    workers: int | None = None
    crowded: float = 0
    """The part of its work's time that went on waiting for a core."""


class NotFinite(NamedTuple):
    """How many of a metric's values were NaN or infinite, and the place of the first."""

    values: int
    first: str


@dataclass(frozen=True, kw_only=True)
class Result:
    """What one sitting measured of one thing. A history stores these, so add fields only with defaults."""

    name: str
    sitting: str
    """Equal for results that were measured side by side."""
    kind: Literal["benchmark", "run", "records"]
    observations: tuple[Observation, ...]
    metrics: tuple[Metric, ...]
    created: str | None = None
    commit: str | None = None
    scenario: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Setting] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    machine: dict[str, Setting] = field(default_factory=dict)
    error: str | None = None
    notes: tuple[str, ...] = ()
    missing_ranks: tuple[int, ...] | None = None
    """Those of a run's job that are in none of its figures. None for other kinds, and where it was not stored."""
    not_finite: dict[str, NotFinite] = field(default_factory=dict)
    """By metric. These values are in no observation."""
    blank: dict[str, int] = field(default_factory=dict)
    """By metric, how many records left it empty."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A setting, version, tag or part of the machine that is not the baseline's."""

    kind: Literal["setting", "version", "machine"]
    name: str
    baseline: Setting
    value: Setting


@dataclass(frozen=True, kw_only=True)
class StageChange:
    """Seconds for each sample on both sides; `change` is their difference over all of the baseline's stages."""

    name: str
    function: str | None
    location: str | None
    baseline_seconds: float
    seconds: float
    change: float


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One row of a ranking. Ties share a `rank`. The ratio, differences and stages are against the first row."""

    name: str
    rank: int | None
    tied: bool
    value: float | None
    low: float | None
    high: float | None
    ratio: float | None
    ratio_low: float | None
    ratio_high: float | None
    observations: int
    tags: dict[str, str]
    differences: tuple[Difference, ...]
    stages: tuple[StageChange, ...]
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """One scenario by one metric, best first."""

    scenario: str | None
    metric: str
    unit: str
    better: Better
    entries: tuple[Entry, ...]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`."""

    schema: int = 1
    rankings: tuple[Ranking, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Gate:
    """One metric of one thing against its baseline, with the 99% interval of the change."""

    name: str
    baseline_name: str
    scenario: str | None
    metric: str
    unit: str
    better: Better
    outcome: Outcome
    reason: str
    value: float | None
    baseline: float | None
    change: float | None
    low: float | None
    high: float | None
    threshold: float
    interleaved: bool
    stages: tuple[StageChange, ...]


@dataclass(frozen=True, kw_only=True)
class Check:
    """The result of `check`. The figures are those of the gate that decided."""

    schema: int = 1
    outcome: Outcome
    reason: str
    metric: str
    change: float | None
    low: float | None
    high: float | None
    stages: tuple[StageChange, ...]
    other_machine: bool
    error: str | None
    gates: tuple[Gate, ...]
    differences: tuple[Difference, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Point:
    """One stored result."""

    created: str | None
    commit: str | None
    value: float
    low: float | None
    high: float | None
    observations: int


@dataclass(frozen=True, kw_only=True)
class Step:
    """A lasting change of level, which began with the point at `index`."""

    index: int
    created: str | None
    commit: str | None
    before: float
    after: float
    change: float | None
    outcome: Outcome
    stages: tuple[StageChange, ...]
    differences: tuple[Difference, ...]


@dataclass(frozen=True, kw_only=True)
class Series:
    """One metric of one thing over time, oldest first."""

    name: str
    scenario: str | None
    metric: str
    unit: str
    better: Better
    points: tuple[Point, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True, kw_only=True)
class Trends:
    """What a history shows."""

    schema: int = 1
    series: tuple[Series, ...]
    notes: tuple[str, ...] = ()
