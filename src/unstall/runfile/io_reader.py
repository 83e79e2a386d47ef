"""Read the log of one process's file calls, which capture/native/log.c wrote."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from unstall.common.errors import RunFileError
from unstall.common.masking.words import mask_file_name
from unstall.runfile import layout
from unstall.runfile.codes import OPERATIONS
from unstall.runfile.run import CallerFrame, IoLog
from unstall.runfile.stream_reader import check_version

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_ROW = np.dtype(
    [
        *((name, "<i8") for name in ("start", "end", "file", "offset", "size")),
        *(("thread", "<i4"), ("spare", "<u2"), ("operation", "<u2")),
    ]
)
# The `operation` codes of the rows that are not calls. docs/development.md says what their columns hold.
_PATH_ROW, _STACK_ROW, _STACK_SAMPLE_ROW = 101, 102, 104
_TEXT_BYTES_PER_ROW = 46  # all of a row but its `operation`
# These limits keep a damaged or hostile log from exhausting the memory.
_MAX_ROWS, _MAX_TEXT_BYTES = 10_000_000, 4096
_LOG_NAME = re.compile(layout.IO_NAME)
_TRACEBACK_LINE = re.compile(r'^  File "(.*)", line ([0-9]{1,9}) in (.*)\n', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-cef][0-9a-f]{3}|U000[0-9a-f]{5})")


def read_io_log(path: Path) -> IoLog | None:
    """Read a file-call log. Return None if the file is empty or is not named as a log.

    Raise OSError if it cannot be read, and RunFileError if it is damaged.
    """
    if (name := _LOG_NAME.fullmatch(path.stem)) is None or not path.is_file():
        return None
    rows = np.fromfile(path, _ROW, min(path.stat().st_size // _ROW.itemsize, _MAX_ROWS))
    if not len(rows) or not (header := rows[0])["operation"]:
        return None
    if header["start"].tobytes() != layout.MAGIC:
        raise RunFileError(f"{path} is damaged at byte 0. Restore it from a copy, or move it out of the folder.")
    check_version(path, int(header["end"]))
    host, pid = name.groups()
    call_rows = np.flatnonzero((rows["operation"] > 0) & (rows["operation"] <= len(OPERATIONS)))
    paths = {number: mask_file_name(text) for number, text in _read_texts(rows, _PATH_ROW).items()}
    stacks = _read_stacks(rows, call_rows)
    return IoLog(host, int(pid), rows[call_rows], paths, stacks, is_cut_short=bool(header["size"]))


def _read_texts(rows: RowArray, operation: int) -> dict[int, str]:
    """Return the paths or the tracebacks by their numbers. Each text fills the rows after the one that announces it."""
    row_bytes = rows.view(np.uint8).reshape(-1, _ROW.itemsize)[:, :_TEXT_BYTES_PER_ROW]
    announcements = np.flatnonzero(rows["operation"] == operation)
    numbers, first_uses = np.unique(rows["file"][announcements], return_index=True)
    announcements = announcements[first_uses]
    sizes = np.clip(rows["size"][announcements], 0, _MAX_TEXT_BYTES)
    return {
        number: row_bytes[row + 1 : row + 2 + size // _TEXT_BYTES_PER_ROW].tobytes()[:size].decode(errors="replace")
        for number, row, size in zip(numbers.tolist(), announcements.tolist(), sizes.tolist(), strict=True)
    }


def _read_stacks(rows: RowArray, call_rows: RowArray) -> dict[int, tuple[CallerFrame, ...]]:
    """Return the sampled Python stacks, by the index of their call among the calls."""
    stacks = {number: _parse_traceback(text) for number, text in _read_texts(rows, _STACK_ROW).items()}
    samples = rows[rows["operation"] == _STACK_SAMPLE_ROW]
    call_indexes = np.searchsorted(call_rows, samples["offset"]).tolist()
    return {
        index: stacks[number]
        for index, number in zip(call_indexes, samples["file"].tolist(), strict=True)
        if index < len(call_rows) and number in stacks
    }


def _parse_traceback(text: str) -> tuple[CallerFrame, ...]:
    lines = _TRACEBACK_LINE.findall(text)
    return tuple(CallerFrame(_unescape(file), int(line), _unescape(function)) for file, line, function in lines)


def _unescape(text: str) -> str:
    """Restore the characters that faulthandler escaped, since it writes only ASCII."""
    return _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), text)
