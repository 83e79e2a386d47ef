"""Read back the JSON files of an output folder, whether unstall or DLIO wrote them. Damage raises RunFileError."""

from __future__ import annotations

import bisect
import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from unstall.common.errors import RunFileError
from unstall.emulate.outputs import files
from unstall.runfile.json_file import decode_json

T = TypeVar("T")

_MAX_FILE_BYTES = 4 << 30  # A million steps take 120 MB, and a day of iostat on 8 devices takes 300 MB.
_MAX_RANKS = 1_000_000
_MIN_STEP_SECONDS = 1e-12  # A shorter step was not timed, and has no rate.
_IOSTAT_TIME_FORMATS = (
    "%m/%d/%y %H:%M:%S",  # The C locale.
    "%m/%d/%Y %I:%M:%S %p",  # The American locale, in old and new versions.
    "%m/%d/%Y %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S%z",  # S_TIME_FORMAT=ISO.
    "%Y-%m-%d %H:%M:%S",  # Two other common locales.
    "%d.%m.%Y %H:%M:%S",
)


class SummaryMetric(msgspec.Struct):
    """The part of the summary's `metric` that the report shows."""

    train_throughput_samples_per_second: list[float] = []
    train_throughput_mean_samples_per_second: float | None = None
    train_io_mean_MB_per_second: float | None = None


class Summary(msgspec.Struct):
    """The part of summary.json that the report shows."""

    num_accelerators: Annotated[int, msgspec.Meta(ge=1, le=_MAX_RANKS)]
    metric: SummaryMetric


class Span(msgspec.Struct):
    """The time of an epoch or of one of its parts. DLIO gives no duration to an epoch of checkpoints alone."""

    start: Annotated[datetime, msgspec.Meta(tz=False)]
    end: Annotated[datetime, msgspec.Meta(tz=False)]
    duration: float | None = None

    @property
    def seconds(self) -> float:
        return (self.end - self.start).total_seconds() if self.duration is None else self.duration


@dataclass(frozen=True)
class StoredEpoch:
    """An epoch with its blocks, checkpoints and evaluation by key, in the order of their starts."""

    span: Span
    parts: dict[str, Span]


@dataclass
class StepTotals:
    """The step times of one block or evaluation, summed over the ranks."""

    load_seconds: float
    proc_seconds: float
    batches_per_second: NDArray[np.float64]
    """The rate at each step that all ranks took."""

    def add_rank(self, load: list[float], proc: list[float]) -> None:
        seconds = np.array(proc, float)
        rates = np.divide(1, seconds, out=np.full(len(seconds), np.nan), where=seconds > _MIN_STEP_SECONDS)
        steps = min(len(rates), len(self.batches_per_second))
        self.load_seconds += sum(load)
        self.proc_seconds += float(seconds.sum())
        self.batches_per_second = self.batches_per_second[:steps] + rates[:steps]


class _StepTimes(msgspec.Struct):
    load: dict[str, list[float]]
    proc: dict[str, list[float]]


class DiskReading(msgspec.Struct):
    """What iostat measured for one device in one second."""

    device: str = msgspec.field(name="disk_device")
    read_megabytes: float | None = msgspec.field(name="rMB/s", default=None)
    written_megabytes: float | None = msgspec.field(name="wMB/s", default=None)
    reads: float | None = msgspec.field(name="r/s", default=None)
    writes: float | None = msgspec.field(name="w/s", default=None)
    read_milliseconds: float | None = msgspec.field(name="r_await", default=None)
    write_milliseconds: float | None = msgspec.field(name="w_await", default=None)
    queue_length: float | None = msgspec.field(name="aqu-sz", default=None)


class CpuReading(msgspec.Struct):
    """How all cores together spent one second, in percent."""

    user: float
    nice: float
    system: float
    iowait: float
    steal: float
    idle: float

    @property
    def user_and_nice(self) -> float:
        return self.user + self.nice


class IostatReading(msgspec.Struct):
    """What iostat measured in the second that ended at `timestamp`."""

    timestamp: str
    cpu: CpuReading = msgspec.field(name="avg-cpu")
    disks: list[DiskReading] = msgspec.field(name="disk", default=[])


class _IostatHost(msgspec.Struct):
    statistics: list[IostatReading]


class _Sysstat(msgspec.Struct):
    hosts: list[_IostatHost]


