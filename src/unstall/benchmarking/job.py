"""All that one measured process is told."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from unstall.runfile.trial import Trial

Named = Callable[..., Any] | str
"""A function, or where to find one: `FILE.py:NAME` or `module:NAME`."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """`trial` is what will be stored, as far as it is known beforehand."""

    trial: Trial
    factory: Named
    dataset: Named | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    count_fn: Named | None = None
    sync_fn: Named | None = None
    timeout: float | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    """For the environment of its process."""
    knobs: Mapping[str, Any] | None = None
    """For tuning: the loader settings to try, under torch's names."""
    live: bool = False
    """The factory gives the same object each time, so an iterator cannot be made anew."""
