"""The report on a run. Seconds, bytes and fractions of 1 throughout; None is "not measured".

These classes are public, and their fields are the keys of `unstall report --json`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from unstall.model.run import Role

Verdict = Literal["input-bound", "compute-bound", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One function of the input pipeline, and its part of the time spent producing batches."""

    name: str
    function: str | None
    location: str | None
    file: str | None
    line: int | None
    detail: str | None
    share: float
    seconds: float
    cpu_seconds: float
    blocked_seconds: float


@dataclass(frozen=True, kw_only=True)
class Span:
    """A stretch of a loader's batches: an epoch, the warm-up or the steady state."""

    batches: int
    samples: int | None
    seconds: float
    wait_seconds: float | None
    wait_fraction: float | None
    samples_per_second: float | None
    batches_per_second: float | None


@dataclass(frozen=True, kw_only=True)
class Percentiles:
    """Seconds per batch in the steady state."""

    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, kw_only=True)
class WorkerTimes:
    """Mean seconds per batch on its way from a worker process to the training loop."""

    fetch_seconds: float
    collate_seconds: float
    hand_off_seconds: float
    receive_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Loader(Span):
    """One loader on one rank, over all its epochs and with warm-up included."""

    name: str
    role: Role
    rank: int
    location: str | None
    num_workers: int | None
    batch_size: int | None
    verdict: Verdict
    max_speedup: float | None
    background_seconds: float | None
    freeing_seconds: float | None
    first_batch_seconds: float | None
    warmup: Span | None
    steady: Span | None
    wait_percentiles: Percentiles | None
    step_percentiles: Percentiles | None
    epoch_count: int
    epochs: tuple[Span, ...]
    worker_times: WorkerTimes | None
    stages: tuple[Stage, ...]
    what_if: tuple[object, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Memory of the whole process tree, with shared pages counted once."""

    peak_bytes: int | None
    average_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Cpu:
    """CPU use of the whole process tree."""

    seconds: float | None
    cores_used: float | None
    cores_available: float | None


@dataclass(frozen=True, kw_only=True)
class Io:
    """What the process tree read: through `read` calls, and from storage past the page cache."""

    read_bytes: int | None
    storage_read_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Report:
    """All that unstall found out about one run."""

    schema: int = 1
    complete: bool
    verdict: Verdict
    reason: str
    wait_fraction: float | None
    max_speedup: float | None
    command: tuple[str, ...]
    exit_status: int | None
    seconds: float | None
    loaders: tuple[Loader, ...]
    findings: tuple[object, ...] = ()
    memory: Memory
    cpu: Cpu
    io: Io
    notes: tuple[str, ...]
