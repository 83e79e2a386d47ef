"""Measure the memory, CPU time and reads of the program, and describe the hosts that it ran on."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstall.analysis.result import Cpu, Io, Memory
from unstall.analysis.system.attempts import longest_attempt_by_host, monitored_ns, split_attempts
from unstall.runfile.run import Manifest, Run, Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

# In less time than this, a program is still filling its buffers and caches.
MIN_TREND_SECONDS = 10
# A trend is trusted for so many times its own length.
TREND_HORIZON = 30
# A trend is judged by the lowest reading in each of so many equal parts of the time, which spikes do not move.
_TREND_PARTS = 4
# An even rise has a third of its gain in each later part. It still grows with the first of these shares of the gain in
# each, and still grows about as fast with the second.
_STILL_GROWING_SHARE, _STILL_AS_FAST_SHARE = 0.1, 0.2
# Other programs that keep this share of the cores busy can explain a wait.
_BUSY_HOST_SHARE = 0.25
# A load of so many cores is unstall's own monitor, and the error of reading two counters at two moments.
_IDLE_LOAD_CORES = 0.1


@dataclass(frozen=True, kw_only=True)
class Host:
    """A machine that the job ran on. A figure is None if the system has no counter for it."""

    cores: int
    """The number of cores that the program was started with."""
    quota: float | None
    """The number of cores that a control group allows, if that is fewer."""
    ranks: int
    """How many ranks shared the host."""
    memory_bytes: int | None
    own_load: float = 0
    """The cores that the program kept busy in the later half of the run."""
    other_load: float = 0
    """The cores that other programs kept busy."""
    throttled: float | None = None
    """The part of the quota's periods in which it ran out."""
    shared_size: int | None = None
    """The size of /dev/shm in bytes."""
    shared_free: int | None = None
    """The bytes of /dev/shm that were free before the program began."""
    shared_peak: int | None = None
    """The most bytes of /dev/shm that were in use."""
    usage: RowArray | None = field(default=None, compare=False)
    """The readings of the program's process tree."""

    @property
    def busy_note(self) -> str | None:
        """Return a sentence if other programs took a notable part of the machine."""
        if self.other_load < _BUSY_HOST_SHARE * self.cores:
            return None
        return f"Other programs kept {self.other_load:.1f} of the {self.cores} cores busy, which may add to the wait."


class Rise(NamedTuple):
    """How much a quantity gained, and in how many seconds."""

    gain: int
    seconds: float


def run_seconds(run: Run) -> float | None:
    """Return how long the program ran, without the time between its restarts."""
    durations = [
        max(on_hosts)
        for attempt in split_attempts(run)
        if (on_hosts := [monitored_ns(system) / 1e9 for system in attempt.systems.values() if len(system.usage)])
    ]
    return sum(durations) if durations else None


def memory_use(run: Run) -> Memory:
    """Return the highest peak and the highest average memory of any one host."""
    tables = [system.usage for system in _monitored_systems(run)]
    peaks = [peak for usage in tables if (peak := int(usage["peak"].max())) > 0]
    averages = [average for usage in tables if (average := average_memory(usage)) is not None]
    return Memory(peak_bytes=max(peaks, default=None), average_bytes=max(averages, default=None))


def cpu_use(run: Run) -> Cpu:
    """Return the program's CPU time summed over hosts, and the cores that one host offered."""
    nanoseconds, elapsed = _total_gain(run, "cpu"), run_seconds(run)
    seconds = None if nanoseconds is None else nanoseconds / 1e9
    cores = max([run.manifest.cores or 0, *map(started_cores, _monitored_systems(run))])
    return Cpu(
        seconds=seconds,
        cores_used=seconds / elapsed if seconds is not None and elapsed else None,
        cores_available=min(filter(None, (cores, run.manifest.cpu_limit)), default=None),
    )


def io_totals(run: Run) -> Io:
    """Return the bytes that the program read, summed over hosts."""
    return Io(read_bytes=_total_gain(run, "read"), storage_read_bytes=_total_gain(run, "storage_read"))


def describe_hosts(run: Run) -> dict[str, Host]:
    """Map the name of each host to its description. After restarts, the host's longest attempt stands for all."""
    longest = longest_attempt_by_host(run)
    names_by_attempt = {attempt: {stream.name for stream in attempt.streams} for attempt in set(longest.values())}
    ranks_by_host: dict[str, set[int]] = defaultdict(set)
    for stream in run.streams:
        host = stream.process.host
        # A restart may place the ranks anew, so only those of one attempt are counted.
        is_counted = host not in longest or stream.name in names_by_attempt[longest[host]]
        ranks_by_host[host].update(source.rank for source in stream.sources.values() if is_counted)
    return {
        host: _describe_host(run.manifest, len(ranks) or 1, longest[host].systems[host] if host in longest else None)
        for host, ranks in ranks_by_host.items()
    }


