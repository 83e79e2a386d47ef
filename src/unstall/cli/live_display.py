"""Show statuses and alerts to a person: in a panel on a terminal, and as plain text in a log."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence

from unstall.cli import screen
from unstall.live.outputs import Output
from unstall.live.pages import alert_lines, status_document
from unstall.live.panel import Panel, can_show_panel
from unstall.live.status import Alert, Status
from unstall.report.renderers import terminal

_DEFAULT_LOG_SECONDS = 10
_LOG_ROWS = 10
# The rows of each table and whether to show the graph, from the largest page to the smallest.
_SMALL_LAYOUTS = ((3, False), (1, False))
_ALL_LAYOUTS = ((_LOG_ROWS, True), (5, True), *_SMALL_LAYOUTS)


def create_displays(log_seconds: float | None, *, show_status: bool, owns_screen: bool) -> Iterator[Output]:
    """Yield the outputs for a person. `top` owns the screen, while `run` shares it with the program."""
    yield AlertLog()
    stream = sys.stdout if owns_screen else sys.stderr
    has_panel = show_status and can_show_panel(stream.fileno()) and not (log_seconds and owns_screen)
    if has_panel:
        yield StatusPanel(owns_screen=owns_screen)
    if log_seconds or (show_status and not has_panel):
        yield StatusLog(log_seconds or _DEFAULT_LOG_SECONDS, owns_screen=owns_screen)


class AlertLog(Output):
    """Prints each alert on stderr."""

    name = "logging alerts"

    def send_alert(self, alert: Alert) -> None:
        screen.write("\n".join(alert_lines(alert)), sys.stderr)


class StatusLog(Output):
    """Prints the status as plain text at intervals. If it owns the screen, it prints the first and the last too."""

    name = "logging the status"

    def __init__(self, interval_seconds: float, *, owns_screen: bool) -> None:
        self._interval_seconds, self._owns_screen = interval_seconds, owns_screen
        self._stream = sys.stdout if owns_screen else sys.stderr
        self._due = time.monotonic() + (0 if owns_screen else interval_seconds)

    def send_status(self, status: Status, active_alerts: Sequence[Alert]) -> None:
        now = time.monotonic()
        if not (now >= self._due if status.is_running else self._owns_screen):
            return
        self._due = max(self._due + self._interval_seconds, now)
        document = status_document(status, active_alerts, rows=_LOG_ROWS, with_graph=True)
        text = terminal.render(document, width=screen.width(self._stream), colour=False)
        try:
            screen.write(f"{time.strftime('%H:%M:%S')} {text}\n", self._stream)
        except BrokenPipeError:
            if self._owns_screen:  # as in `unstall top DIR | head`
                sys.exit(0)
            raise


class StatusPanel(Output):
    """Draws the status in up to half of the terminal. If it owns the screen, it takes all and leaves its last page."""

    name = "drawing the status"

    def __init__(self, *, owns_screen: bool) -> None:
        self._owns_screen = owns_screen
        self._stream = sys.stdout if owns_screen else sys.stderr
        self._panel = Panel(self._stream.fileno())
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            signal.signal(signal.SIGTSTP, self._suspend)

    def send_status(self, status: Status, active_alerts: Sequence[Alert]) -> None:
        height, width = os.get_terminal_size(self._stream.fileno()).lines, screen.width(self._stream)
        max_lines = height if self._owns_screen else height // 2
        for rows, with_graph in _ALL_LAYOUTS if self._owns_screen else _SMALL_LAYOUTS:
            document = status_document(status, active_alerts, rows=rows, with_graph=with_graph)
            text = terminal.render(document, width=width, colour=screen.has_colour(self._stream))
            lines = [line for line in text.splitlines() if line or self._owns_screen]
            if len(lines) < max_lines:
                break
        if status.is_running:
            self._panel.draw([screen.encodable(line, self._stream) for line in ["─" * width, *lines][:max_lines]])
        elif self._owns_screen:
            self._panel.remove()
            screen.write("\n".join(lines), self._stream)

    def close(self) -> None:
        self._panel.remove()

    def _suspend(self, *_: object) -> None:
        """Give the screen back on Ctrl-Z, and then stop as the signal would have."""
        self._panel.remove()
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._suspend)
