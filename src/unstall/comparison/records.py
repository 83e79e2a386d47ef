"""Read the user's own metrics from Python records, or from a JSON or CSV file. docs/compare.md gives the forms."""

from __future__ import annotations

import csv
import dataclasses
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from unstall.common import sheets
from unstall.common.errors import RunFileError, UsageError
from unstall.comparison import record_rows
from unstall.comparison.record_rows import MAX_VALUES, Row
from unstall.comparison.result import Result

MAX_BYTES = 64 << 20
_SPARE_LINES = 1000  # for titles, headings and comments
_FENCE = re.compile(r"^```\w*(?=\r?$)", re.MULTILINE)  # left from pasting
_SPACE = re.compile(r"\s*")


def from_objects(records: Iterable[object], labels: Collection[str]) -> list[Result]:
    """Mappings, dataclasses or named tuples. `labels` are columns that are tags even if they hold numbers."""
    rows = (Row(f"Record {number}", _fields(record, f"Record {number}")) for number, record in enumerate(records, 1))
    return record_rows.results(rows, os.urandom(8).hex(), labels, "The list")


def from_file(path: Path, labels: Collection[str]) -> list[Result]:
    """JSON, JSON Lines or CSV, whatever its name."""
    try:
        with path.open("rb") as file:
            data, status = file.read(MAX_BYTES + 1), os.fstat(file.fileno())
    except OSError as error:
        raise RunFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a file of metrics. Split it.")
    try:
        text = data.decode(json.detect_encoding(data)).replace("\xa0", " ")
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UsageError(f"{path}, line {line} is not UTF-8 text. Save it as JSON or as CSV in UTF-8.") from error
    text = _FENCE.sub("", text)
    rows = _json_rows(path, text) if text.lstrip().startswith(("[", "{")) else _csv_rows(path, text)
    # A file that is written anew is another sitting, even with the same figures.
    return record_rows.results(rows, f"{status.st_ino:x}-{status.st_mtime_ns:x}", labels, str(path))


def _fields(record: Any, place: str) -> dict[str, Any]:
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        record = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    elif hasattr(record, "_asdict"):
        record = record._asdict()
    if not isinstance(record, Mapping):
        raise UsageError(f'{place} is of type {type(record).__name__}. Write each as {{"name": "a", "accuracy": 0.9}}.')
    return {record_rows.storable(key): value for key, value in record.items()}


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    # Decoding takes thirty times the file's size. A record is at most itself, its tags, its metrics and a list.
    if text.count("{") + text.count("[") > 4 * MAX_VALUES:
        raise record_rows.too_many(str(path))
    decoder, values, at = json.JSONDecoder(), [], 0
    try:
        while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = decoder.raw_decode(text, at)
            values.append(value)
            if len(values) > MAX_VALUES:
                raise record_rows.too_many(str(path))
    except (ValueError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise UsageError(f"{path} is not valid JSON: {problem}. Mend it there.") from error
    if len(values) == 1 and isinstance(top := values[0], dict):
        if "schema" in top and "verdict" in top:
            raise UsageError(f"{path} is a printed report. Give the folder of its run, or keep the run in a history.")
        if (
            len(top) == 1
            and isinstance(inner := next(iter(top.values())), list)
            and all(type(x) is dict for x in inner)
        ):
            values = inner
        elif top and "metrics" not in top and all(isinstance(inner, dict) for inner in top.values()):
            values = [{"name": name, **inner} for name, inner in top.items()]
    records = [record for value in values for record in (value if isinstance(value, list) else [value])]
    if len(records) > MAX_VALUES:
        raise record_rows.too_many(str(path))
    for number, record in enumerate(records, 1):
        yield Row(f"{path}, record {number}", _fields(record, f"{path}, record {number}"))


def _csv_rows(path: Path, text: str) -> Iterator[Row]:
    header = sheets.find_header(text, lambda row: sum(map(bool, row)) > 1 and "name" in map(record_rows.role_of, row))
    if header is None and path.suffix in (".json", ".jsonl"):
        raise UsageError(f'{path} does not begin with [ or {{. Write it as: [{{"name": "a", "accuracy": 0.9}}]')
    if header is None:
        raise UsageError(f"{path} has no row of headings with `name` and a metric. Begin it as: name,accuracy")
    if twice := [column for column, count in Counter(header.columns).items() if column and count > 1]:
        raise UsageError(f"{path} has the column {twice[0]} twice. Rename one.")
    if max(text.count("\n"), text.count("\r")) > MAX_VALUES + _SPARE_LINES:
        raise record_rows.too_many(str(path))
    number = 0
    try:
        for number, cells in enumerate(sheets.rows_of(text, header.delimiter), 1):
            is_comment = bool(cells) and cells[0].startswith("#") and not any(cells[1:])
            if number <= header.row + 1 or not any(cells) or is_comment or cells == header.columns:
                continue
            if any(cells[len(header.columns) :]):
                raise UsageError(
                    f"{path}, row {number} has more cells than there are headings. Quote those with commas."
                )
            fields = {column: cell for column, cell in zip(header.columns, cells, strict=False) if column}
            yield Row(f"{path}, row {number}", fields, header.delimiter)
    except csv.Error as error:
        raise UsageError(f"{path}, row {number + 1} is not valid CSV: {error}. Check its quotes.") from error
