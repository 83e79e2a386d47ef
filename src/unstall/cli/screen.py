"""Print a result in the way that the stream can show."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from unstall.common.errors import UnstallError, UsageError
from unstall.runfile import masking

if TYPE_CHECKING:
    from unstall.api.formats import Shown

_PIPE_WIDTH, _MAX_WIDTH = 100, 120
_PLAIN = str.maketrans("µ█│─┌├┘", "u#|-+++")


def show(result: Shown, stream: TextIO, format: str | None = None) -> None:
    """Text is in colour on a terminal unless NO_COLOR is set, and as wide as the terminal or COLUMNS."""
    from unstall.api import formats

    if format:
        click.echo(formats.render(result, format).encode(errors="replace"), stream)
        return
    write(formats.render(result, "text", width=width(stream), colour=has_colour(stream)), stream)


def width(stream: TextIO) -> int:
    """The columns to fill."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal():
        return min(int(columns) or _PIPE_WIDTH, _MAX_WIDTH)
    return min((stream.isatty() and os.get_terminal_size(stream.fileno()).columns) or _PIPE_WIDTH, _MAX_WIDTH)


def has_colour(stream: TextIO) -> bool:
    """Whether colours are wanted and can be shown."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def announce(folder: Path, command: str) -> None:
    """Say on stderr where a run went."""
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    purpose = "To see this again" if command == "report" else "To rank them"
    write(f"\nRecorded. {purpose}: unstall {command} {shlex.quote(str(shown))}\n", sys.stderr)


def announce_rows(prefix: str | None) -> None:
    """Say on stderr where --csv has put them."""
    if prefix is not None:
        from unstall.report.breakdown import SUFFIX

        write(f"Added rows to {prefix}{SUFFIX}.", sys.stderr)


def write(text: str, stream: TextIO) -> None:
    """Print a line."""
    stream.write(encodable(text, stream) + "\n")
    stream.flush()


def encodable(text: str, stream: TextIO) -> str:
    """With stand-ins for what the stream's encoding lacks."""
    if stream.encoding.lower().startswith("utf"):
        return text
    return text.translate(_PLAIN).encode(stream.encoding, "replace").decode(stream.encoding)


def refuse(error: UnstallError) -> int:
    """Print the message, and return the exit status."""
    click.echo(f"unstall: error: {without_secrets(str(error))}", err=True)
    return status_of(error)


def without_secrets(message: str) -> str:
    """Mask what a message repeats of this command's arguments. A path that exists is no secret."""
    masked: dict[str, str] = {}
    for word, shown in zip(sys.argv[1:], masking.command(sys.argv[1:], lenient=True), strict=True):
        if not os.path.exists(word) and not os.path.exists(word.partition("=")[2]):
            masked |= {shlex.quote(word): shlex.quote(shown), word: shown}
    return masking.echoes(message, masked)


def status_of(error: UnstallError) -> int:
    """The exit status."""
    return 2 if isinstance(error, UsageError) else 1
