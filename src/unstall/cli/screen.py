"""Print a report in the way that the stream can show."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from unstall.model.report import Report

_PIPE_WIDTH, _MAX_WIDTH = 100, 120


def show(report: Report, stream: TextIO) -> None:
    """In colour on a terminal unless NO_COLOR is set, and as wide as the terminal or COLUMNS."""
    from unstall.report import terminal

    on_terminal = stream.isatty()
    columns = os.environ.get("COLUMNS", "")
    width = int(columns) if columns.isdecimal() else os.get_terminal_size(stream.fileno()).columns if on_terminal else 0
    colour = on_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    write(terminal.render(report, width=min(width or _PIPE_WIDTH, _MAX_WIDTH), colour=colour), stream)


def write(text: str, stream: TextIO) -> None:
    """Print a line, with stand-ins for what the stream's encoding lacks."""
    if not stream.encoding.lower().startswith("utf"):
        text = text.replace("µs", "us").encode(stream.encoding, "replace").decode(stream.encoding)
    print(text, file=stream, flush=True)
