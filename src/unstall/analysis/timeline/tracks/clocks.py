"""Put all the hosts of a run on one clock, which starts at the first thing that was recorded."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.runfile.run import Run, Stream

# Each process reads its host's offset a little differently. One that differs by more has another monotonic clock.
_SAME_CLOCK_NS = 1_000_000_000


@dataclass(frozen=True)
class Clock:
    """Added to a recorded time, a shift gives nanoseconds since `origin`."""

    origin: int
    """In nanoseconds since 1970."""
    of_stream: dict[str, int]
    of_host: dict[str, int]


def of_run(run: Run) -> Clock:
    """The processes of a host share one offset, so that no batch seems to arrive before it was made."""
    hosts: dict[str, int] = {}
    offsets: dict[str, int] = {}
    for stream in sorted(run.streams, key=lambda one: (one.process.kind == "worker", one.process.started)):
        own = stream.process.unix_offset
        usual = hosts.setdefault(stream.process.host, own)
        own = usual if abs(own - usual) < _SAME_CLOCK_NS else own
        offsets[stream.name] = offsets.get(stream.process.consumer or "", own)
    logs = [(log.host, int(log.calls["start"].min())) for log in run.io if len(log.calls)]
    firsts = [_first(stream) + offsets[stream.name] for stream in run.streams]
    origin = min([*firsts, *(first + hosts[host] for host, first in logs if host in hosts)], default=0)
    for host, first in sorted(logs):  # a host without a stream has no known offset, and so starts with the trace
        hosts.setdefault(host, origin - first)
    shifts = ({name: offset - origin for name, offset in some.items()} for some in (offsets, hosts))
    return Clock(origin, *shifts)


def _first(stream: Stream) -> int:
    columns = (stream.calls["start"], stream.work["start"], stream.usage["time"], stream.gpu["time"])
    times = (int(column.min()) for column in columns if len(column))
    return min([stream.process.started, *times, *(launch.start for launch in stream.launches)])
