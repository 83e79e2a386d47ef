"""Memory, CPU use and bytes read, from the readings of the process tree."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis import attempts
from unstall.analysis.result import Cpu, Io, Memory
from unstall.runfile.run import Run, Stream

if TYPE_CHECKING:
    from unstall.runfile.run import Rows

_PARTS = 4
_STILL_GROWING = 0.1  # of the whole gain, in each later part of the time
MIN_TREND_SECONDS = 10  # in less, a program is still filling its buffers and caches
HORIZON = 30  # a trend is trusted for so many times its own length
_STILL_AS_FAST = 0.2  # of the whole gain; an even rise has a third in each later part


def seconds(run: Run) -> float | None:
    """How long the program ran, without the time between its restarts."""
    each = [[_seconds(s) for s in attempt.systems.values() if len(s.usage)] for attempt in attempts.of_run(run)]
    return sum(map(max, filter(None, each))) if any(each) else None


def memory(run: Run) -> Memory:
    """Of the host that used most."""
    peaks = [peak for stream in _systems(run) if (peak := int(stream.usage["peak"].max())) > 0]
    averages = [average for stream in _systems(run) if (average := average_memory(stream.usage)) is not None]
    return Memory(peak_bytes=max(peaks, default=None), average_bytes=max(averages, default=None))


def cpu(run: Run) -> Cpu:
    """Summed over hosts."""
    nanoseconds, elapsed = _gained(run, "cpu"), seconds(run)
    used = None if nanoseconds is None else nanoseconds / 1e9
    cores = max([run.manifest.cores or 0, *map(cores_of, _systems(run))])
    limits = [limit for limit in (cores, run.manifest.cpu_limit) if limit]
    cores_used = used / elapsed if used is not None and elapsed else None
    return Cpu(seconds=used, cores_used=cores_used, cores_available=min(limits, default=None))


def cores_of(system: Stream | None) -> int:
    """How many cores the tasks of a host were started with; 0 if its system stream does not say."""
    return len(system.setup.cores or ()) if system and system.setup else 0


def io(run: Run) -> Io:
    """Summed over hosts."""
    return Io(read_bytes=_gained(run, "read"), storage_read_bytes=_gained(run, "storage_read"))


def _systems(run: Run) -> list[Stream]:
    return [stream for attempt in attempts.of_run(run) for stream in attempt.systems.values() if len(stream.usage)]


def _seconds(stream: Stream) -> float:
    return (int(stream.usage["time"][-1]) - int(stream.usage["time"][0])) / 1e9


def average_memory(usage: Rows) -> int | None:
    """Over the time from the first reading to the last."""
    readings = usage[usage["memory"] >= 0]
    spans = np.diff(readings["time"]).astype(float)
    if spans.sum() <= 0:
        return None
    values = readings["memory"].astype(float)
    return int(np.dot((values[1:] + values[:-1]) / 2, spans) / spans.sum())


def steady_rise(times: Rows, values: Rows, least_part: float = _STILL_GROWING) -> tuple[int, float] | None:
    """The gain and its seconds, if the lowest reading rises from each quarter of the time to the next."""
    if len(times) <= _PARTS or (span := int(times[-1] - times[0])) <= 0:
        return None
    # Each part starts at a reading, so that none is empty however seldom they come.
    starts = np.searchsorted(times, times[0] + np.arange(_PARTS) * (span // _PARTS))
    starts = np.minimum(np.maximum.accumulate(starts - np.arange(_PARTS)), len(times) - _PARTS) + np.arange(_PARTS)
    floors = np.minimum.reduceat(values, starts)
    gain = int(floors[-1] - floors[0])
    if (np.diff(floors) < least_part * gain).any():
        return None
    return gain, max(int(times[starts[-1]] - times[0]), 1) / 1e9


def growth_towards(usage: Rows, limit: int) -> float | None:
    """Return memory's growth in bytes a second, if these readings are evidence enough that it will reach the limit."""
    seconds = int(usage["time"][-1] - usage["time"][0]) / 1e9 if len(usage) else 0
    if seconds < MIN_TREND_SECONDS or not (trend := steady_rise(usage["time"], usage["memory"], _STILL_AS_FAST)):
        return None
    growth = trend[0] / trend[1]
    return growth if growth > 0 and limit - int(usage["memory"][-1]) <= growth * HORIZON * seconds else None


def gain_of(counter: Rows) -> int | None:
    """Its highest reading, since it falls back when a process is orphaned, less its first."""
    known = counter[counter >= 0]
    return int(known.max()) - int(known[0]) if len(known) > 1 else None


def _gained(run: Run, column: str) -> int | None:
    gains = [gain for stream in _systems(run) if (gain := gain_of(stream.usage[column])) is not None]
    return sum(gains) if gains else None
