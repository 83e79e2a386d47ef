"""Memory, CPU use and bytes read, from the readings of the process tree."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.result import Cpu, Io, Memory
from unstall.analysis.system.attempts import longest_attempt_by_host, split_attempts
from unstall.runfile.run import Run, Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_PARTS = 4
_STILL_GROWING = 0.1  # of the whole gain, in each later part of the time
MIN_TREND_SECONDS = 10  # in less, a program is still filling its buffers and caches
TREND_HORIZON = 30  # a trend is trusted for so many times its own length
_STILL_AS_FAST = 0.2  # of the whole gain; an even rise has a third in each later part


def run_seconds(run: Run) -> float | None:
    """How long the program ran, without the time between its restarts."""
    each = [[_seconds(s) for s in attempt.systems.values() if len(s.usage)] for attempt in split_attempts(run)]
    return sum(map(max, filter(None, each))) if any(each) else None


def memory_use(run: Run) -> Memory:
    """Of the host that used most."""
    peaks = [peak for stream in _systems(run) if (peak := int(stream.usage["peak"].max())) > 0]
    averages = [average for stream in _systems(run) if (average := average_memory(stream.usage)) is not None]
    return Memory(peak_bytes=max(peaks, default=None), average_bytes=max(averages, default=None))


def cpu_use(run: Run) -> Cpu:
    """Summed over hosts."""
    nanoseconds, elapsed = _gained(run, "cpu"), run_seconds(run)
    used = None if nanoseconds is None else nanoseconds / 1e9
    cores = max([run.manifest.cores or 0, *map(started_cores, _systems(run))])
    limits = [limit for limit in (cores, run.manifest.cpu_limit) if limit]
    cores_used = used / elapsed if used is not None and elapsed else None
    return Cpu(seconds=used, cores_used=cores_used, cores_available=min(limits, default=None))


def started_cores(system: Stream | None) -> int:
    """How many cores the tasks of a host were started with; 0 if its system stream does not say."""
    return len(system.setup.cores or ()) if system and system.setup else 0


def io_totals(run: Run) -> Io:
    """Summed over hosts."""
    return Io(read_bytes=_gained(run, "read"), storage_read_bytes=_gained(run, "storage_read"))


def _systems(run: Run) -> list[Stream]:
    return [stream for attempt in split_attempts(run) for stream in attempt.systems.values() if len(stream.usage)]


def _seconds(stream: Stream) -> float:
    return (int(stream.usage["time"][-1]) - int(stream.usage["time"][0])) / 1e9


def average_memory(usage: RowArray) -> int | None:
    """Over the time from the first reading to the last."""
    readings = usage[usage["memory"] >= 0]
    spans = np.diff(readings["time"]).astype(float)
    if spans.sum() <= 0:
        return None
    values = readings["memory"].astype(float)
    return int(np.dot((values[1:] + values[:-1]) / 2, spans) / spans.sum())


def steady_rise(times: RowArray, values: RowArray, least_part: float = _STILL_GROWING) -> tuple[int, float] | None:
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


def growth_towards_limit(usage: RowArray, limit: int) -> float | None:
    """Return memory's growth in bytes a second, if these readings are evidence enough that it will reach the limit."""
    seconds = int(usage["time"][-1] - usage["time"][0]) / 1e9 if len(usage) else 0
    if seconds < MIN_TREND_SECONDS or not (trend := steady_rise(usage["time"], usage["memory"], _STILL_AS_FAST)):
        return None
    growth = trend[0] / trend[1]
    return growth if growth > 0 and limit - int(usage["memory"][-1]) <= growth * TREND_HORIZON * seconds else None


def counter_gain(counter: RowArray) -> int | None:
    """Its highest reading, since it falls back when a process is orphaned, less its first."""
    known = counter[counter >= 0]
    return int(known.max()) - int(known[0]) if len(known) > 1 else None


def _gained(run: Run, column: str) -> int | None:
    gains = [gain for stream in _systems(run) if (gain := counter_gain(stream.usage[column])) is not None]
    return sum(gains) if gains else None


if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_BUSY_SHARE = 0.25
_IDLE_LOAD = 0.1  # unstall's own monitor, and the error of reading two counters at two moments


@dataclass(frozen=True, kw_only=True)
class Host:
    """None is a counter that the system does not offer."""

    cores: int
    """Those that the program was started with."""
    quota: float | None
    ranks: int
    memory_bytes: int | None
    own_load: float = 0
    """The cores that the program kept busy in the later part of the run."""
    other_load: float = 0
    """The cores that other programs kept busy."""
    throttled: float | None = None
    """The part of the quota's periods in which it ran out."""
    shared_size: int | None = None
    shared_free: int | None = None
    """Of /dev/shm, before the program began."""
    shared_peak: int | None = None
    usage: RowArray | None = field(default=None, compare=False)
    """The readings of the process tree."""

    @property
    def busy_note(self) -> str | None:
        """A sentence, if other programs took a notable part of the machine."""
        if self.other_load < _BUSY_SHARE * self.cores:
            return None
        return f"Other programs kept {self.other_load:.1f} of the {self.cores} cores busy, which may add to the wait."


def describe_hosts(run: Run) -> dict[str, Host]:
    """By name."""
    longest = longest_attempt_by_host(run)
    ranks: dict[str, set[int]] = defaultdict(set)
    names = {attempt: {stream.name for stream in attempt.streams} for attempt in set(longest.values())}
    for stream in run.streams:
        name = stream.process.host
        is_counted = name not in longest or stream.name in names[longest[name]]  # a restart may place the ranks anew
        ranks[name].update(source.rank for source in stream.sources.values() if is_counted)
    systems = {name: s for name, one in longest.items() if len((s := one.systems[name]).usage) + len(s.machine)}
    return {name: _host(run, len(found) or 1, systems.get(name)) for name, found in ranks.items()}


def _host(run: Run, ranks: int, system: Stream | None) -> Host:
    manifest = run.manifest
    cores = max(manifest.cores or 1, started_cores(system), 1)
    quota = manifest.cpu_limit if manifest.cpu_limit and 0 < manifest.cpu_limit < cores else None
    if system is None or not len(system.machine):
        usage = system.usage if system else None
        return Host(cores=cores, quota=quota, ranks=ranks, memory_bytes=manifest.memory_limit_bytes, usage=usage)
    machine = system.machine
    periods, busy, own = (
        counter_gain(machine["periods"]),
        counter_gain(machine["busy"]),
        counter_gain(system.usage["cpu"]),
    )
    elapsed = counter_gain(machine["time"])
    load = (busy - own) / elapsed if busy is not None and own is not None and elapsed else 0
    size, used = int(machine["shared_size"][0]), machine["shared_used"]
    return Host(
        cores=cores,
        quota=quota,
        ranks=ranks,
        memory_bytes=manifest.memory_limit_bytes,
        own_load=_later_load(system.usage),
        other_load=load if load > _IDLE_LOAD else 0,
        throttled=(counter_gain(machine["throttled"]) or 0) / periods if periods else None,
        shared_size=size if size > 0 else None,
        shared_free=size - int(used[0]) if size > 0 else None,
        shared_peak=int(used.max()) if size > 0 else None,
        usage=system.usage,
    )


def _later_load(usage: RowArray) -> float:
    later = usage[len(usage) // 2 :]  # past the imports
    elapsed = counter_gain(later["time"])
    return (counter_gain(later["cpu"]) or 0) / elapsed if elapsed else 0
