"""Export a row for each epoch, in the columns of scspeedtest's detailed breakdown."""

from __future__ import annotations

import os
from pathlib import Path

from unstall.analysis.result import Report, Span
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


def append_rows(prefix: str | os.PathLike[str], rows: list[Row]) -> None:
    """Append rows to the breakdown file. With no rows, only check that the file would take them."""
    if not os.fspath(prefix):
        raise UsageError(f"--csv has an empty prefix. Give one, as in --csv results for results{SUFFIX}.")
    sheets.append_rows(Path(os.fspath(prefix) + SUFFIX), COLUMNS, rows)


def run_rows(report: Report) -> list[Row]:
    """Return a row for each epoch of each loader of a run."""
    return [
        {
            "Run_Name": f"{loader.name} rank {loader.rank}" if loader.rank else loader.name,
            "Run_Number": 1,
            "Epoch": number,
            **speed_cells(epoch, None, epoch),
        }
        for loader in report.loaders
        for number, epoch in enumerate(loader.epochs, 1)
    ]


def speed_cells(epoch: Span, warmup: Span | None, measured: Span | None) -> Row:
    """Return the cells for an epoch's counts and rates, given its warm-up and the measured part after that."""
    return {
        "Batches": measured.batches if measured else 0,
        "Samples": measured.samples if measured else 0,
        "Samples_per_sec": measured.samples_per_second if measured else None,
        "Batches_per_sec": measured.batches_per_second if measured else None,
        "Total_Time_s": epoch.seconds,
        "Warmup_Time_s": warmup.seconds if warmup else 0,
        "Warmup_Samples": warmup.samples if warmup else 0,
        "Warmup_Batches": warmup.batches if warmup else 0,
        "Total_Speed_With_Warmup_Samples_per_sec": epoch.samples_per_second,
    }
