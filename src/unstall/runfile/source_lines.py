"""Read the source lines that a run names. The run may be someone else's, so its paths are not trusted."""

from __future__ import annotations

import importlib.util
import os
import stat
import tokenize

from unstall.analysis.timeline.views.records import Excerpt
from unstall.runfile import source_literals

_MAX_BYTES, _MAX_COLUMNS = 2 << 20, 200
_BEFORE, _AFTER = 5, 3
_NOT_SOURCE = "It is no plain .py file, so it was not read."


def read(file: str, line: int, began: float | None) -> Excerpt:
    """The lines around one, masked. `began` is when the run did, in seconds since 1970."""
    try:
        real = os.path.realpath(file)
        if not (os.path.isabs(file) and file.endswith(".py") and real.endswith(".py")):
            return Excerpt(caution=_NOT_SOURCE)
        if not stat.S_ISREG((status := os.stat(real)).st_mode):
            return Excerpt(caution=_NOT_SOURCE)
        if status.st_size > _MAX_BYTES:
            return Excerpt(caution=f"The file is over {_MAX_BYTES >> 20} MiB, so it was not read.")
        with open(real, "rb") as opened:
            lines = importlib.util.decode_source(opened.read(status.st_size)).removesuffix("\n").split("\n")
        first = max(line - _BEFORE, 1)
        shown = source_literals.masked(lines, first, line + _AFTER)
    except (FileNotFoundError, NotADirectoryError):
        return Excerpt(caution="The file is missing here. Make the report where the program ran to see its lines.")
    except OSError as error:
        return Excerpt(caution=f"The file cannot be read: {error.strerror}.")
    except (ValueError, SyntaxError, LookupError, tokenize.TokenError):
        return Excerpt(caution="The file is not readable as Python source.")
    if not 1 <= line <= len(lines):
        return Excerpt(caution=f"The file has no line {line} any more.")
    is_newer = began is not None and status.st_mtime > began
    return Excerpt(
        first=first,
        lines=tuple(text.expandtabs(4)[:_MAX_COLUMNS] for text in shown),
        caution="The file is newer than the run, so these may not be the lines that ran." if is_newer else "",
    )
