"""Turn the batches of a loop into totals, and into rates over the latest batches."""

from __future__ import annotations

import math
import reprlib
from collections import deque
from collections.abc import Callable
from numbers import Integral, Real
from time import perf_counter
from typing import Any, NamedTuple

from unstall.capture.inspection.batches import SampleCounter
from unstall.common.errors import UsageError
from unstall.runfile.codes import UNKNOWN

# The keys of the metrics are Lightning's, which calls the total of the items "lengths".
_TOTAL_KEYS = {"batches": "batches", "samples": "samples", "items": "lengths"}
_RATE_AMOUNTS = ("batches", "samples", "items", "flops")
_AMOUNTS = (*_RATE_AMOUNTS, "wait")
_MIN_ELAPSED_SECONDS = 1e-9  # two steps may end within one tick of the clock


class _Totals(NamedTuple):
    """The sums over all batches up to a moment. Both dictionaries have the keys in `_AMOUNTS`."""

    seconds: float
    amounts: dict[str, float]
    unknown_counts: dict[str, int]
    """How many batches came without that amount."""


class ThroughputMeter:
    """A clock that can be paused, and a window over the latest `window_size` batches. It runs from when it is made.

    The window spans whole optimiser steps. If it cut one, it would charge the step's cost to the wrong batches.
    """

    def __init__(self, window_size: int) -> None:
        self._window_size = window_size
        self._totals = _Totals(0, dict.fromkeys(_AMOUNTS, 0), dict.fromkeys(_AMOUNTS, 0))
        self._step_ends: deque[_Totals] = deque()
        self._started_at = perf_counter()
        self._paused_at: float | None = None
        self._waiting_since: float | None = None
        self._wait_seconds: float | None = None  # of the batch to come; None until a wait has been measured

    @property
    def has_steps(self) -> bool:
        """Return whether an optimiser step has ended yet."""
        return bool(self._step_ends)

    def pause(self) -> None:
        """Stop the clock, for example during a validation pass."""
        self.end_wait()
        self._paused_at = self._elapsed_seconds()

    def resume(self) -> None:
        """Start the clock again if it is paused."""
        if self._paused_at is not None:
            self._started_at, self._paused_at = perf_counter() - self._paused_at, None

    def begin_wait(self) -> None:
        """Note that the loop asks for data. This also ends a pause."""
        self.resume()
        if self._waiting_since is None:
            self._waiting_since = self._elapsed_seconds()
            self._wait_seconds = self._wait_seconds or 0

    def end_wait(self) -> None:
        """Note that the data has come."""
        if self._waiting_since is not None:
            self._wait_seconds = (self._wait_seconds or 0) + self._elapsed_seconds() - self._waiting_since
            self._waiting_since = None

    def add_batch(self, samples: Any, items: Any, flops: Any, *, ends_step: bool = True) -> None:
        """Count a finished batch. Each amount is a number, a tensor of one number, or None if it is unknown."""
        batch = {
            "batches": 1,
            "samples": _parse_amount("samples", samples),
            "items": _parse_amount("items", items),
            "flops": _parse_amount("flops", flops),
            "wait": self._wait_seconds,
        }
        if self._wait_seconds is not None:
            self._wait_seconds = 0
        amounts, unknown_counts = self._totals.amounts.copy(), self._totals.unknown_counts.copy()
        for name, amount in batch.items():
            if amount is None:
                unknown_counts[name] += 1
            else:
                amounts[name] += amount
        self._totals = _Totals(self._elapsed_seconds(), amounts, unknown_counts)
        if ends_step:
            steps = self._step_ends
            steps.append(self._totals)
            # As in Lightning, a window of N batches has N - 1 intervals.
            while len(steps) > 2 and amounts["batches"] - steps[1].amounts["batches"] >= self._window_size - 1:
                steps.popleft()

    def metrics(
        self,
        available_flops: float | None,
        world_size: int,
        separator: str = "/",
        sum_over_ranks: Callable[[list[float]], list[float]] | None = None,
    ) -> dict[str, float]:
        """Return the totals and rates under Lightning's names, leaving out what was not measured.

        Without `sum_over_ranks`, every rank is taken to be as fast as this one.
        """
        totals = self._totals
        metrics = {"time": totals.seconds}
        metrics |= {key: totals.amounts[name] for name, key in _TOTAL_KEYS.items() if not totals.unknown_counts[name]}
        first, last = (self._step_ends[0], self._step_ends[-1]) if self._step_ends else (totals, totals)
        elapsed = max(last.seconds - first.seconds, _MIN_ELAPSED_SECONDS)
        rates = {name: (last.amounts[name] - first.amounts[name]) / elapsed for name in _AMOUNTS}
        # Every rank must take part in the sum, even one that has no rates yet.
        sums = sum_over_ranks([*rates.values()]) if sum_over_ranks else [rate * world_size for rate in rates.values()]
        global_rates = dict(zip(_AMOUNTS, sums, strict=True))
        if first is last:
            return metrics
        measured = [name for name in _AMOUNTS if first.unknown_counts[name] == last.unknown_counts[name]]
        for name in _RATE_AMOUNTS:
            if name in measured:
                metrics[f"device{separator}{name}_per_sec"] = rates[name]
                if world_size > 1:
                    metrics[f"{name}_per_sec"] = global_rates[name]
        if "flops" in measured and available_flops:
            metrics[f"device{separator}mfu"] = rates["flops"] / available_flops
        if "wait" in measured:
            metrics["input_wait_fraction"] = min(rates["wait"], 1)
            metrics["input_wait_per_batch"] = rates["wait"] / rates["batches"]
        return metrics

    def _elapsed_seconds(self) -> float:
        return perf_counter() - self._started_at if self._paused_at is None else self._paused_at


def check_settings(window_size: int, available_flops: float | None, world_size: int = 1) -> None:
    """Raise UsageError if one of a meter's settings is out of range."""
    if not isinstance(window_size, Integral) or window_size < 2:
        raise UsageError(f"window_size must be a whole number of at least 2, not {window_size!r}.")
    if not isinstance(world_size, Integral) or world_size < 1:
        raise UsageError(f"world_size must be a whole number of at least 1, not {world_size!r}.")
    if available_flops is not None and not (isinstance(available_flops, Real) and 0 < available_flops < math.inf):
        raise UsageError(f"available_flops must be one device's FLOPs a second, as in 312e12, not {available_flops!r}.")


def count_samples(batch: object) -> int | None:
    """Return the number of samples in a batch, or None if its structure does not show that."""
    try:
        count = SampleCounter().survey(batch, UNKNOWN, collated=False)
    except Exception:  # noqa: BLE001 - this reads the user's objects, and a count is not worth their training
        return None
    return count if count >= 0 else None


def _parse_amount(name: str, value: Any) -> float | None:
    """Convert an amount to a number. A negative or non-finite one becomes None, since it would spoil the totals."""
    if value is None:
        return None
    try:
        amount = int(value) if isinstance(value, Integral) else float(value)
    except (TypeError, ValueError, RuntimeError):  # torch raises RuntimeError for a tensor of several numbers
        raise UsageError(f"{name} must be one number for the whole batch, not {reprlib.repr(value)}.") from None
    return amount if 0 <= amount < math.inf else None
