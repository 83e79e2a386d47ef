"""Read the file calls of one process, which capture/native/log.c wrote."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from unstall.common.errors import RunFileError
from unstall.runfile import layout, masking
from unstall.runfile.io_log import OPERATIONS, IoLog
from unstall.runfile.stream_file import check_version

_ROW = np.dtype(
    [
        *((name, "<i8") for name in ("start", "end", "file", "offset", "size")),
        *(("thread", "<i4"), ("spare", "<u2"), ("operation", "<u2")),
    ]
)
_PATH, _STACK, _SAMPLE = 101, 102, 104
_TEXT_IN_ROW = 46
_MAX_ROWS, _MAX_TEXT = 10_000_000, 4096
_NAME = re.compile(layout.IO_NAME)
_FRAME = re.compile(r'^  File "(.*)", line ([0-9]{1,9}) in (.*)\n', re.MULTILINE)


def read(path: Path) -> IoLog | None:
    """None if it is empty, or no log of ours by its name. Raises OSError, or RunFileError if it is damaged."""
    if (name := _NAME.fullmatch(path.stem)) is None or not path.is_file():
        return None
    rows = np.fromfile(path, _ROW, min(path.stat().st_size // _ROW.itemsize, _MAX_ROWS))
    if not len(rows) or not rows["operation"][0]:
        return None
    if rows["start"][:1].tobytes() != layout.MAGIC:
        raise RunFileError(f"{path} is damaged at byte 0. Restore it from a copy, or move it out of the folder.")
    check_version(path, int(rows["end"][0]))
    operations, pieces = rows["operation"], rows.view(np.uint8).reshape(-1, _ROW.itemsize)[:, :_TEXT_IN_ROW]
    places = np.flatnonzero((operations > 0) & (operations <= len(OPERATIONS)))

    def texts(kind: int) -> dict[int, str]:
        at = np.flatnonzero(operations == kind)
        at = at[np.unique(rows["file"][at], return_index=True)[1]]
        found = zip(
            at.tolist(), rows["file"][at].tolist(), np.clip(rows["size"][at], 0, _MAX_TEXT).tolist(), strict=True
        )
        return {
            about: pieces[row + 1 : row + 2 + size // _TEXT_IN_ROW].tobytes()[:size].decode(errors="replace")
            for row, about, size in found
        }

    shown, samples = {number: _frames(text) for number, text in texts(_STACK).items()}, rows[operations == _SAMPLE]
    found = zip(np.searchsorted(places, samples["offset"]).tolist(), samples["file"].tolist(), strict=True)
    stacks = {at: shown[number] for at, number in found if at < len(places) and number in shown}
    paths = {number: masking.file_name(path) for number, path in texts(_PATH).items()}
    return IoLog(name[1], int(name[2]), rows[places], paths, stacks, is_cut_short=bool(rows["size"][0]))


def _frames(text: str) -> tuple[tuple[str, int, str], ...]:
    return tuple((_unescaped(file), int(line), _unescaped(function)) for file, line, function in _FRAME.findall(text))


def _unescaped(text: str) -> str:
    """faulthandler writes ASCII only."""
    return re.sub(
        r"\\(x[0-9a-f]{2}|u[0-9a-cef][0-9a-f]{3}|U000[0-9a-f]{5})", lambda code: chr(int(code[1][1:], 16)), text
    )
