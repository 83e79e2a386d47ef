"""The file calls in a report: of the whole run, and of each loader."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.file_calls import owners
from unstall.analysis.file_calls.table import Table
from unstall.analysis.observed import Observed, Reopenings
from unstall.analysis.result import Io, LoaderIo
from unstall.runfile.run import Run

if TYPE_CHECKING:
    from unstall.runfile.run import Rows

_MAX_FILES, _MAX_KINDS = 1000, 100
_OPENS_AT_ONCE = 2  # a library may look into a file before it opens it for good


@dataclass(frozen=True)
class Calls:
    """`loaders` are the same as were given, with their `io`."""

    io: Io
    loaders: list[Observed]
    notes: list[str]


def add(run: Run, io: Io, loaders: list[Observed]) -> Calls:
    """Nothing changes for a run without `--io`."""
    if not run.io:
        unseen = (
            "--io saw no call on a data file. It sees none in a static program, or where a launcher or container "
            "drops LD_PRELOAD."
        )
        return Calls(io, loaders, [unseen] * run.manifest.io)
    table = Table(run.io)
    rows = np.arange(len(table.file))
    io = replace(
        io,
        calls=table.figures(rows, "all files"),
        kinds=tuple(
            table.figures(some, table.kinds[at])
            for at, some in table.slowest(rows, table.kind_of[table.file], _MAX_KINDS)
        ),
        files=tuple(table.figures(some, table.paths[at]) for at, some in table.slowest(rows, table.file, _MAX_FILES)),
    )
    by_process: dict[tuple[str, int], list[int]] = {}
    for at, log in enumerate(run.io):
        by_process.setdefault((log.host, log.pid), []).append(at)
    cut = (
        "A process made more file calls than are kept, or had no disk space or descriptor left, so the figures on "
        "them are too low."
    )
    notes = [cut] * any(log.is_cut_short for log in run.io)
    return Calls(io, [_with_calls(one, table, by_process) for one in loaders], notes)


def _with_calls(observed: Observed, table: Table, by_process: dict[tuple[str, int], list[int]]) -> Observed:
    loader, rows = observed.loader, owners.rows_of(observed, table, by_process)
    seen = [batch for batch in observed.batches if batch.samples > 0 and batch.bytes and not batch.opaque]
    delivered = None
    if seen and loader.samples is not None and not observed.source.is_emulated:
        delivered = round(loader.samples * sum(b.bytes for b in seen) / sum(b.samples for b in seen))
    stages = dict(owners.by_stage(observed, table, rows))
    io = LoaderIo(
        **vars(table.figures(rows, loader.name, loader.location)),
        delivered_bytes=delivered,
        stages=tuple(table.figures(some, *named) for named, some in stages.items()),
    )
    reopenings = {named: found for named, some in stages.items() if (found := _reopenings(observed, table, some))}
    return replace(observed, loader=replace(loader, io=io), reopenings=reopenings)


def _reopenings(observed: Observed, table: Table, rows: Rows) -> Reopenings | None:
    opens = rows[table.opens(rows)]
    counts = np.bincount(table.file[opens], minlength=len(table.paths))
    again = counts > _OPENS_AT_ONCE * observed.loader.epoch_count * max(observed.source.num_workers or 0, 1)
    if not again.any():
        return None
    return Reopenings(
        name=table.paths[counts.argmax()].rpartition("/")[2],
        files=int(again.sum()),
        times=int(counts[again].sum()),
        seconds=float(table.nanoseconds[opens[again[table.file[opens]]]].sum()) / 1e9,
        open_seconds=table.seconds_open(rows[again[table.file[rows]]]),
    )
