"""Follow a growing run from Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from unstall.common.errors import UsageError
from unstall.live.alerts import parse_thresholds
from unstall.live.follower import DEFAULT_WINDOW, check_window, follow_run
from unstall.live.outputs import AlertCallback
from unstall.live.status import Alert


def follow(
    folder: str | os.PathLike[str],
    on_alert: Callable[[Alert], object],
    *,
    alerts: Mapping[str, float | None] | None = None,
    window: float = DEFAULT_WINDOW,
) -> None:
    """Call `on_alert` as alerts fire and clear, and return when the run has ended.

    `alerts` changes thresholds by name, in seconds and fractions of 1; None turns one off.
    """
    if not callable(on_alert):
        raise UsageError(f"on_alert is a {type(on_alert).__name__}. Give a function that takes an unstall.Alert.")
    thresholds = parse_thresholds(alerts or {})
    follow_run(Path(folder), [AlertCallback(on_alert)], thresholds, window_seconds=check_window(window))
