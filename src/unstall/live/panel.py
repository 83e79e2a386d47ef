"""Keep a few lines at the bottom of a terminal, while another program's output scrolls above them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_SCROLL_WHOLE_SCREEN, _ERASE_BELOW, _ERASE_LINE, _PLAIN_STYLE = "\x1b[r", "\x1b[J", "\x1b[2K", "\x1b[0m"
_LINE_DOWN = "\x1bD"  # unlike a line feed, this keeps the cursor's column
# A terminal ignores a scrolling region of fewer lines.
_MIN_SCROLLING_LINES = 2


def can_show_panel(descriptor: int) -> bool:
    """Return whether the descriptor is a terminal that can move its cursor, and knows its size."""
    return os.isatty(descriptor) and os.environ.get("TERM") != "dumb" and os.get_terminal_size(descriptor).lines > 0


def is_foreground_job(descriptor: int) -> bool:
    """Return whether this job may draw on the terminal. One in the background leaves it to the job in front."""
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:  # it is not our controlling terminal
        return True


def erase_panel(descriptor: int) -> None:
    """Let the whole screen scroll again. This also works for a panel whose process has died."""
    _write(descriptor, f"{_SAVE_CURSOR}{_SCROLL_WHOLE_SCREEN}{_RESTORE_CURSOR}{_ERASE_BELOW}")


class Panel:
    """The lines below the terminal's scrolling region. Each change is one write that leaves the cursor in place."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._height = 0
        self._terminal_size: os.terminal_size | None = None

    def draw(self, lines: Sequence[str]) -> None:
        """Show the lines. The panel grows to hold them, and never shrinks, so that it does not jump about."""
        if not is_foreground_job(self._descriptor):
            return
        size = os.get_terminal_size(self._descriptor)
        if size != self._terminal_size:
            self.remove()
        height = max(min(max(len(lines), self._height), size.lines - _MIN_SCROLLING_LINES), 0)
        scrolling_lines, codes = size.lines - height, ""
        if (growth := height - self._height) > 0:
            # Moving down and up again scrolls the program's output away from where the panel will be.
            codes = f"{_LINE_DOWN * growth}\x1b[{growth}A{_SAVE_CURSOR}\x1b[1;{scrolling_lines}r{_RESTORE_CURSOR}"
        padded = [*lines, *[""] * height][:height]
        drawn = "".join(f"\x1b[{row};1H{_ERASE_LINE}{line}" for row, line in enumerate(padded, scrolling_lines + 1))
        _write(self._descriptor, f"{codes}{_SAVE_CURSOR}{_PLAIN_STYLE}{drawn}{_RESTORE_CURSOR}")
        self._height, self._terminal_size = height, size

    def remove(self) -> None:
        """Give the lines back to the terminal, until the next `draw`."""
        if self._height:
            erase_panel(self._descriptor)
        self._height = 0


def _write(descriptor: int, codes: str) -> None:
    with contextlib.suppress(OSError):  # the terminal has gone
        os.write(descriptor, codes.encode(os.device_encoding(descriptor) or "utf-8", "replace"))
