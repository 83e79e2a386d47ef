"""Print results and messages in a form that the stream can show."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from unstall.common.errors import UnstallError, UsageError
from unstall.common.masking.text import mask_command, mask_echoes

if TYPE_CHECKING:
    from unstall.api.rendering import Result
    from unstall.report.document import Document

_DEFAULT_WIDTH = 100
# Longer lines of prose are hard to read, however wide the terminal is.
_MAX_WIDTH = 120
_ASCII_STAND_INS = str.maketrans("µ█│─┌├┘", "u#|-+++")


def show(result: Result | Document, stream: TextIO, format: str | None = None) -> None:
    """Print a result or a document: in `format` as UTF-8, or else as text that fits the stream."""
    from unstall.api.rendering import render_as

    if format:
        click.echo(render_as(result, format).encode(errors="replace"), stream)
    else:
        write(render_as(result, "text", width=width(stream), colour=has_colour(stream)), stream)


def width(stream: TextIO) -> int:
    """Return the number of columns to fill: COLUMNS if it is set, or else the terminal's width."""
    if (setting := os.environ.get("COLUMNS", "")).isdecimal():
        columns = int(setting)
    else:
        columns = os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0
    return min(columns or _DEFAULT_WIDTH, _MAX_WIDTH)


def has_colour(stream: TextIO) -> bool:
    """Return whether the stream is a terminal that shows colours, and the user has not set NO_COLOR."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def announce_folder(folder: Path, command: str) -> None:
    """Say on stderr that a run was recorded, and how `command` opens its folder."""
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    purpose = "To see this again" if command == "report" else "To rank them"
    write(f"\nRecorded. {purpose}: unstall {command} {shlex.quote(str(shown))}\n", sys.stderr)


def announce_rows(prefix: str | None) -> None:
    """Say on stderr which file `--csv` added its rows to, if it was given."""
    if prefix is not None:
        from unstall.report.breakdown import SUFFIX

        write(f"Added rows to {prefix}{SUFFIX}.", sys.stderr)


def write(text: str, stream: TextIO) -> None:
    """Print text and a line break, and flush the stream."""
    stream.write(encodable(text, stream) + "\n")
    stream.flush()


def encodable(text: str, stream: TextIO) -> str:
    """Return the text with stand-ins for the characters that the stream's encoding lacks."""
    if stream.encoding.lower().startswith("utf"):
        return text
    return text.translate(_ASCII_STAND_INS).encode(stream.encoding, "replace").decode(stream.encoding)


def print_error(error: UnstallError) -> int:
    """Print an error on stderr, and return the exit status for it."""
    click.echo(f"unstall: error: {without_secrets(str(error))}", err=True)
    return exit_status(error)


def without_secrets(message: str) -> str:
    """Mask the secrets that a message repeats from this command's arguments. A path that exists is no secret."""
    replacements: dict[str, str] = {}
    for word, masked in zip(sys.argv[1:], mask_command(sys.argv[1:], lenient=True), strict=True):
        if not os.path.exists(word) and not os.path.exists(word.partition("=")[2]):
            replacements |= {shlex.quote(word): shlex.quote(masked), word: masked}
    return mask_echoes(message, replacements)


def exit_status(error: UnstallError) -> int:
    """Return 2 for a wrong use of the command, and 1 for any other error."""
    return 2 if isinstance(error, UsageError) else 1
