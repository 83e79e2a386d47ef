"""Read the source lines that a run names. The run may be someone else's, so its paths are not trusted."""

from __future__ import annotations

import calendar
import importlib.util
import os
import stat
import time
import tokenize
from dataclasses import dataclass

from unstall.common.masking.source_code import mask_source_lines

_MAX_FILE_MIB = 2
_MAX_COLUMNS = 200
_LINES_BEFORE = 5
_LINES_AFTER = 3
_NOT_SOURCE = "It is no plain .py file, so it was not read."
_EDITED = "The file is newer than the run, so these may not be the lines that ran."


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    """A few lines of a source file. `caution` says why they may be wrong, or why there are none."""

    first_line: int = 1
    lines: tuple[str, ...] = ()
    caution: str = ""


def read_excerpt(file: str, line: int, run_created: str | None) -> Excerpt:
    """Return the lines around `line`, with secrets masked. `run_created` is the time in the run's manifest."""
    first_line = max(line - _LINES_BEFORE, 1)
    try:
        real_path = os.path.realpath(file)
        if not (os.path.isabs(file) and file.endswith(".py") and real_path.endswith(".py")):
            return Excerpt(caution=_NOT_SOURCE)
        status = os.stat(real_path)
        if not stat.S_ISREG(status.st_mode):
            return Excerpt(caution=_NOT_SOURCE)
        if status.st_size > _MAX_FILE_MIB * 2**20:
            return Excerpt(caution=f"The file is over {_MAX_FILE_MIB} MiB, so it was not read.")
        with open(real_path, "rb") as source:
            lines = importlib.util.decode_source(source.read(status.st_size)).removesuffix("\n").split("\n")
        masked = mask_source_lines(lines, first_line, line + _LINES_AFTER)
    except (FileNotFoundError, NotADirectoryError):
        return Excerpt(caution="The file is missing here. Make the report where the program ran to see its lines.")
    except OSError as error:
        return Excerpt(caution=f"The file cannot be read: {error.strerror}.")
    except (ValueError, SyntaxError, LookupError, tokenize.TokenError):
        return Excerpt(caution="The file is not readable as Python source.")
    if not 1 <= line <= len(lines):
        return Excerpt(caution=f"The file has no line {line} any more.")
    return Excerpt(
        first_line=first_line,
        lines=tuple(text.expandtabs(4)[:_MAX_COLUMNS] for text in masked),
        caution=_EDITED if run_created and _is_later(status.st_mtime, run_created) else "",
    )


def _is_later(unix_seconds: float, timestamp: str) -> bool:
    """Return whether a time lies after the whole second that a manifest's timestamp names."""
    try:
        return unix_seconds > calendar.timegm(time.strptime(timestamp, "%Y-%m-%dT%H:%M:%SZ")) + 1
    except ValueError:
        return False
