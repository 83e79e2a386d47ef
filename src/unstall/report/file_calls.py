"""Build the blocks that show the file calls which `--io` recorded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from unstall.analysis.result import FileCalls, Loader, LoaderIo, Report
from unstall.common import units
from unstall.report.document import Block, Heading, Table

_COLUMNS = ("time", "files", "opens", "stats", "reads", "read", "written", "request", "in order", "median", "p99")
_DROPPED_FIRST = ("files", "median", "written", "stats", "opens", "p99", "in order", "request")
_MAX_NAME_CHARACTERS = 44
# Calls get a row from this share of the time or of the bytes. Those that move next to no data need the larger share.
_MIN_SHARE = 0.01
_MIN_SHARE_WITHOUT_DATA = 0.1
# Libraries read a few bytes here and there, to test a file's kind.
_MAX_PROBE_BYTES = 100
# Imports stat the few folders on Python's path again and again, and open none of them.
_MAX_IMPORT_FOLDERS = 20


def run_blocks(report: Report, loader: Loader | None, rows: int) -> list[Block]:
    """List the loader's file calls by stage, and the run's costliest files, by kind if they are many."""
    total = report.io.calls
    if total is None:
        return []
    counts = ", ".join(f"{count:,} {name}" for name, count in total.operations.items())
    blocks: list[Block] = [Heading("File calls", f"{counts}, in {units.duration(total.seconds)}" if counts else "none")]
    if loader:
        blocks += loader_blocks(loader, rows)
    kinds = _select_notable(filter(_is_data, report.io.kinds), total)
    files = _select_notable(filter(_is_data, report.io.files), total)
    if kinds:
        by_kind = not files or any(kind.files > rows for kind in kinds[:rows])
        blocks.append(_table("files", kinds, rows) if by_kind else _table("file", files, rows))
    if total.read_bytes:
        blocks.append("request, median and p99 are a read's size and time.")
    return blocks


def loader_blocks(loader: Loader, rows: int) -> list[Block]:
    """Say how much a loader read, and list its stages that spent most time in file calls."""
    if loader.io is None:
        return []
    large_stages = {
        (stage.name, stage.location)
        for stage in loader.stages
        if stage.function and stage.share >= _MIN_SHARE_WITHOUT_DATA
    }
    candidates = (
        calls for calls in loader.io.stages if _is_data(calls) or (calls.name, calls.location) in large_stages
    )
    stages = _select_notable(candidates, loader.io)
    return [_describe_amounts(loader.name, loader.io), _table("stage", stages, rows)] if stages else []


def _is_data(calls: FileCalls) -> bool:
    """Return whether the calls are more than the `stat` calls of imports."""
    return calls.operations.keys() != {"stat"} or calls.files > _MAX_IMPORT_FOLDERS


def _select_notable(candidates: Iterable[FileCalls], total: FileCalls) -> list[FileCalls]:
    """Select the calls that map a file, or that have a real part of the total's bytes or time."""

    def is_notable(calls: FileCalls) -> bool:
        moved_bytes = calls.read_bytes + calls.written_bytes
        if calls.mapped_bytes or moved_bytes > _MIN_SHARE * (total.read_bytes + total.written_bytes):
            return True
        min_share = _MIN_SHARE if moved_bytes > _MAX_PROBE_BYTES else _MIN_SHARE_WITHOUT_DATA
        return calls.seconds >= min_share * total.seconds

    return list(filter(is_notable, candidates))


def _describe_amounts(loader_name: str, io: LoaderIo) -> str:
    read, delivered = io.read_bytes, io.delivered_bytes
    purpose = f" to deliver {units.size(delivered)}" if delivered else ""
    ratio = f" ({units.number(read / delivered)}x)" if read and delivered else ""
    mapped = f", and mapped {units.size(io.mapped_bytes)}" if io.mapped_bytes else ""
    return f"{loader_name} read {units.size(read)}{purpose}{ratio}{mapped}."


def _table(title: str, listed: Sequence[FileCalls], rows: int) -> Table:
    named_cells = [(_shorten_name(calls), _cells(calls)) for calls in listed[:rows]]
    if others := listed[rows:]:
        sums = {
            "time": units.duration(sum(calls.seconds for calls in others)),
            "read": _size_or_blank(sum(calls.read_bytes for calls in others)),
        }
        named_cells.append((units.count(len(others), "other"), sums))
    columns = (title, *_COLUMNS)
    table_rows = [[name, *(cells.get(column, "") for column in _COLUMNS)] for name, cells in named_cells]
    return Table(columns, table_rows, extra=tuple(columns.index(column, 1) for column in _DROPPED_FIRST))


def _shorten_name(calls: FileCalls) -> str:
    name = f"{calls.name} ({calls.location})" if calls.location else calls.name
    return name if len(name) <= _MAX_NAME_CHARACTERS else "..." + name[3 - _MAX_NAME_CHARACTERS :]


def _cells(calls: FileCalls) -> dict[str, str]:
    """Return the cells of one row by their column's title."""

    def count(*operations: str) -> str:
        total = sum(calls.operations.get(operation, 0) for operation in operations)
        return f"{total:,}" if total else ""

    cells = {
        "time": units.duration(calls.seconds),
        "files": f"{calls.files:,}" if calls.files > 1 else "",
        "opens": count("open", "fopen"),
        "stats": count("stat"),
        "reads": count("read", "pread", "fread"),
        "read": _size_or_blank(calls.read_bytes),
        "written": _size_or_blank(calls.written_bytes),
    }
    if calls.request_bytes and calls.latency:
        cells["request"] = units.size(round(calls.request_bytes.p50))
        cells["in order"] = units.percent(calls.sequential_fraction)
        cells["median"] = units.duration(calls.latency.p50)
        cells["p99"] = units.duration(calls.latency.p99)
    return cells


def _size_or_blank(size: int) -> str:
    return units.size(size) if size else ""
