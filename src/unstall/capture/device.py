"""Record the time that a GPU loses to each call of a loader, and the time of a few batches' copies to it.

An event goes on the stream before the call and another after it. The device reaches the first when it has finished the
work that was queued before the call, and the second no earlier than the call returns. So the time between the two is
what the device really lost. Nothing here synchronises the device or starts CUDA.
"""

from __future__ import annotations

import os
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from types import FrameType
from typing import Any, NamedTuple

from unstall.capture import session
from unstall.capture.sampler.tracer import can_trace
from unstall.runfile import layout
from unstall.runfile.codes import DeviceMetric
from unstall.runfile.writer import StreamWriter

# A pair of events costs some tens of microseconds. Of batches that come more quickly than this, a random part gets one.
_TIME_EVERY_BATCH_NS = 4_000_000
_CYCLE_SMOOTHING_CALLS = 8
# The memory is read often at first, while the loader's queue of pinned batches fills. The interval then doubles.
_FIRST_MEMORY_INTERVAL_NS, _MAX_MEMORY_INTERVAL_NS = 20_000_000, 5_000_000_000
# Watching for copies slows the step, so it is done for a few batches after the warm-up, and then seldom.
_WARM_UP_BATCHES, _FIRST_WATCHED_BATCHES, _WATCH_INTERVAL_NS = 3, 6, 30_000_000_000
_MAX_PROFILE_EVENTS = 4000  # Lightning makes some thousand calls between the loader and the copy
# A device that is this many spans behind the host gets no more events until it has caught up.
_MAX_PENDING_SPANS = 256


class DeviceTimer:
    """Times the device across the calls of one loader, on the thread that made the timer.

    An iterator may be handed to a background thread. Its calls do not hold the steps up, and a query from there would
    spoil a graph that the trainer is capturing, so they are ignored.
    """

    def __init__(self, writer: StreamWriter, source: int, cuda: Any, index: int) -> None:
        self._writer, self._source, self._cuda = writer, source, cuda
        self._thread = get_ident()
        self._stream = StreamTimer(cuda, index)
        self._copies = _CopyTimer(self._stream, self._write_row)
        self._random = random.Random()
        self._start_event: Any = None
        self._start_ns = 0
        self._last_call_ns = monotonic_ns()
        self._cycle_ns = _TIME_EVERY_BATCH_NS  # the moving average of the time from one call to the next
        self._last_call_was_batch = True
        self._memory_due_ns, self._memory_interval_ns = 0, _FIRST_MEMORY_INTERVAL_NS
        self._described_gpus: set[int] = set()
        self._describe_gpu(index)

    @session.guarded
    def before_call(self, *, batch: bool) -> None:
        """Note that a call of the loader begins: `next()` if `batch`, or else `iter()` or a lazy batch's read."""
        if get_ident() != self._thread:
            return
        _stop_watching_copies()
        now = monotonic_ns()
        self._cycle_ns += (now - self._last_call_ns - self._cycle_ns) // _CYCLE_SMOOTHING_CALLS
        self._last_call_ns = now
        # An epoch's first wait is unlike the others, so no other can stand for it.
        is_ordinary = batch and self._last_call_was_batch
        if not is_ordinary or self._random.random() * _TIME_EVERY_BATCH_NS < self._cycle_ns:
            self._stream.discard(self._start_event)
            self._start_ns, self._start_event = now, self._stream.begin()
        self._last_call_was_batch = batch
        if batch:
            self._copies.before_batch(now)

    @session.guarded
    def after_call(self) -> None:
        """Note that the call of the loader has just ended."""
        if get_ident() != self._thread:
            return
        _stop_watching_copies()
        if self._start_event is not None:
            start_ns, event, self._start_event = self._start_ns, self._start_event, None
            self._stream.end(event, lambda lost_ns: self._write_row(start_ns, DeviceMetric.LOST, lost_ns, 0))
            if start_ns >= self._memory_due_ns:
                self._record_memory(start_ns)

    @session.guarded
    def before_step(self) -> None:
        """Note that a batch is about to be returned. Nothing of unstall's may run between this and the step."""
        if get_ident() == self._thread:
            self._copies.before_step()

    def _record_memory(self, now: int) -> None:
        """Write how much host memory is pinned, and describe each GPU that the program has begun to use."""
        self._memory_due_ns = now + self._memory_interval_ns
        self._memory_interval_ns = min(2 * self._memory_interval_ns, _MAX_MEMORY_INTERVAL_NS)
        if (pinned := pinned_bytes(self._cuda)) is not None:
            self._write_row(now, DeviceMetric.PINNED, 0, pinned)
        for index in range(self._cuda.device_count()):
            if index not in self._described_gpus and device_bytes(self._cuda, index):
                self._describe_gpu(index)

    def _describe_gpu(self, index: int) -> None:
        self._described_gpus.add(index)
        gpu = self._cuda.get_device_properties(index)
        uuid = f"GPU-{gpu.uuid}" if hasattr(gpu, "uuid") else None
        self._writer.event("card", index=index, name=gpu.name, uuid=uuid, memory_bytes=gpu.total_memory)

    def _write_row(self, time_ns: int, metric: int, duration_ns: int, size_bytes: int) -> None:
        self._writer.add(layout.DEVICE, time_ns, self._source, metric, duration_ns, size_bytes)


