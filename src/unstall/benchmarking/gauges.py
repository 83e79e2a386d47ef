"""Memory and cache state over the stretches of one trial."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.system import resources
from unstall.benchmarking.result import Build
from unstall.runfile.run import Run
from unstall.runfile.trial import Cache, Mark, Trial

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_WARM, _COLD = 0.9, 0.1
_STRAY_BYTES = 1 << 20  # a library's own code is read from storage as it first runs


class Gauges:
    """The readings of the process tree. Memory is above the reading before the first factory."""

    def __init__(self, run: Run, trial: Trial) -> None:
        usage = next((stream.usage for stream in run.streams if len(stream.usage)), run.streams[0].usage)
        self.readings = usage[usage["memory"] >= 0]
        first = trial.dataset or trial.loader
        self._baseline = self._level(first.start) if first else None

    def during(self, start: int, end: int) -> RowArray:
        """The readings after `start`, up to `end`."""
        first, last = np.searchsorted(self.readings["time"], [start, end], "right")
        return self.readings[first:last]

    def peak(self, start: int, end: int) -> int | None:
        """With the spikes between readings."""
        readings = self.during(start, end)
        return self._above(int(readings["peak"].max()) if len(readings) else None)

    def average(self, start: int, end: int) -> int | None:
        """Weighted by time."""
        return self._above(resources.average_memory(self._around(start, end)))

    def gain(self, start: int, end: int) -> int | None:
        """From the last reading before one time to the last before another."""
        before, after = self._level(start), self._level(end)
        return None if before is None or after is None else max(after - before, 0)

    def build(self, mark: Mark | None) -> Build | None:
        """The cost of a factory's call."""
        if mark is None:
            return None
        peak, before = self.peak(mark.start, mark.end), self._above(self._level(mark.start))
        above = None if peak is None or before is None else max(peak - before, 0)
        return Build(seconds=mark.seconds, peak_memory_bytes=above, kept_memory_bytes=self.gain(mark.start, mark.end))

    def cache(self, first: Mark, last: Mark) -> Cache | None:
        """By what the page cache held of the data's files at the start, or else by where the bytes came from."""
        cached = first.cached
        if cached is None:
            readings = self._around(first.start, last.end)
            if len(readings) < 2 or readings["storage_read"].min() < 0:
                return None
            read, stored = (int(readings[name].max() - readings[name][0]) for name in ("read", "storage_read"))
            # Reads through pipes count too, so half from storage is as cold as it gets.
            cached = 1 if stored < _STRAY_BYTES else 1 - 2 * stored / max(read, 1)
        return "warm" if cached >= _WARM else "cold" if cached <= _COLD else "mixed"

    def _around(self, start: int, end: int) -> RowArray:
        first, last = np.searchsorted(self.readings["time"], [start, end], "right")
        return self.readings[max(first - 1, 0) : last]

    def _level(self, time: int) -> int | None:
        readings = self._around(time, time)
        return int(readings["memory"][0]) if len(readings) else None

    def _above(self, memory: int | None) -> int | None:
        return None if memory is None or self._baseline is None else max(memory - self._baseline, 0)