class _IostatFile(msgspec.Struct):
    sysstat: _Sysstat


@dataclass(frozen=True)
class IostatLog:
    """The readings of iostat.json in order, with their local times."""

    times: list[datetime]
    readings: list[IostatReading]
    devices: list[str]

    def readings_during(self, spans: Iterable[Span]) -> list[IostatReading]:
        """Return the readings from each span's start up to, but not including, its end."""
        readings = []
        for span in spans:
            first, end = bisect.bisect_left(self.times, span.start), bisect.bisect_left(self.times, span.end)
            readings += self.readings[first:end]
        return readings


def read_summary(folder: Path) -> Summary:
    return _read_json(folder / files.SUMMARY, Summary)


def read_epochs(folder: Path) -> dict[str, StoredEpoch]:
    """Return rank 0's epochs by number, from its own file or else from the one that DLIO 2.0 writes."""
    path = folder / files.epoch_stats_name(0)
    if not path.exists() and (folder / files.DLIO_2_EPOCH_STATS).exists():
        path = folder / files.DLIO_2_EPOCH_STATS
    epochs = {}
    for number, epoch in _read_json(path, dict[str, dict[str, Any]]).items():
        if not re.fullmatch("[0-9]{1,18}", number):
            raise _damage_error(path, f"{number!r} is not the number of an epoch")
        parts = {key: _convert(part, Span, path, number) for key, part in epoch.items() if isinstance(part, dict)}
        parts_in_order = {key: parts[key] for key in sorted(parts, key=lambda key: parts[key].start)}
        epochs[number] = StoredEpoch(_convert(epoch, Span, path, number), parts_in_order)
    if not epochs:
        raise _damage_error(path, "it lists no epoch")
    return {number: epochs[number] for number in sorted(epochs, key=int)}  # A JSON tool may have reordered the keys.


def read_step_totals(folder: Path, ranks: int, epochs: Iterable[str]) -> dict[tuple[str, str], StepTotals]:
    """Return the totals by epoch number and part. Only one rank's file is in memory at a time."""
    totals: dict[tuple[str, str], StepTotals] = {}
    for rank in range(ranks):
        path = folder / files.step_times_name(rank)
        document = _read_json(path, dict[str, Any])
        try:
            for number in epochs:
                times = _convert(document[number], _StepTimes, path, number)
                for key, proc in times.proc.items():
                    part_totals = totals.setdefault((number, key), StepTotals(0, 0, np.zeros(len(proc))))
                    part_totals.add_rank(times.load[key], proc)
        except KeyError as error:
            raise _damage_error(path, f"it has no times for {error}") from error
    return totals


def read_iostat(path: Path) -> IostatLog:
    hosts = _read_json(path, _IostatFile).sysstat.hosts
    readings = hosts[0].statistics if hosts else []
    times = {reading.timestamp: _parse_iostat_time(path, reading.timestamp) for reading in readings}
    devices = list(dict.fromkeys(disk.device for reading in readings for disk in reading.disks))
    readings.sort(key=lambda reading: times[reading.timestamp])
    return IostatLog([times[reading.timestamp] for reading in readings], readings, devices)


def _parse_iostat_time(path: Path, text: str) -> datetime:
    for time_format in _IOSTAT_TIME_FORMATS:
        with contextlib.suppress(ValueError):
            return datetime.strptime(text, time_format).replace(tzinfo=None)
    raise _damage_error(path, f"the time {text[:40]!r} is in no known order; record with LC_ALL=C")


def _read_json(path: Path, kind: type[T]) -> T:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES or not path.is_file():
            raise _damage_error(path, f"it is not a plain file of up to {_MAX_FILE_BYTES >> 30} GiB")
        return decode_json(path.read_bytes(), kind, path)
    except FileNotFoundError as error:
        raise RunFileError(
            f"{path} is missing. Give the output folder of a finished run that trained or checkpointed, "
            "with the files of all its ranks."
        ) from error
    except OSError as error:
        raise RunFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _convert(value: object, kind: type[T], path: Path, epoch: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)  # DLIO writes most durations as strings.
    except msgspec.ValidationError as error:
        raise _damage_error(path, f"epoch {epoch}: {error}") from error


def _damage_error(path: Path, cause: str) -> RunFileError:
    return RunFileError(f"{path} is damaged: {cause[:200]}. Restore it from a copy, or run the workload again.")
