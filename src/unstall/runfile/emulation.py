"""What the ranks of an emulation measured. Durations are seconds, and moments seconds since 1970."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Limit = Literal["utilisation", "preprocessing", "dataset", "ranks"]


@dataclass(frozen=True, kw_only=True)
class Block:
    """The steps between two checkpoints, or one evaluation pass, on one rank. The sequences have one entry a step."""

    start: float
    seconds: float
    """Its wall time, with the waits at barriers."""
    first_step: int
    """Within the epoch, counted from 0."""
    began: Sequence[float]
    """After `start`."""
    load: Sequence[float]
    compute: Sequence[float]
    proc: Sequence[float]


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """One rank's part in saving or loading one checkpoint."""

    number: int
    """Its block's, or without training its own, from 1."""
    start: float
    seconds: float
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """On one rank. A run that only checkpoints has one, without blocks."""

    number: int
    start: float
    seconds: float
    """Without the evaluation."""
    end: float
    blocks: tuple[Block, ...] = ()
    evaluation: Block | None = None
    saves: tuple[Transfer, ...] = ()
    loads: tuple[Transfer, ...] = ()
    read_bytes: int | None = None
    """What was really read for its training steps."""


@dataclass(frozen=True, kw_only=True)
class Emulation:
    """The whole job's result, as `unstall report --json` gives it. None is a phase that did not run."""

    workload: str
    accelerators: int
    utilisation: float | None = None
    required_utilisation: float | None = None
    samples_per_second: float | None = None
    bytes_per_second: float | None = None
    """By the configured size of a sample, as DLIO derives it."""
    read_bytes_per_second: float | None = None
    """What was really read."""
    checkpoint_bytes: int | None = None
    save_bytes_per_second: float | None = None
    load_bytes_per_second: float | None = None


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One short run of `--find-max`. `cpu_fraction` is how busy the busiest host's cores were."""

    accelerators: int
    utilisation: float
    samples_per_second: float
    read_bytes_per_second: float
    cpu_fraction: float


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """What `--find-max` found. Unless `limit` is `utilisation`, the storage may feed more."""

    workload: str
    accelerators: int
    required_utilisation: float
    limit: Limit
    attempts: tuple[Attempt, ...]
