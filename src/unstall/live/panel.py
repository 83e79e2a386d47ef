"""Keep a few lines at the bottom of a terminal, while another program's output scrolls above them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

_SAVE, _RESTORE = "\x1b7", "\x1b8"
_WHOLE_SCREEN = "\x1b[r"


def can_show(descriptor: int) -> bool:
    """Whether it is a terminal that can move its cursor, and knows its size."""
    return os.isatty(descriptor) and os.environ.get("TERM") != "dumb" and os.get_terminal_size(descriptor).lines > 0


def reset(descriptor: int) -> None:
    """Let the whole screen scroll again, after a panel whose process has died."""
    _write(descriptor, f"{_SAVE}{_WHOLE_SCREEN}{_RESTORE}\x1b[J")


class Panel:
    """It narrows the terminal's scrolling region. Each change is one write that leaves the cursor in its place."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._height = 0
        self._size: os.terminal_size | None = None

    def draw(self, lines: Sequence[str]) -> None:
        """It grows to hold the lines, and never shrinks, so that it does not jump about."""
        if not is_in_front(self._descriptor):
            return
        size, codes = os.get_terminal_size(self._descriptor), ""
        if size != self._size:
            self.remove()
        height = min(max(len(lines), self._height), size.lines - 2)
        if height > self._height:
            # Line feeds scroll the output up if the cursor is where the panel will be. ESC D keeps its column.
            grown = height - self._height
            codes = "\x1bD" * grown + f"\x1b[{grown}A{_SAVE}\x1b[1;{size.lines - height}r{_RESTORE}"
        rows = [*lines, *[""] * height][: max(height, 0)]
        drawn = "".join(f"\x1b[{size.lines - height + at};1H\x1b[2K{row}" for at, row in enumerate(rows, 1))
        _write(self._descriptor, f"{codes}{_SAVE}\x1b[0m{drawn}{_RESTORE}")
        self._height, self._size = height, size

    def remove(self) -> None:
        """Until the next `draw`."""
        if self._height > 0:
            reset(self._descriptor)
        self._height = 0


def is_in_front(descriptor: int) -> bool:
    """A job in the background leaves the screen to the one in front."""
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:  # it is not our controlling terminal
        return True


def _write(descriptor: int, codes: str) -> None:
    with contextlib.suppress(OSError):  # it has gone
        os.write(descriptor, codes.encode(os.device_encoding(descriptor) or "utf-8", "replace"))
