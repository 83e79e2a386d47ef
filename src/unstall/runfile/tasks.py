"""Tell which `unstall run` or `record` a stream belongs to, and when that ran. Each has written one system stream."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

from unstall.runfile.run import Stream


def began(stream: Stream) -> int:
    """Return when its process began to record, in nanoseconds since 1970."""
    return stream.process.started + stream.process.unix_offset


def stopped(system: Stream) -> int:
    """Return the time of its last reading, in nanoseconds since 1970."""
    return int(system.usage["time"].max(initial=system.process.started)) + system.process.unix_offset


def ranks_of(streams: Iterable[Stream]) -> set[int]:
    """Return the ranks that have a loader in any of them."""
    return {source.rank for stream in streams for source in stream.sources.values()}


def system_of_consumers(streams: Sequence[Stream]) -> dict[str, Stream]:
    """Return, by the name of each consumer, the last system stream that began before it on its host."""
    systems = sorted((stream for stream in streams if stream.process.kind == "system"), key=began)
    on_host = defaultdict(list)
    for system in systems:
        on_host[system.process.host].append(system)
    found = {}
    for stream in (stream for stream in streams if stream.process.kind == "consumer" and systems):
        candidates = on_host.get(stream.process.host) or systems
        found[stream.name] = candidates[max(bisect_right(candidates, began(stream), key=began) - 1, 0)]
    return found
