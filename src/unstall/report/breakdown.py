"""A row for each epoch, in the columns of scspeedtest's detailed breakdown."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from unstall.analysis.result import Loader, Report, Span
from unstall.benchmarking.result import Configuration, DetailedSpan, Repeat
from unstall.common import sheets
from unstall.common.errors import UsageError

SUFFIX = "_detailed_breakdown.csv"
COLUMNS = (
    *("Run_Name", "Run_Number", "Epoch", "Batches", "Samples", "Samples_per_sec", "Peak_Memory_MB"),
    *("Average_Memory_MB", "Total_Time_s", "Warmup_Time_s", "Warmup_Samples", "Warmup_Batches"),
    *("Total_Speed_With_Warmup_Samples_per_sec", "Dataset_Path", "Madvise_Interval", "Max_Time_Seconds", "Shuffle"),
    *("Dataset_Instantiation_Time_s", "Dataloader_Instantiation_Time_s", "Peak_Instantiation_Memory_MB"),
    "Batches_per_sec",
)

Row = dict[str, object]


def append(prefix: str | os.PathLike[str], report: Report | None) -> None:
    """Without a report, only check that the file would take it."""
    append_rows(prefix, [row for loader in report.loaders for row in _rows(loader)] if report else [])


def append_rows(prefix: str | os.PathLike[str], rows: list[Row]) -> None:
    """Append rows to the breakdown file. With no rows, only check that the file would take them."""
    if not os.fspath(prefix):
        raise UsageError(f"--csv has an empty prefix. Give one, as in --csv results for results{SUFFIX}.")
    sheets.append_rows(Path(os.fspath(prefix) + SUFFIX), COLUMNS, rows)


def _rows(loader: Loader) -> Iterator[Row]:
    if not isinstance(loader, Configuration):
        name = f"{loader.name}{f' rank {loader.rank}' * bool(loader.rank)}"
        for number, span in enumerate(loader.epochs, 1):
            yield {"Run_Name": name, "Run_Number": 1, "Epoch": number, **speed_cells(span, None, span)}
        return
    for repeat in loader.repeats:
        for number, epoch in enumerate(repeat.epochs, 1):
            yield {"Epoch": number, **_epoch(epoch, loader.warmup_asked), **_repeat(repeat, loader)}


def speed_cells(whole: Span, warmup: Span | None, after: Span | None) -> Row:
    """Return the cells for an epoch's counts and rates, given its warm-up and the part after that."""
    return {
        "Batches": after.batches if after else 0,
        "Samples": after.samples if after else 0,
        "Samples_per_sec": after and after.samples_per_second,
        "Batches_per_sec": after and after.batches_per_second,
        "Total_Time_s": whole.seconds,
        "Warmup_Time_s": warmup.seconds if warmup else 0,
        "Warmup_Samples": warmup.samples if warmup else 0,
        "Warmup_Batches": warmup.batches if warmup else 0,
        "Total_Speed_With_Warmup_Samples_per_sec": whole.samples_per_second,
    }


def _epoch(epoch: DetailedSpan, warmup_asked: bool) -> Row:
    """As in scspeedtest, there is a warm-up only if one was asked for."""
    speeds = speed_cells(epoch, epoch.warmup, epoch.steady) if warmup_asked else speed_cells(epoch, None, epoch)
    return {
        **speeds,
        "Peak_Memory_MB": _mib(epoch.peak_memory_bytes),
        "Average_Memory_MB": _mib(epoch.average_memory_bytes),
    }


def _repeat(repeat: Repeat, one: Configuration) -> Row:
    dataset, loader = repeat.dataset_build, repeat.loader_build
    peak = loader.peak_memory_bytes if loader else None
    if dataset and peak is not None:
        peak = max(dataset.peak_memory_bytes or 0, (dataset.kept_memory_bytes or 0) + peak)
    return {
        "Run_Name": one.name,
        "Run_Number": repeat.number,
        "Dataset_Path": one.data,
        "Madvise_Interval": one.settings.get("madvise_interval"),
        "Max_Time_Seconds": one.max_time,
        "Shuffle": one.settings.get("shuffle") if one.shuffled is None else one.shuffled,
        "Dataset_Instantiation_Time_s": dataset and dataset.seconds,
        "Dataloader_Instantiation_Time_s": loader and loader.seconds,
        "Peak_Instantiation_Memory_MB": _mib(peak),
    }


def _mib(size: int | None) -> float | None:
    return None if size is None else round(size / 2**20, 3)
