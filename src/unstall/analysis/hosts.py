"""The machine that a loader ran on, as far as the run tells."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from unstall.analysis import attempts
from unstall.analysis.resources import cores_of, gain_of
from unstall.runfile.run import Run, Stream

if TYPE_CHECKING:
    from unstall.runfile.run import Rows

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
    usage: Rows | None = field(default=None, compare=False)
    """The readings of the process tree."""

    @property
    def busy_note(self) -> str | None:
        """A sentence, if other programs took a notable part of the machine."""
        if self.other_load < _BUSY_SHARE * self.cores:
            return None
        return f"Other programs kept {self.other_load:.1f} of the {self.cores} cores busy, which may add to the wait."


def of_run(run: Run) -> dict[str, Host]:
    """By name."""
    longest = attempts.longest_on_hosts(run)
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
    cores = max(manifest.cores or 1, cores_of(system), 1)
    quota = manifest.cpu_limit if manifest.cpu_limit and 0 < manifest.cpu_limit < cores else None
    if system is None or not len(system.machine):
        usage = system.usage if system else None
        return Host(cores=cores, quota=quota, ranks=ranks, memory_bytes=manifest.memory_limit_bytes, usage=usage)
    machine = system.machine
    periods, busy, own = gain_of(machine["periods"]), gain_of(machine["busy"]), gain_of(system.usage["cpu"])
    elapsed = gain_of(machine["time"])
    load = (busy - own) / elapsed if busy is not None and own is not None and elapsed else 0
    size, used = int(machine["shared_size"][0]), machine["shared_used"]
    return Host(
        cores=cores,
        quota=quota,
        ranks=ranks,
        memory_bytes=manifest.memory_limit_bytes,
        own_load=_later_load(system.usage),
        other_load=load if load > _IDLE_LOAD else 0,
        throttled=(gain_of(machine["throttled"]) or 0) / periods if periods else None,
        shared_size=size if size > 0 else None,
        shared_free=size - int(used[0]) if size > 0 else None,
        shared_peak=int(used.max()) if size > 0 else None,
        usage=system.usage,
    )


def _later_load(usage: Rows) -> float:
    later = usage[len(usage) // 2 :]  # past the imports
    elapsed = gain_of(later["time"])
    return (gain_of(later["cpu"]) or 0) / elapsed if elapsed else 0
