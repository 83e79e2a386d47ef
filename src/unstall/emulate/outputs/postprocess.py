"""Write the text report of `dlio_postprocessor`, with DLIO's labels, from an output folder of unstall or of DLIO."""

from __future__ import annotations

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from unstall.common.errors import UsageError
from unstall.emulate.outputs import files, settings, stored
from unstall.emulate.outputs.documents import EVALUATION_KEY
from unstall.emulate.outputs.metrics import MB
from unstall.emulate.outputs.stored import DiskReading, IostatLog, Span, StepTotals, StoredEpoch, Summary
from unstall.runfile.folder import write_atomically

_HEADING = "DLIO v1.0 Report\n\nWritten by unstall."
_LABEL_WIDTH = 35
_COLUMNS = ("mean", "std", "min", "median", "p90", "p99", "max")
_PART_TITLES = {"block": "Block {}", "eval": "Eval {}", "ckpt": "Checkpoint {}", "load_ckpt": "Checkpoint {} (load)"}
_DISK_FIELDS = {
    "R Bandwidth (MB/s):": "read_megabytes",
    "W Bandwidth (MB/s):": "written_megabytes",
    "R IOPS:": "reads",
    "W IOPS:": "writes",
    "Avg R Time (ms):": "read_milliseconds",
    "Avg W Time (ms):": "write_milliseconds",
    "Avg Queue Length:": "queue_length",
}
_CPU_FIELDS = {
    "User (%):": "user_and_nice",
    "System (%):": "system",
    "IO Wait (%):": "iowait",
    "Steal (%):": "steal",
    "Idle (%):": "idle",
}


@dataclass(frozen=True, kw_only=True)
class _StoredRun:
    settings: settings.Settings
    summary: Summary
    epochs: Mapping[str, StoredEpoch]
    step_totals: Mapping[tuple[str, str], StepTotals]
    iostat: IostatLog | None


def write_report(
    folder: Path, *, hydra_folder: str | None = None, fallbacks: Mapping[str, object] | None = None
) -> Path:
    """Write the report into the folder, and return its path. `fallbacks` fill in what the saved configuration lacks."""
    if not os.path.isdir(folder):
        raise UsageError(f"{folder} is not a folder. Give the one that holds {files.SUMMARY} with --output-folder.")
    summary = stored.read_summary(folder)
    run_settings = settings.read(folder, hydra_folder, fallbacks or {})
    path, iostat_path = folder / files.report_name(run_settings.name), folder / files.IOSTAT
    if os.path.lexists(path) and not is_own_report(path):
        raise UsageError(f"{path} exists, and unstall did not write it. Move it away to get a new report.")
    epochs = stored.read_epochs(folder)
    run = _StoredRun(
        settings=run_settings,
        summary=summary,
        epochs=epochs,
        step_totals=stored.read_step_totals(folder, summary.num_accelerators, epochs),
        iostat=stored.read_iostat(iostat_path) if os.path.lexists(iostat_path) else None,
    )
    write_atomically(path, "\n".join(line.rstrip() for line in _report_lines(run)).encode())
    return path


def is_own_report(path: Path) -> bool:
    """Return whether `write_report` wrote the file, so that it may be replaced."""
    with contextlib.suppress(OSError):
        if path.match(files.REPORT_PATTERN) and path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return file.read(len(_HEADING)) == _HEADING.encode()
    return False


def _report_lines(run: _StoredRun) -> Iterator[str]:
    note = " A row of n/a had fewer than two readings; iostat takes one a second." if run.iostat else ""
    yield from (_HEADING + note, "", "Overall", "", *_indent(_overall_lines(run), 1), "Detailed Report", "")
    part_counts: Counter[str] = Counter()  # The parts are numbered through the whole run.
    for number, epoch in run.epochs.items():
        yield f"Epoch {number}"
        yield from _indent(_align_fields(_time_fields(epoch.span)), 1)
        for key, span in epoch.parts.items():
            kind = key.removeprefix("save_").rstrip("0123456789")
            part_counts[kind] += 1
            yield "    " + (_PART_TITLES[kind].format(part_counts[kind]) if kind in _PART_TITLES else _escape(key))
            yield from _indent(_part_lines(run, span, key, run.step_totals.get((number, key))), 2)


