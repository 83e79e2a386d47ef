"""The file calls of a run, as a page."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from unstall.analysis.result import FileCalls, Loader, Report
from unstall.common import units
from unstall.report.page import Grid, Heading, Page

_MAX_NAME = 44
_NOTABLE_SHARE, _LEAST_SHARE = 0.1, 0.01
_FEW_FOLDERS = 20
_PROBE_BYTES = 100
_COLUMNS = ("time", "files", "opens", "stats", "reads", "read", "written", "request", "in order", "median", "p99")
_SPARE = ("files", "median", "written", "stats", "opens", "p99", "in order", "request")


def of_report(report: Report, loader: Loader | None, rows: int) -> Page:
    """The loader's stages, and the files that took most time, by kind if many. Empty without `--io`."""
    if (calls := report.io.calls) is None:
        return []
    counts = ", ".join(f"{count:,} {name}" for name, count in calls.operations.items())
    page: Page = [Heading("File calls", f"{counts}, in {units.duration(calls.seconds)}" if counts else "none")]
    page += of_loader(loader, rows) if loader else []
    kinds, files = (_notable(filter(_is_data, listed), calls) for listed in (report.io.kinds, report.io.files))
    has_many = any(kind.files > rows for kind in kinds[:rows])
    page += [_grid("files", kinds, rows) if has_many or not files else _grid("file", files, rows)] if kinds else []
    return [*page, "request, median and p99 are a read's size and time."] if calls.read_bytes else page


def of_loader(loader: Loader, rows: int) -> Page:
    """What it read, and its stages that took most time in file calls."""
    if loader.io is None:
        return []
    known = {
        (stage.name, stage.location) for stage in loader.stages if stage.function and stage.share >= _NOTABLE_SHARE
    }
    stages = _notable(
        (one for one in loader.io.stages if _is_data(one) or (one.name, one.location) in known), loader.io
    )
    return [_amounts(loader), _grid("stage", stages, rows)] if stages else []


def _is_data(calls: FileCalls) -> bool:
    """Imports look at the few folders above Python's code again and again, and open none of them."""
    return calls.operations.keys() != {"stat"} or calls.files > _FEW_FOLDERS


def _notable(listed: Iterable[FileCalls], whole: FileCalls) -> list[FileCalls]:
    """Those with a real part of the time, or with some of the data. Libraries try out a few bytes here and there."""

    def moved(calls: FileCalls) -> int:
        return calls.read_bytes + calls.written_bytes

    return [
        one
        for one in listed
        if one.mapped_bytes
        or moved(one) > _LEAST_SHARE * moved(whole)
        or one.seconds >= (_LEAST_SHARE if moved(one) > _PROBE_BYTES else _NOTABLE_SHARE) * whole.seconds
    ]


def _amounts(loader: Loader) -> str:
    assert loader.io is not None
    read, delivered = loader.io.read_bytes, loader.io.delivered_bytes
    mapped = f", and mapped {units.size(loader.io.mapped_bytes)}" if loader.io.mapped_bytes else ""
    ratio = f" ({units.number(read / delivered)}x)" if read and delivered else ""
    purpose = f" to deliver {units.size(delivered)}" if delivered else ""
    return f"{loader.name} read {units.size(read)}{purpose}{ratio}{mapped}."


def _grid(title: str, listed: Sequence[FileCalls], rows: int) -> Grid:
    cells = list(map(_row, listed[:rows]))
    if rest := listed[rows:]:
        read = sum(one.read_bytes for one in rest)
        sums = {"time": units.duration(sum(one.seconds for one in rest)), "read": units.size(read) * bool(read)}
        cells.append([units.count(len(rest), "other"), *(sums.get(name, "") for name in _COLUMNS)])
    return Grid((title, *_COLUMNS), cells, extra=tuple(_COLUMNS.index(name) + 1 for name in _SPARE))


def _row(calls: FileCalls) -> list[str]:
    def count(*names: str) -> str:
        return f"{total:,}" if (total := sum(calls.operations.get(name, 0) for name in names)) else ""

    name = f"{calls.name} ({calls.location})" if calls.location else calls.name
    reads = ["", "", "", ""]
    if (size := calls.request_bytes) and (time := calls.latency):
        reads = [units.size(round(size.p50)), units.percent(calls.sequential_fraction)]
        reads += [units.duration(time.p50), units.duration(time.p99)]
    return [
        name if len(name) <= _MAX_NAME else "..." + name[3 - _MAX_NAME :],
        *(units.duration(calls.seconds), f"{calls.files:,}" * (calls.files > 1)),
        *(count("open", "fopen"), count("stat"), count("read", "pread", "fread")),
        *(units.size(amount) * bool(amount) for amount in (calls.read_bytes, calls.written_bytes)),
        *reads,
    ]
