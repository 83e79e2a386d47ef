"""Time spans of a CUDA stream and read torch's memory counters, without waiting for the device."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

# A device that is this many spans behind the host gets no more events until it has caught up.
_MAX_PENDING_SPANS = 256


class _Span(NamedTuple):
    start: Any
    end: Any
    on_duration: Callable[[int], object]


# These are kept by device index, since an event stays with the device that it was first recorded on.
_spare_events: dict[int, list[Any]] = defaultdict(list)
_pending_spans: dict[int, deque[_Span]] = defaultdict(deque)
# No event is ever freed, because a forked worker that freed one would call into CUDA.
_all_events: list[Any] = []


class StreamTimer:
    """Times spans of one device's current stream with pairs of events. Only the main thread may use it.

    `cuda` is the module `torch.cuda`.
    """

    def __init__(self, cuda: Any, index: int) -> None:
        self.cuda, self.index = cuda, index
        self._spare, self._pending = _spare_events[index], _pending_spans[index]
        self._pid = os.getpid()

    def may_call_cuda(self) -> bool:
        """Return False in a forked child, and while a graph is being captured, which even a query would spoil."""
        return self._pid == os.getpid() and not self.cuda.is_current_stream_capturing()

    def begin(self) -> Any:
        """Record and return a span's first event, or return None if that is not allowed or the device is far behind."""
        if not self.may_call_cuda():
            return None
        if len(self._pending) >= _MAX_PENDING_SPANS:
            self._report_finished_spans()
        return self._record_event() if len(self._pending) < _MAX_PENDING_SPANS else None

    def end(self, start: Any, on_duration: Callable[[int], object]) -> None:
        """End the span that `begin` returned `start` for.

        A later call passes its nanoseconds to `on_duration`, once the device has got through it.
        """
        if start is None or not self.may_call_cuda():
            self.discard(start)
            return
        end = self._record_event()
        self._report_finished_spans()
        self._pending.append(_Span(start, end, on_duration))

    def discard(self, event: Any) -> None:
        """Give back an event from `begin` whose span will not be ended."""
        if event is not None:
            self._spare.append(event)

    def _record_event(self) -> Any:
        if not self._spare:
            _all_events.append(self.cuda.Event(enable_timing=True))
            self._spare.append(_all_events[-1])
        event = self._spare.pop()
        event.record(self.cuda.current_stream(self.index))
        return event

    def _report_finished_spans(self) -> None:
        # Both events are asked, because the program may have changed streams between them.
        while self._pending and self._pending[0].end.query() and self._pending[0].start.query():
            span = self._pending.popleft()
            self._spare += (span.start, span.end)
            span.on_duration(max(round(span.start.elapsed_time(span.end) * 1e6), 0))


def device_bytes(cuda: Any, index: int, counter: str = "allocated_bytes", statistic: str = "current") -> int | None:
    """Return a counter of torch's allocator for one GPU, or None if the allocator keeps none, as RMM's does.

    Reading it makes no context on the device.
    """
    try:
        # `memory_allocated` would flatten and sort all the counters to return this one.
        return int(cuda.memory_stats_as_nested_dict(index)[counter]["all"][statistic])
    except (RuntimeError, KeyError):
        return None


def pinned_bytes(cuda: Any) -> int | None:
    """Return the host memory that torch has pinned, its cache included, or None if this torch does not tell."""
    counters = cuda.host_memory_stats() if hasattr(cuda, "host_memory_stats") else {}
    # Where there is a counter for the reserved bytes, the allocated ones leave the cache out.
    pinned: int | None = counters.get("reserved_bytes.current", counters.get("allocated_bytes.current"))
    return pinned
