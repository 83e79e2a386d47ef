"""Decide whether optional work, such as a trace or a snapshot of a batch, is affordable now."""

from __future__ import annotations

import math
from time import monotonic_ns


def slowdown_after(progress: float, halved_after: float, max_slowdown: float) -> float:
    """Return how many times rarer a measurement may become, once evidence has been gathered for `progress`.

    The result is 1 at the start, 2 at `halved_after`, and grows in step until it reaches `max_slowdown`.
    """
    return min(1 + progress / halved_after, max_slowdown)


class TimeBudget:
    """Spaces out one kind of work so that it takes at most `share` of the time.

    The share shrinks as the run grows older, as `slowdown_after` describes. `age_seconds` is how long the run had
    lasted before this budget was made. All times are nanoseconds on the monotonic clock.
    """

    def __init__(
        self,
        share: float = 1.0,
        *,
        age_seconds: float = 0.0,
        halved_after_seconds: float = math.inf,
        max_slowdown: float = math.inf,
    ) -> None:
        self.share = share
        self._run_started_ns = monotonic_ns() - int(age_seconds * 1e9)
        self._halved_after_seconds = halved_after_seconds
        self._max_slowdown = max_slowdown
        self._due_ns = 0
        self._free_runs = 0
        self._credit_ns = 0

    def allows(self, now_ns: int) -> bool:
        """Return whether the work may run now."""
        return now_ns >= self._due_ns

    def spend(self, now_ns: int, cost_ns: int) -> None:
        """Pay for one run of the work, which delays the next one unless a grant covers it."""
        self._free_runs -= 1
        if self._free_runs > 0:
            return
        self._credit_ns -= cost_ns
        if self._credit_ns <= 0:
            self._due_ns = now_ns + int(cost_ns * self.slowdown(now_ns) / self.share)

    def grant(self, *, free_runs: int = 0, credit_ns: int = 0) -> None:
        """Allow `free_runs` runs in a row, and then further ones until they have used up `credit_ns`."""
        self._due_ns, self._free_runs, self._credit_ns = 0, free_runs, credit_ns

    def postpone(self, until_ns: int) -> None:
        """Allow no run before that time, unless a grant comes first."""
        self._due_ns = until_ns

    def slowdown(self, now_ns: int) -> float:
        """Return the factor by which the run's age has shrunk the share."""
        age_seconds = (now_ns - self._run_started_ns) / 1e9
        return slowdown_after(age_seconds, self._halved_after_seconds, self._max_slowdown)