@session.guarded
def create_device_timer(writer: StreamWriter, source: int) -> DeviceTimer | None:
    """Return a timer for the GPU that the program uses, or None if it has put nothing on one yet.

    An event on any other GPU would cost a context there.
    """
    cuda = sys.modules.get("torch.cuda")
    # Another thread may be in the middle of importing it.
    if cuda is None or not getattr(cuda, "is_initialized", bool)():
        return None
    candidates = (cuda.current_device(), *range(cuda.device_count()))
    index = next((index for index in candidates if device_bytes(cuda, index)), None)
    return None if index is None else DeviceTimer(writer, source, cuda, index)


class _OpenCopy(NamedTuple):
    """A call of `Tensor.to` or `Tensor.cuda` that has not returned yet."""

    start_event: Any
    metric: int
    size_bytes: int
    device_bytes_before: int


class _CopyTimer:
    """Times the copies to the device of a few batches. All copies of one batch are written with the same time.

    A wrapper around `Tensor.to` would make `torch.compile` trace it. A profile function sees the calls from outside.
    """

    def __init__(self, stream: StreamTimer, write_row: Callable[[int, int, int, int], object]) -> None:
        self._stream, self._write_row = stream, write_row
        self._batches = self._due_ns = self._events_left = 0
        self._batch_start_ns = 0  # 0 unless the present batch is watched
        self._loader_copies: bool | None = None  # None until one call of the loader has been watched
        self._in_step = False
        self._open_copy: _OpenCopy | None = None

    def before_batch(self, now: int) -> None:
        """Decide whether to watch the batch that is being asked for."""
        self._batches += 1
        self._batch_start_ns = now if self._batches > _WARM_UP_BATCHES and now >= self._due_ns else 0
        # Wrappers such as accelerate's copy within the call. Watching slows it, so one that does not is left alone.
        if self._batch_start_ns and self._loader_copies is not False:
            self._start_watching(in_step=False)

    def before_step(self) -> None:
        """Watch the start of the step, if this batch is watched."""
        if self._batch_start_ns:
            if self._batches >= _WARM_UP_BATCHES + _FIRST_WATCHED_BATCHES:
                self._due_ns = monotonic_ns() + _WATCH_INTERVAL_NS
            self._loader_copies = bool(self._loader_copies)
            self._start_watching(in_step=True)

    def _start_watching(self, *, in_step: bool) -> None:
        if can_trace():
            if self._open_copy is not None:
                self._stream.discard(self._open_copy.start_event)
            self._events_left, self._in_step, self._open_copy = _MAX_PROFILE_EVENTS, in_step, None
            sys.setprofile(self._on_profile_event)

    def _on_profile_event(self, frame: FrameType, event: str, function: Any) -> None:
        self._events_left -= 1
        if (self._events_left <= 0 and self._open_copy is None) or (event == "call" and _enters_compiled_code(frame)):
            sys.setprofile(None)
        elif event.startswith("c_") and getattr(function, "__name__", None) in ("to", "cuda"):
            if event == "c_call":
                self._begin_copy(getattr(function, "__self__", None))
            else:
                self._end_copy()

    @session.guarded
    def _begin_copy(self, tensor: Any) -> None:
        stream, torch = self._stream, sys.modules["torch"]
        # Under a torch function mode, as after `set_default_device`, the call is made again from within itself.
        if self._open_copy is not None or type(tensor) is not torch.Tensor or not stream.may_call_cuda():
            return
        if tensor.is_cpu and tensor.layout == torch.strided:
            metric = DeviceMetric.PINNED_COPY if tensor.is_pinned() else DeviceMetric.COPY
            size_bytes = tensor.numel() * tensor.element_size()
            bytes_before = device_bytes(stream.cuda, stream.index) or 0
            self._open_copy = _OpenCopy(stream.begin(), metric, size_bytes, bytes_before)

    @session.guarded
    def _end_copy(self) -> None:
        if (copy := self._open_copy) is None:
            return
        self._open_copy = None
        stream, batch_start_ns = self._stream, self._batch_start_ns

        def write_copy(duration_ns: int) -> None:
            if reached_device:
                self._write_row(batch_start_ns, copy.metric, duration_ns, copy.size_bytes)

        stream.end(copy.start_event, write_copy)
        # The call's arguments cannot be seen, and `to(dtype)` is no copy to the device. The memory is read after the
        # second event, so that reading it is not timed.
        reached_device = (device_bytes(stream.cuda, stream.index) or 0) > copy.device_bytes_before
        if reached_device and not self._in_step:
            self._loader_copies = True


def _stop_watching_copies() -> None:
    """Remove this thread's profile function if it is a copy timer's, whichever loader that belongs to."""
    if isinstance(getattr(sys.getprofile(), "__self__", None), _CopyTimer):
        sys.setprofile(None)


def _enters_compiled_code(frame: FrameType) -> bool:
    """Return whether the frame starts a `torch.compile` function, where Dynamo would trace the profile function.

    `zero_grad`, which often precedes the copy, passes through Dynamo too, but only to turn it off.
    """
    if not _is_dynamo_frame(frame) or (frame.f_back is not None and _is_dynamo_frame(frame.f_back)):
        return False
    return not getattr(frame.f_code, "co_qualname", "").startswith("DisableContext.")


def _is_dynamo_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch._dynamo")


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
