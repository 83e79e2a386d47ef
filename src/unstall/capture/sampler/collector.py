"""Time the garbage collector's pauses."""

from __future__ import annotations

import contextlib
import functools
import gc
from time import monotonic_ns

from unstall.runfile import layout
from unstall.runfile.codes import TimeKind
from unstall.runfile.writer import StreamWriter

_NOTABLE_NS = 5_000_000


class Collections:
    """Notes when each collection starts and stops, until `close`.

    The callback runs no Python code. Python would run a pending signal handler in it, and then discard what that
    raises: Ctrl-C during a long collection would be lost. So the call `callback(phase, info)` is made into
    `getattr(clock, phase, info)`, where reading either attribute appends the time to a list.
    """

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._written = (0, 0)  # the start and stop of the last pause that `write` took
        attributes = {
            phase: property(functools.partial(next, map(times.append, iter(monotonic_ns, None))))
            for phase, times in (("start", self._starts), ("stop", self._stops))
        }
        self._callback = functools.partial(getattr, type("Clock", (), attributes)())
        gc.callbacks.append(self._callback)

    def write(self, writer: StreamWriter) -> None:
        """Add a row for each long pause since the last call."""
        if self._stops and not (self._starts and self._starts[0] <= self._stops[0]):
            del self._stops[0]  # the callback went in during that collection
        count = len(self._stops)
        starts, stops = self._starts[:count], self._stops[:count]
        del self._starts[:count], self._stops[:count]
        if max(map(int.__sub__, stops, starts), default=0) >= _NOTABLE_NS:
            for start, stop in zip(starts, stops, strict=False):
                if stop - start >= _NOTABLE_NS:
                    self._written = (start, stop)
                    writer.add(layout.WEIGHTS, stop, 0, TimeKind.COLLECTING, 0, 0, stop - start)

    def paused_since(self, moment: int) -> int:
        """The nanoseconds of the collections that began after `moment`. Nothing is looked up if that was just now."""
        passed = monotonic_ns() - moment
        if passed < _NOTABLE_NS:
            return 0
        # The recorder's thread may have made the collection, and written it too, while this one waited for the GIL.
        latest = {*zip(self._starts[::-1], self._stops[::-1], strict=False), self._written}
        return min(sum(max(stop - start, 0) for start, stop in latest if start >= moment), passed)

    def close(self) -> None:
        """Take the callback out."""
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)
