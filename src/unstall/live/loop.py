"""Take readings until a run ends, and hand them to those who show them."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from operator import methodcaller
from pathlib import Path

from unstall.common.masking.text import mask_text
from unstall.live.alerts import Alerts
from unstall.live.follower import Follower
from unstall.live.status import Alert, Status, Thresholds

_CORE_SHARE, _DETAIL_SHARE = 0.012, 0.005
_MAX_PAUSE = 30


class Outlet:
    """Somewhere that readings or alerts go. `name` is for the warning if it fails."""

    name: str

    def alert(self, alert: Alert) -> None:
        """One has fired or cleared."""

    def show(self, status: Status, active: Sequence[Alert]) -> None:
        """A reading, with the alerts that have not cleared."""

    def close(self) -> None:
        """There will be no more."""


class _Pace:
    """Spaces the readings so that they take a fixed part of a core, and those in detail another."""

    def __init__(self, least: float) -> None:
        self._least = least
        self._cost = self._began = self._detail_due = 0.0
        self._in_detail = False
        self._count = 0

    def begin(self) -> bool:
        """Whether this reading is in detail. No two in a row are, so that the cost of the rest stays known."""
        self._began, self._count = time.thread_time(), self._count + 1
        self._in_detail = not self._in_detail and time.monotonic() >= self._detail_due
        return self._in_detail

    def end(self) -> float:
        """The seconds until the next."""
        cost = time.thread_time() - self._began
        if not self._in_detail:
            self._cost = (self._cost + cost) / 2
        elif self._count > 1:  # the first catches up with the run so far
            self._detail_due = time.monotonic() + (cost - self._cost) / _DETAIL_SHARE
        return min(max(self._least, self._cost / _CORE_SHARE), _MAX_PAUSE)


def _sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return False


def follow(
    folder: Path,
    outlets: Sequence[Outlet],
    thresholds: Thresholds,
    *,
    window: float,
    memory_limit: int | None = None,
    wait: Callable[[float], bool] | None = None,
) -> None:
    """`wait` passes the time, and returns whether the run has ended."""
    alerts, failed, has_ended = Alerts(thresholds), set(), False

    def to_all(give: Callable[[Outlet], None]) -> None:
        for outlet in outlets:
            try:
                give(outlet)
            except Exception as error:  # noqa: BLE001 - the user's callback or a full disk must not end the others
                if outlet not in failed:
                    failed.add(outlet)
                    cause = mask_text(repr(error))
                    print(f"unstall: warning: {outlet.name} failed: {cause}. Following goes on.", file=sys.stderr)

    try:
        follower, pace = Follower(folder, window, memory_limit), _Pace(min(window / 4, 1))
        while True:
            status = follower.read(has_ended=has_ended, in_detail=pace.begin())
            for alert in alerts.update(status, time.time()):
                to_all(methodcaller("alert", alert))
            to_all(methodcaller("show", status, list(alerts.active.values())))
            if not status.is_running:
                return
            has_ended = (wait or _sleep)(pace.end())
    finally:
        to_all(methodcaller("close"))
