"""Check the thresholds that a user gives."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import fields

from unstall.common import words
from unstall.common.errors import UsageError
from unstall.live.status import Thresholds

NAMES = tuple(field.name.replace("_", "-") for field in fields(Thresholds))
FRACTIONS, TIMES = ("throughput-drop", "wait-rise", "wait-above", "memory-above"), ("memory-left", "no-batch")
MIN_QUIET_SECONDS = 4  # a run is written once a second, and a stuck stack at the third flush
WINDOW, MIN_WINDOW, MAX_WINDOW = 10, 1, 600


def known(name: str) -> str:
    """The name as the docs spell it."""
    if (spelt := str(name).lower().replace("_", "-")) not in NAMES:
        hint = words.did_you_mean(spelt, NAMES) or f"The alerts are {', '.join(NAMES)}."
        raise UsageError(f"There is no alert {name}. {hint}")
    return spelt


def of(given: Mapping[str, float | None]) -> Thresholds:
    """The defaults, with these in their place."""
    named = {known(name): value for name, value in given.items()}
    for name, value in named.items():
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UsageError(f"The threshold of {name} is {value!r}. Give a number above 0, or turn the alert off.")
        if name in FRACTIONS and value > 1:
            raise UsageError(f"The threshold of {name} is {value:.0%}, which nothing can reach. Give up to 100%.")
        if name == "no-batch" and value < MIN_QUIET_SECONDS:
            raise UsageError(f"no-batch cannot tell a pause of {value:g} s. Give {MIN_QUIET_SECONDS} s or more.")
    return Thresholds(**{name.replace("-", "_"): value for name, value in named.items()})


def window(seconds: float) -> float:
    """The seconds that rates cover, if they are within the limits."""
    if not isinstance(seconds, int | float) or not MIN_WINDOW <= seconds <= MAX_WINDOW:
        raise UsageError(f"A window of {seconds!r} s is out of range. Give {MIN_WINDOW} to {MAX_WINDOW} s.")
    return seconds
