"""A window with a clock that can be paused, and a count of each batch's samples."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable
from numbers import Integral, Real
from time import perf_counter
from typing import Any

from unstall.capture.inspection.batches import SampleCounter
from unstall.common.errors import UsageError
from unstall.runfile.codes import UNKNOWN
from unstall.throughput.window import Window


def check_settings(window_size: int, available_flops: float | None, world_size: int = 1) -> None:
    """Raises UsageError."""
    if not isinstance(window_size, Integral) or window_size < 2:
        raise UsageError(f"window_size must be a whole number of at least 2, not {window_size!r}.")
    if not isinstance(world_size, Integral) or world_size < 1:
        raise UsageError(f"world_size must be a whole number of at least 1, not {world_size!r}.")
    if available_flops is not None and not (isinstance(available_flops, Real) and 0 < available_flops < math.inf):
        raise UsageError(f"available_flops must be one device's FLOPs a second, as in 312e12, not {available_flops!r}.")


def samples_in(batch: object) -> int | None:
    """By the batch's structure; None if that does not tell."""
    try:
        count = SampleCounter().survey(batch, UNKNOWN, collated=False)
    except Exception:  # noqa: BLE001 - this reads the user's objects, and a count is not worth their training
        return None
    return count if count >= 0 else None


def _amount(name: str, value: Any) -> float | None:
    """One that cannot be is unknown, since it would spoil the totals, and so every later rate."""
    if value is None:
        return None
    try:
        amount = int(value) if isinstance(value, Integral) else float(value)
    except (TypeError, ValueError, RuntimeError):  # the last is torch's, for a tensor of several numbers
        raise UsageError(f"{name} must be one number for the whole batch, not {reprlib.repr(value)}.") from None
    return amount if 0 <= amount < math.inf else None


class Meter:
    """It runs from when it is made."""

    def __init__(self, window_size: int, clock: Callable[[], float] = perf_counter) -> None:
        self.window = Window(window_size)
        self._clock = clock
        self._origin = clock()
        self._paused_at: float | None = None
        self._waiting_since: float | None = None
        self._wait: float | None = None
        self._sees_waits = False

    def pause(self) -> None:
        """Leave out what follows, such as a validation pass."""
        self.end_wait()
        self._paused_at = self._now()

    def resume(self) -> None:
        """Go on, if paused."""
        if self._paused_at is not None:
            self._origin, self._paused_at = self._clock() - self._paused_at, None

    def begin_wait(self) -> None:
        """The loop asks for data, which also ends a pause."""
        self.resume()
        if self._waiting_since is None:
            self._waiting_since, self._sees_waits = self._now(), True

    def end_wait(self) -> None:
        """The data has come."""
        if self._waiting_since is not None:
            self._wait, self._waiting_since = (self._wait or 0) + self._now() - self._waiting_since, None

    def add(self, samples: Any, items: Any, flops: Any, *, ends_step: bool = True) -> None:
        """A batch is done. The amounts are numbers, single-number tensors, or None if unknown."""
        amounts = [_amount("samples", samples), _amount("items", items), _amount("flops", flops)]
        wait, self._wait = (self._wait or 0) if self._sees_waits else None, None
        self.window.add(self._now(), (*amounts, wait), ends_step=ends_step)

    def _now(self) -> float:
        return self._clock() - self._origin if self._paused_at is None else self._paused_at
