"""The instructions for one trial."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from unstall.runfile.trial import Trial

FunctionOrName = Callable[..., Any] | str
"""A function, or where to find one: `FILE.py:NAME` or `module:NAME`."""

# The loader settings that `tune` can change go by torch's names.
WORKERS = "num_workers"
PREFETCH = "prefetch_factor"
PERSISTENT = "persistent_workers"


@dataclass(frozen=True, kw_only=True)
class TrialJob:
    """All that the process of one trial is told."""

    trial: Trial
    """The record that will be stored, as far as it is known beforehand."""
    factory: FunctionOrName
    dataset: FunctionOrName | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    count_fn: FunctionOrName | None = None
    sync_fn: FunctionOrName | None = None
    timeout: float | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    """Further environment variables for the process."""
    loader_settings: Mapping[str, Any] | None = None
    """The settings that a tuning trial tries. None in a plain benchmark, which neither seeds nor fingerprints."""
    is_prebuilt: bool = False
    """Whether the factory returns the same object each time, so that an iterator cannot be made again."""
