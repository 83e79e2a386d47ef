"""Read the JSON files of an output folder, ours or DLIO's, and refuse those that are damaged."""

from __future__ import annotations

import codecs
import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from unstall.common.errors import RunFileError
from unstall.emulate.outputs import names

T = TypeVar("T")

# A million steps take 120 MB, and a day of iostat on 8 devices 300 MB.
MAX_FILE_BYTES = 4 << 30
MAX_RANKS = 1_000_000


class Metric(msgspec.Struct):
    """The part of `metric` that the report shows."""

    train_throughput_samples_per_second: list[float] = []
    train_throughput_mean_samples_per_second: float | None = None
    train_io_mean_MB_per_second: float | None = None


class Summary(msgspec.Struct):
    """The part of summary.json that the report shows."""

    num_accelerators: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
    metric: Metric


class Span(msgspec.Struct):
    """An epoch or one of its parts. DLIO gives no duration to an epoch of checkpoints alone."""

    start: Annotated[datetime, msgspec.Meta(tz=False)]
    end: Annotated[datetime, msgspec.Meta(tz=False)]
    duration: float | None = None

    @property
    def seconds(self) -> float:
        """As stored, or else from its ends."""
        return (self.end - self.start).total_seconds() if self.duration is None else self.duration


@dataclass(frozen=True)
class StoredEpoch:
    """With its parts by key, in the order of their starts."""

    span: Span
    parts: dict[str, Span]


@dataclass
class Steps:
    """Of one block or evaluation, summed over the ranks."""

    load_seconds: float
    proc_seconds: float
    batches_per_second: NDArray[np.float64]
    """At each step."""


class _Times(msgspec.Struct):
    load: dict[str, list[float]]
    proc: dict[str, list[float]]


def summary(folder: Path) -> Summary:
    """Raises RunFileError, as all of these do."""
    return decode(folder / names.SUMMARY, Summary)


def epochs(folder: Path) -> dict[str, StoredEpoch]:
    """Rank 0's, under either of the file's names."""
    path = folder / names.stats(0)
    if not path.exists() and (folder / names.OLD_STATS).exists():
        path = folder / names.OLD_STATS
    found = {}
    try:
        for number, epoch in decode(path, dict[int, dict[str, Any]]).items():
            parts = [(key, _span(part)) for key, part in epoch.items() if isinstance(part, dict)]
            found[str(number)] = StoredEpoch(_span(epoch), dict(sorted(parts, key=lambda part: part[1].start)))
    except msgspec.ValidationError as error:
        raise damaged(path, f"epoch {number}: {error}") from error
    if not found:
        raise damaged(path, "it lists no epoch")
    return found


def steps(folder: Path, ranks: int, numbers: list[str]) -> dict[tuple[str, str], Steps]:
    """By epoch and key. One rank's file is in memory at a time."""
    found: dict[tuple[str, str], Steps] = {}
    for rank in range(ranks):
        path = folder / names.steps(rank)
        try:
            document = msgspec.json.decode(_read(path), type=dict[str, msgspec.Raw])
            for number in numbers:
                times = msgspec.json.decode(document[number], type=_Times)
                for key, proc in times.proc.items():
                    _add(found, (number, key), sum(times.load[key]), np.array(proc, float))
        except KeyError as error:
            raise damaged(path, f"it has no times for {error}") from error
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise damaged(path, error) from error
    return found


def decode(path: Path, kind: type[T]) -> T:
    """Python's reader comes first, since DLIO writes NaN."""
    try:
        return msgspec.convert(json.loads(_read(path)), kind, str_keys=True)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> RunFileError:
    """The error for a file that cannot be understood."""
    return RunFileError(f"{path} is damaged: {str(cause)[:200]}. Restore it from a copy, or run the workload again.")


def _span(stored: dict[str, Any]) -> Span:
    return msgspec.convert(stored, Span, strict=False)  # durations are often strings


def _add(found: dict[tuple[str, str], Steps], key: tuple[str, str], load: float, proc: NDArray[np.float64]) -> None:
    rates = np.divide(1, proc, out=np.full(len(proc), np.nan), where=proc > 1e-12)
    total = found.setdefault(key, Steps(0, 0, np.zeros(len(proc))))
    shared = min(len(rates), len(total.batches_per_second))
    total.load_seconds += load
    total.proc_seconds += float(proc.sum())
    total.batches_per_second = total.batches_per_second[:shared] + rates[:shared]


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise damaged(path, f"it is not a plain file of up to {MAX_FILE_BYTES >> 30} GiB")
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except FileNotFoundError as error:
        raise RunFileError(
            f"{path} is missing. Give the output folder of a finished run that trained or checkpointed, "
            "with the files of all its ranks."
        ) from error
    except OSError as error:
        raise RunFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
