"""The figures that `compare`, `check` and `history` work on, as a history stores them.

These classes are history format 1: keep their stored names and their order, and add fields only with defaults.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import msgspec

from unstall.runfile.trial import Setting

Direction = Literal["higher", "lower"]


@dataclass(frozen=True)
class Metric:
    """The name of a figure, its unit, and whether higher or lower is better."""

    name: str
    unit: str = ""
    better: Direction | None = None


STEADY_RATE = Metric("steady_samples_per_second", "samples/s", "higher")
OVERALL_RATE = Metric("samples_per_second", "samples/s", "higher")
BATCH_RATE = Metric("batches_per_second", "batches/s", "higher")
FIRST_BATCH = Metric("first_batch_seconds", "s", "lower")
PEAK_MEMORY = Metric("peak_memory_bytes", "B", "lower")
DATASET_MEMORY = Metric("dataset_memory_bytes", "B", "lower")
LOADER_MEMORY = Metric("loader_memory_bytes", "B", "lower")
THROUGHPUTS = (STEADY_RATE, OVERALL_RATE, BATCH_RATE)
CHECKPOINT_RATES = (Metric("save_bytes_per_second", "B/s", "higher"), Metric("load_bytes_per_second", "B/s", "higher"))
EMULATION_METRICS = (
    *CHECKPOINT_RATES,
    Metric("read_bytes_per_second", "B/s", "higher"),
    Metric("utilisation", "", "higher"),
)
BUILT_IN_METRICS = (
    *THROUGHPUTS,
    FIRST_BATCH,
    PEAK_MEMORY,
    DATASET_MEMORY,
    LOADER_MEMORY,
    *(Metric(f"{name}_seconds", "s", "lower") for name in ("wait_p50", "wait_p90", "wait_p99", "dataset", "loader")),
    Metric("average_memory_bytes", "B", "lower"),
    Metric("data_bytes", "B", "lower"),
    Metric("wait_fraction", "", "lower"),
    *EMULATION_METRICS,
)


class StageCost(msgspec.Struct, frozen=True):
    """The seconds that a stage takes for each sample, or for each batch where samples could not be counted."""

    seconds: float
    function: str | None = None
    location: str | None = None


class ProcessFigures(msgspec.Struct, frozen=True, kw_only=True):
    """The figures of one process run, which the statistics treat as one observation."""

    values: dict[str, float]
    """The value of each metric, by its name."""
    repeat: int | None = None
    """The round of the benchmark in which the process ran."""
    stage_costs: dict[str, StageCost] = msgspec.field(default_factory=dict, name="costs")
    cpu_share: float | None = None
    """The fraction of the time that scales with the speed of the CPU."""
    core_speed: float | None = None
    """The speed of the cores that made the batches, timed on a fixed piece of work. Only ratios mean anything."""
    workers: int | None = None
    core_wait_share: float = msgspec.field(default=0, name="crowded")
    """The fraction of the loading time that was spent waiting for a free core."""


class NonFiniteValues(msgspec.Struct, frozen=True, array_like=True):
    """How many values of a metric were NaN or infinite, and where the first one is."""

    count: int
    first_place: str


class MeasuredResult(msgspec.Struct, frozen=True, kw_only=True):
    """What one session measured of one loader, benchmark configuration or name in the user's own metrics."""

    name: str
    session_id: str = msgspec.field(name="sitting")
    """Results share it if they come from the same run, benchmark or file."""
    kind: Literal["benchmark", "run", "records"]
    observations: tuple[ProcessFigures, ...]
    metrics: tuple[Metric, ...]
    created: str | None = None
    commit: str | None = None
    scenario: str | None = None
    tags: dict[str, str] = msgspec.field(default_factory=dict)
    settings: dict[str, Setting] = msgspec.field(default_factory=dict)
    versions: dict[str, str] = msgspec.field(default_factory=dict)
    machine: dict[str, Setting] = msgspec.field(default_factory=dict)
    error: str | None = None
    notes: tuple[str, ...] = ()
    missing_ranks: tuple[int, ...] | None = None
    """The ranks of a run's job that are in none of its figures. None for other kinds, and in older histories."""
    not_finite: dict[str, NonFiniteValues] = msgspec.field(default_factory=dict)
    """The values of each metric that are left out of the observations because they are NaN or infinite."""
    blank_counts: dict[str, int] = msgspec.field(default_factory=dict, name="blank")
    """The number of records that left each metric empty."""

    @property
    def key(self) -> tuple[str | None, str]:
        """Return the scenario and name, which identify the same thing in other sessions."""
        return self.scenario, self.name

    @property
    def hardware(self) -> dict[str, Setting]:
        """Return the description of the machine without its host name."""
        return {name: value for name, value in self.machine.items() if name != "host"}


def merge_definitions(first: Metric, second: Metric) -> Metric:
    """Combine two definitions of one metric, each filling in what the other lacks."""
    return Metric(first.name, first.unit or second.unit, first.better or second.better)


def find_contradiction(first: Metric, second: Metric) -> tuple[str, str] | None:
    """Return the two units or the two directions if the definitions of one metric disagree."""
    for ours, theirs in ((first.unit, second.unit), (first.better, second.better)):
        if ours and theirs and ours != theirs:
            return ours, theirs
    return None