def _overall_lines(run: _StoredRun) -> Iterator[str]:
    epochs = list(run.epochs.values())
    fields = {
        "Run name:": _escape(run.settings.name),
        **_time_fields(Span(epochs[0].span.start, epochs[-1].span.end)),
        "Num Ranks:": str(run.summary.num_accelerators),
        "Batch size (per rank):": str(run.settings.batch_size),
    }
    if run.settings.evaluates or any(EVALUATION_KEY in epoch.parts for epoch in epochs):
        fields["Eval batch size:"] = str(run.settings.batch_size_eval)
    yield from _align_fields(fields)
    if run.iostat:
        throughputs = run.summary.metric.train_throughput_samples_per_second
        throughput_rows = _throughput_rows(run, "epochs", throughputs) if throughputs else []
        yield from _table(throughput_rows, run.iostat, [span for epoch in epochs for span in epoch.parts.values()])


def _part_lines(run: _StoredRun, span: Span, key: str, totals: StepTotals | None) -> Iterator[str]:
    fields, ranks = _time_fields(span, decimals=2 if totals else 6), run.summary.num_accelerators
    if totals:
        fields["Avg loading time / rank (s):"] = f"{totals.load_seconds / ranks:.2f}"
        fields["Avg processing time / rank (s):"] = f"{totals.proc_seconds / ranks:.2f}"
    yield from _align_fields(fields)
    if run.iostat:
        batch_size = run.settings.batch_size_eval if key == EVALUATION_KEY else run.settings.batch_size
        throughput_rows = _throughput_rows(run, "steps", totals.batches_per_second * batch_size) if totals else []
        yield from _table(throughput_rows, run.iostat, [span])


def _throughput_rows(run: _StoredRun, unit: str, samples_per_second: ArrayLike) -> list[str]:
    metric = run.summary.metric
    samples, megabytes = metric.train_throughput_mean_samples_per_second, metric.train_io_mean_MB_per_second
    if run.settings.sample_bytes:
        sample_megabytes = run.settings.sample_bytes / MB
    else:
        sample_megabytes = megabytes / samples if samples and megabytes else np.nan
    return [
        f"Throughput Stats (over all {unit})",
        _statistics_row("  Samples/s:", samples_per_second),
        _statistics_row("  MB/s (derived from Samples/s):", np.asarray(samples_per_second) * sample_megabytes),
        "",
    ]


def _table(throughput_rows: Sequence[str], iostat: IostatLog, spans: Sequence[Span]) -> Iterator[str]:
    yield _row("", _COLUMNS)
    yield " " * _LABEL_WIDTH + "-" * 90
    yield from throughput_rows
    yield "I/O Stats (over all time segments)"
    readings = iostat.readings_during(spans)
    readings_by_device: dict[str, list[DiskReading]] = defaultdict(list)
    for reading in readings:
        for disk in reading.disks:
            readings_by_device[disk.device].append(disk)
    for device in iostat.devices:
        yield f"  Device: {_escape(device)}"
        for label, field in _DISK_FIELDS.items():
            yield _statistics_row(f"    {label}", [getattr(disk, field) for disk in readings_by_device[device]])
        yield ""
    yield "CPU Stats"
    for label, field in _CPU_FIELDS.items():
        yield _statistics_row(f"    {label}", [getattr(reading.cpu, field) for reading in readings])
    yield ""


def _statistics_row(label: str, values: ArrayLike) -> str:
    numbers = np.asarray(values, float)
    numbers = numbers[np.isfinite(numbers)]
    if len(numbers) < 2:
        return _row(label, ["n/a"] * len(_COLUMNS))
    statistics = [numbers.mean(), numbers.std(ddof=1), *np.percentile(numbers, [0, 50, 90, 99, 100])]
    return _row(label, [f"{statistic:.2f}" for statistic in statistics])


def _row(label: str, cells: Sequence[str]) -> str:
    return label.ljust(_LABEL_WIDTH) + " ".join(f"{cell:>12}" for cell in cells)


def _time_fields(span: Span, decimals: int = 2) -> dict[str, str]:
    start, end = (time.isoformat(" ", "microseconds") for time in (span.start, span.end))
    return {"Started:": start, "Ended:": end, "Duration (s):": f"{span.seconds:.{decimals}f}"}


def _align_fields(fields: Mapping[str, str]) -> list[str]:
    """Return a line for each label and value, with the values in one column, and then a blank line."""
    width = max(map(len, fields)) + 8
    return [*(label.ljust(width) + value for label, value in fields.items()), ""]


def _indent(lines: Iterable[str], depth: int) -> list[str]:
    return ["    " * depth + line for line in lines]


def _escape(name: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)
