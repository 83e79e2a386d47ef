"""The results of an emulation and of `--find-max`, as they are stored and as JSON shows them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Limit = Literal["utilisation", "preprocessing", "dataset", "ranks"]
"""What ended the search of `--find-max`."""


@dataclass(frozen=True, kw_only=True)
class Emulation:
    """The result of a whole emulated job. The figures of a phase that did not run are None."""

    workload: str
    accelerators: int
    utilisation: float | None = None
    required_utilisation: float | None = None
    samples_per_second: float | None = None
    bytes_per_second: float | None = None
    """The rate as DLIO derives it, from the configured size of a sample."""
    read_bytes_per_second: float | None = None
    """The rate at which bytes were really read."""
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
    """How many accelerators `--find-max` could keep busy. Unless `limit` is "utilisation", the storage may do more."""

    workload: str
    accelerators: int
    required_utilisation: float
    limit: Limit
    attempts: tuple[Attempt, ...]
