"""Show readings and alerts to a person: in a panel on a terminal, and as plain text in a log."""

from __future__ import annotations

import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import TextIO

from unstall.cli import screen
from unstall.live import pages, panel
from unstall.live.loop import Outlet
from unstall.live.status import Alert, Status
from unstall.report.renderers import terminal
from unstall.report.renderers.terminal import _text

_LOG_ROWS = 10


class AlertLog(Outlet):
    """On stderr."""

    name = "logging alerts"

    def alert(self, alert: Alert) -> None:
        """With its time."""
        screen.write("\n".join(_text(line).plain for line in pages.alert_lines(alert)), sys.stderr)


class StatusLog(Outlet):
    """Plain text every so many seconds. With `to_the_end`, the last reading too."""

    name = "logging the status"

    def __init__(self, stream: TextIO, seconds: float, *, to_the_end: bool) -> None:
        self._stream, self._seconds, self._to_the_end = stream, seconds, to_the_end
        self._due = time.monotonic() + (0 if to_the_end else seconds)

    def show(self, status: Status, active: Sequence[Alert]) -> None:
        """If it is due."""
        now = time.monotonic()
        is_due = now >= self._due if status.is_running else self._to_the_end
        if is_due:
            self._due = max(self._due + self._seconds, now)
            page = pages.of_status(status, active, rows=_LOG_ROWS, with_graph=True)
            shown = terminal.render(page, width=screen.width(self._stream), colour=False)
            try:
                screen.write(f"{time.strftime('%H:%M:%S')} {shown}\n", self._stream)
            except BrokenPipeError:
                if self._to_the_end:  # as in `unstall top DIR | head`
                    sys.exit(0)
                raise


class StatusPanel(Outlet):
    """It takes up to `share` of the terminal's height. With `to_the_end`, the last reading stays on the screen."""

    name = "drawing the status"

    def __init__(self, stream: TextIO, share: float, *, to_the_end: bool) -> None:
        self._stream, self._share, self._to_the_end = stream, share, to_the_end
        self._panel = panel.Panel(stream.fileno())
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            signal.signal(signal.SIGTSTP, self._suspend)

    def show(self, status: Status, active: Sequence[Alert]) -> None:
        """With as many rows as fit."""
        room = math.floor(os.get_terminal_size(self._stream.fileno()).lines * self._share)
        width = screen.width(self._stream)
        for rows, with_graph in ((_LOG_ROWS, True), (5, True), (3, False), (1, False))[2 * (not self._to_the_end) :]:
            page = pages.of_status(status, active, rows=rows, with_graph=with_graph)
            lines = terminal.render(page, width=width, colour=screen.has_colour(self._stream)).splitlines()
            if len(lines := lines if self._to_the_end else [line for line in lines if line]) < room:
                break
        if status.is_running:
            self._panel.draw([screen.encodable(line, self._stream) for line in ["─" * width, *lines][:room]])
        elif self._to_the_end:
            self._panel.remove()
            screen.write("\n".join(lines), self._stream)

    def close(self) -> None:
        """Give the rows back."""
        self._panel.remove()

    def _suspend(self, *_: object) -> None:
        """On Ctrl-Z."""
        self._panel.remove()
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._suspend)
