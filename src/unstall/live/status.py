"""How a growing run stands. Seconds, bytes and fractions of 1 throughout; None is "not measured"."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from unstall.analysis.result import Node, Stage
from unstall.runfile.events import Role


@dataclass(frozen=True)
class Totals:
    """Since the run began."""

    batches: int = 0
    samples: int | None = 0
    wait_seconds: float | None = 0


@dataclass(frozen=True, kw_only=True)
class Rates:
    """Over the window. `lost_fraction` is the GPU's wait."""

    samples_per_second: float | None
    batches_per_second: float | None
    wait_fraction: float | None = None
    lost_fraction: float | None = None


@dataclass(frozen=True, kw_only=True)
class WorkerNow:
    """One worker process."""

    number: int
    pid: int
    busy_fraction: float | None
    memory_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class LoaderNow:
    """One loader on one rank."""

    key: str
    name: str
    role: Role
    rank: int
    totals: Totals
    rates: Rates
    usual: Rates | None = None
    """Without the slowest batch, such as one with a checkpoint. None until a window has passed since the warm-up."""
    is_idle: bool = False
    stages: tuple[Stage, ...] = ()
    graph: tuple[Node, ...] = ()
    workers: tuple[WorkerNow, ...] = ()


@dataclass(frozen=True, kw_only=True)
class GpuNow:
    """One GPU, with other programs' use of it."""

    index: int
    name: str
    utilisation: float | None
    memory_bytes: int | None
    total_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class HostNow:
    """The process tree on one host."""

    name: str
    cores_used: float | None
    memory_bytes: int | None
    limit_bytes: int | None
    growth: float | None
    """Bytes a second, if memory has risen steadily for long enough to tell when it will run out."""
    seconds_left: float | None
    gpus: tuple[GpuNow, ...]


@dataclass(frozen=True, kw_only=True)
class Stuck:
    """A thread that has stopped finishing calls."""

    process: str
    host: str
    pid: int
    frames: tuple[str, ...]
    """Outermost first."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """One reading."""

    is_running: bool
    seconds: float | None
    quiet_seconds: float | None
    """Since any loader gave a batch, or since the first was opened."""
    loaders: tuple[LoaderNow, ...]
    hosts: tuple[HostNow, ...]
    stuck: tuple[Stuck, ...]
    world_size: int | None = None
    missing_ranks: tuple[int, ...] = ()
    """Those of the job from which no batch has come."""

    @property
    def main(self) -> tuple[LoaderNow, ...]:
        """The first loader of each rank: its training loader, if it has one."""
        return tuple({loader.rank: loader for loader in reversed(self.loaders)}.values())[::-1]


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """Each is an alert's name, with `_` for `-`. None turns it off."""

    throughput_drop: float | None = 0.3
    throughput_below: float | None = None
    wait_rise: float | None = 0.15
    wait_above: float | None = None
    memory_left: float | None = 1800
    memory_above: float | None = 0.9
    no_batch: float | None = 60


@dataclass(frozen=True, kw_only=True)
class Alert:
    """An alert has fired or cleared. This class is public, and its fields are the keys of the alert file."""

    name: str
    state: Literal["fired", "cleared"]
    time: float
    message: str
    value: float | None
    threshold: float
    stuck: tuple[Stuck, ...] = ()