def started_cores(system: Stream | None) -> int:
    """Return how many cores the tasks of a host were started with, or 0 if its system stream does not say."""
    return len(system.setup.cores or ()) if system and system.setup else 0


def average_memory(usage: RowArray) -> int | None:
    """Return the memory in bytes, averaged over the time from the first reading to the last."""
    readings = usage[usage["memory"] >= 0]
    gaps = np.diff(readings["time"]).astype(float)
    if gaps.sum() <= 0:
        return None
    values = readings["memory"].astype(float)
    return int(np.dot((values[1:] + values[:-1]) / 2, gaps) / gaps.sum())


def steady_rise(times: RowArray, values: RowArray, least_part: float = _STILL_GROWING_SHARE) -> Rise | None:
    """Return the rise of the values, if each later quarter of the time adds at least `least_part` of the gain."""
    if len(times) <= _TREND_PARTS or (span := int(times[-1] - times[0])) <= 0:
        return None
    # Each part starts at a reading of its own, so that none is empty however seldom the readings come.
    parts = np.arange(_TREND_PARTS)
    starts = np.searchsorted(times, times[0] + parts * (span // _TREND_PARTS))
    starts = np.minimum(np.maximum.accumulate(starts - parts), len(times) - _TREND_PARTS) + parts
    floors = np.minimum.reduceat(values, starts)
    gain = int(floors[-1] - floors[0])
    if (np.diff(floors) < least_part * gain).any():
        return None
    return Rise(gain, max(int(times[starts[-1]] - times[0]), 1) / 1e9)


def growth_towards_limit(usage: RowArray, limit: int) -> float | None:
    """Return memory's growth in bytes a second, if these readings are evidence enough that it will reach the limit."""
    seconds = int(usage["time"][-1] - usage["time"][0]) / 1e9 if len(usage) else 0
    if seconds < MIN_TREND_SECONDS or not (rise := steady_rise(usage["time"], usage["memory"], _STILL_AS_FAST_SHARE)):
        return None
    growth = rise.gain / rise.seconds
    return growth if growth > 0 and limit - int(usage["memory"][-1]) <= growth * TREND_HORIZON * seconds else None


def counter_gain(counter: RowArray) -> int | None:
    """Return a counter's highest reading less its first. The last will not do: it falls when a process is orphaned."""
    known = counter[counter >= 0]
    return int(known.max()) - int(known[0]) if len(known) > 1 else None


def _monitored_systems(run: Run) -> list[Stream]:
    """Return the system stream of each host in each attempt, if it has readings."""
    return [system for attempt in split_attempts(run) for system in attempt.systems.values() if len(system.usage)]


def _total_gain(run: Run, column: str) -> int | None:
    gains = [gain for system in _monitored_systems(run) if (gain := counter_gain(system.usage[column])) is not None]
    return sum(gains) if gains else None


def _describe_host(manifest: Manifest, ranks: int, system: Stream | None) -> Host:
    if system is not None and not len(system.usage) + len(system.machine):
        system = None
    cores = max(manifest.cores or 1, started_cores(system), 1)
    host = Host(
        cores=cores,
        quota=manifest.cpu_limit if manifest.cpu_limit and 0 < manifest.cpu_limit < cores else None,
        ranks=ranks,
        memory_bytes=manifest.memory_limit_bytes,
        usage=system.usage if system else None,
    )
    if system is None or not len(system.machine):
        return host
    machine = system.machine
    busy_ns, own_ns, elapsed_ns = map(counter_gain, (machine["busy"], system.usage["cpu"], machine["time"]))
    other_load = (busy_ns - own_ns) / elapsed_ns if busy_ns is not None and own_ns is not None and elapsed_ns else 0
    periods = counter_gain(machine["periods"])
    host = replace(
        host,
        own_load=_later_half_load(system.usage),
        other_load=other_load if other_load > _IDLE_LOAD_CORES else 0,
        throttled=(counter_gain(machine["throttled"]) or 0) / periods if periods else None,
    )
    size, used = int(machine["shared_size"][0]), machine["shared_used"]
    if size <= 0:
        return host
    return replace(host, shared_size=size, shared_free=size - int(used[0]), shared_peak=int(used.max()))


def _later_half_load(usage: RowArray) -> float:
    """Return the cores that the program kept busy in the later half of the readings, which is past its imports."""
    later = usage[len(usage) // 2 :]
    elapsed = counter_gain(later["time"])
    return (counter_gain(later["cpu"]) or 0) / elapsed if elapsed else 0
