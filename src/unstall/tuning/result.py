"""What `tune` returns, and its document. The fields are the JSON keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from unstall.common import units
from unstall.report.document import Block, Document, Heading, Table, Verdict
from unstall.runfile.trial import Setting

DataChange = Literal["none", "order", "content", "duplicates", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One set of loader settings, measured under the step."""

    settings: dict[str, Setting]
    samples_per_second: float | None
    low: float | None
    high: float | None
    wait_fraction: float | None
    peak_memory_bytes: int | None
    predicted_samples_per_second: float | None
    repeats: int
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The result of `tune`. The first of the `attempts` is the factory as it was given."""

    schema: int = 1
    settings: dict[str, Setting]
    arguments: str
    fed: bool
    reason: str
    data_change: DataChange
    step_seconds: float
    best: Attempt
    attempts: tuple[Attempt, ...]
    notes: tuple[str, ...]
    path: str


def tuning_document(tuning: Tuning) -> Document:
    """Show the arguments to paste, and then the trials behind them."""
    columns = ("tried", "samples/s", "predicted", "waiting", "peak memory", "repeats", "")
    rows = [(_list_settings(attempt), *_figure_cells(attempt), _remark(attempt, tuning)) for attempt in tuning.attempts]
    blocks: list[Block] = [
        Verdict("FED" if tuning.fed else "NOT FED", tuning.reason, "good" if tuning.fed else "bad"),
        Heading("Use:", tuning.arguments),
        *tuning.notes,
        Heading("Trials", f"under a step of {units.duration(tuning.step_seconds)}"),
        Table(columns, rows, left=(0, 6), extra=(5, 2)),
        *(f"{_list_settings(attempt)} failed: {attempt.error}" for attempt in tuning.attempts if attempt.error),
    ]
    return Document(blocks, title="tuning")


def _list_settings(attempt: Attempt) -> str:
    return " ".join(f"{name}={value}" for name, value in attempt.settings.items())


def _figure_cells(attempt: Attempt) -> tuple[str, ...]:
    if not attempt.repeats:
        return "failed", "", "", "", ""
    return (
        units.number(attempt.samples_per_second),
        units.number(attempt.predicted_samples_per_second) if attempt.predicted_samples_per_second else "",
        units.percent(attempt.wait_fraction),
        units.size(attempt.peak_memory_bytes),
        str(attempt.repeats),
    )


def _remark(attempt: Attempt, tuning: Tuning) -> str:
    remarks = {"as given": attempt is tuning.attempts[0], "chosen": attempt == tuning.best}
    return ", ".join(remark for remark, applies in remarks.items() if applies)
