"""CSV files as spreadsheets save them: reading one, and appending to one without touching what it holds."""

from __future__ import annotations

import contextlib
import csv
import fcntl
import io
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from unstall.common.errors import RunFileError, UsageError

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20
_HEAD_BYTES = 1 << 20
_FRACTION = re.compile(r"-?\d+([.,])\d+")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


class Header(NamedTuple):
    """Where a table begins."""

    delimiter: str
    row: int
    columns: list[str]


def rows_of(text: str, delimiter: str) -> Iterator[list[str]]:
    """Without the spaces around each cell. Raises csv.Error."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return ([cell.strip() for cell in row] for row in reader)


def find_header(text: str, fits: Callable[[list[str]], bool]) -> Header | None:
    """The first row that fits, below any title, and by whichever delimiter gives it most columns."""
    found: list[Header] = []
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            rows = enumerate(itertools.islice(rows_of(text[:_HEAD_BYTES], delimiter), _TITLE_ROWS))
            found += itertools.islice((Header(delimiter, at, row) for at, row in rows if fits(row)), 1)
    return max(found, key=lambda header: len(header.columns), default=None)


def append(path: Path, columns: Sequence[str], rows: Sequence[Mapping[str, object]]) -> None:
    """In the file's own delimiter, order and encoding. With no rows, this only checks that it would work."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not rows and not path.exists():
            if not os.access(path.parent, os.W_OK):
                raise PermissionError(0, "Permission denied")
            return
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a plain file. Choose another --csv prefix.")
        with path.open("a+b", buffering=0) as file:
            with contextlib.suppress(OSError):  # many cluster file systems have no such lock
                fcntl.flock(file, fcntl.LOCK_EX)
            size = os.fstat(file.fileno()).st_size
            data = _addition(path, file.fileno(), size, columns, rows)
            try:
                while rows and data:
                    data = data[file.write(data) :]
                os.fsync(file.fileno())
            except BaseException:
                file.truncate(size)  # half a row would spoil the next writer's
                raise
    except OSError as error:
        raise RunFileError(f"Cannot write {path}: {error.strerror}. Choose another --csv prefix.") from error


def _addition(
    path: Path, descriptor: int, size: int, columns: Sequence[str], rows: Sequence[Mapping[str, object]]
) -> bytes:
    head = os.pread(descriptor, _HEAD_BYTES, 0)
    encoding: str = json.detect_encoding(head)
    text = head.decode(encoding, "replace")
    # The mark at the start of the file must not come again.
    encoding = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le" if head[:1] == b"\xff" else "utf-16-be"}.get(
        encoding, encoding
    )
    encoding = "cp1252" if encoding == "utf-8" and "\ufffd" in text[:-1] else encoding  # as Excel saves by default
    wanted = {column.casefold(): column for column in columns}
    header = find_header(text, lambda row: sorted(cell.casefold() for cell in row if cell) == sorted(wanted))
    if header is None and (text.strip() or size > _HEAD_BYTES):
        raise UsageError(
            f"{path} has other columns than unstall writes, and was left as it is. Choose another --csv prefix."
        )
    delimiter, _, order = header or Header(",", 0, list(columns))
    newline = next(iter(re.findall(r"\r\n|\n|\r", text[:_HEAD_BYTES])[:1]), "\n")
    tail = os.pread(descriptor, 4, max(size - 4, 0)).decode(encoding, "replace")
    names = [wanted.get(cell.casefold(), "") for cell in order]
    fractions = [at for at, name in enumerate(names) if any(isinstance(row.get(name), float) for row in rows)]
    decimal = _decimal_mark(text, delimiter, fractions)
    if size <= _HEAD_BYTES and text.count('"') % 2:
        raise UsageError(f"{path} has a quote that is never closed, and was left as it is. Mend its last rows.")
    output = io.StringIO(newline if text.strip() and not tail.endswith(("\n", "\r")) else "", newline="")
    output.seek(0, os.SEEK_END)
    writer = csv.writer(output, delimiter=delimiter, lineterminator=newline)
    writer.writerows([columns] * (header is None))
    writer.writerows([_cell(row.get(name), decimal) for name in names] for row in rows)
    return output.getvalue().encode(encoding, "replace")


def _decimal_mark(text: str, delimiter: str, columns: list[int]) -> str:
    """Return the one that the file has in these columns. A label such as `0,1` in another has no say."""
    if delimiter == ",":
        return "."
    marks: Counter[str] = Counter()
    with contextlib.suppress(csv.Error):  # the text may stop in mid-row
        for row in rows_of(text, delimiter):
            marks.update(found[1] for at in columns if at < len(row) and (found := _FRACTION.fullmatch(row[at])))
    return "," if marks[","] > marks["."] or (delimiter == ";" and not marks["."]) else "."


def _cell(value: object, decimal: str) -> str:
    if isinstance(value, str):
        value = re.sub(r"[\x00-\x1f]", " ", value)
        return f"'{value}" if _FORMULA.match(value) else value  # or a spreadsheet would run it
    return "" if value is None else repr(round(value, 6) if isinstance(value, float) else value).replace(".", decimal)
