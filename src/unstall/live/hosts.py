"""Each host's CPU, memory and GPUs now, and where its memory is heading."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.system.attempts import split_attempts
from unstall.analysis.system.devices import measure_gpus
from unstall.analysis.system.resources import growth_towards_limit
from unstall.live.moment import MEMORY_WINDOWS, Moment
from unstall.live.status import GpuNow, HostNow
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_TREND_WINDOWS = (MEMORY_WINDOWS, 10, 3, 1)


def of(moment: Moment) -> tuple[HostNow, ...]:
    """Those with a system stream."""
    systems = {host: s for host, s in split_attempts(moment.run)[-1].systems.items() if len(s.usage)}
    return tuple(_host(moment, systems[name]) for name in sorted(systems))


def _host(moment: Moment, system: Stream) -> HostNow:
    name, limit = system.process.host, moment.memory_limit
    known = system.usage[system.usage["memory"] >= 0]
    memory = int(known["memory"][-1]) if len(known) else None
    growth = None
    if memory is not None and limit and name in moment.first_batch and moment.is_running:
        growth = _growth(known[known["time"] > moment.first_batch[name]], moment.window, limit)
    cpu = _last(system.usage[system.usage["cpu"] >= 0], moment.window)
    elapsed = int(cpu["time"][-1] - cpu["time"][0]) if len(cpu) else 0
    return HostNow(
        name=name,
        cores_used=max(int(cpu["cpu"][-1] - cpu["cpu"][0]), 0) / elapsed if elapsed else None,
        memory_bytes=memory,
        limit_bytes=limit,
        growth=growth,
        seconds_left=max(limit - memory, 0) / growth if growth and limit and memory else None,
        gpus=tuple(_gpus(moment, system)),
    )


def _last(rows: RowArray, seconds: float) -> RowArray:
    """Those that cover the last seconds."""
    first = int(np.searchsorted(rows["time"], rows["time"][-1] - seconds * 1e9, "right")) if len(rows) else 0
    return rows[max(first - 1, 0) :]


def _growth(usage: RowArray, window: float, limit: int) -> float | None:
    """Bytes a second over the longest stretch that shows a trend, if memory still rises now."""
    for windows in _TREND_WINDOWS:
        rows = _last(usage, windows * window)
        seconds = int(rows["time"][-1] - rows["time"][0]) / 1e9 if len(rows) else 0
        if seconds >= window and (growth := growth_towards_limit(rows, limit)):
            return growth
    return None


def _gpus(moment: Moment, system: Stream) -> Iterator[GpuNow]:
    for card in (card for card in measure_gpus(moment.run) if card.host == system.process.host):
        rows = _last(system.gpu[system.gpu["gpu"] == card.index], moment.window)
        busy, memory = (rows[name][rows[name] >= 0] for name in ("utilisation", "memory"))
        yield GpuNow(
            index=card.index,
            name=card.name,
            utilisation=float(busy.mean()) / 100 if len(busy) else None,
            memory_bytes=int(memory[-1]) if len(memory) else None,
            total_bytes=card.total_bytes,
        )
