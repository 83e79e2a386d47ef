"""Time the copies to the device of a few batches.

A wrapper around `Tensor.to` would make `torch.compile` trace it. A profile function sees the same calls from outside.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import monotonic_ns
from types import FrameType
from typing import Any

from unstall.capture import session
from unstall.capture.device import memory
from unstall.capture.device.events import Spans
from unstall.capture.sampler.tracer import can_trace
from unstall.runfile.codes import DeviceMetric

_SKIPPED_BATCHES, _FIRST_BATCHES, _LATER_EVERY_NS = 3, 6, 30_000_000_000
_MAX_EVENTS = 4000  # Lightning makes some thousand calls between the loader and the copy


class Copies:
    """`write(time, kind, nanoseconds, bytes)` takes each copy. Those of one batch have the same time."""

    def __init__(self, spans: Spans, write: Callable[[int, int, int, int], object]) -> None:
        self._spans, self._write = spans, write
        self._batches = self._due = self._events = 0
        self._began = 0  # when the present batch was asked for, if it is one that is watched
        self._call_copies: bool | None = None
        self._in_step = False
        self._copying: tuple[Any, int, int, int] | None = None  # event, kind, bytes, and the device's memory before

    def before_batch(self, now: int) -> None:
        """Call this as `next()` begins."""
        self._batches += 1
        self._began = now if self._batches > _SKIPPED_BATCHES and now >= self._due else 0
        # Wrappers such as accelerate's copy within the call. Watching slows it, so one that does not is let be.
        if self._began and self._call_copies is not False:
            self._watch(in_step=False)

    def before_step(self) -> None:
        """Call this last before the batch is returned."""
        if self._began:
            self._due = monotonic_ns() + _LATER_EVERY_NS if self._batches >= _SKIPPED_BATCHES + _FIRST_BATCHES else 0
            self._call_copies = bool(self._call_copies)
            self._watch(in_step=True)

    def _watch(self, *, in_step: bool) -> None:
        if can_trace():
            if self._copying is not None:
                self._spans.drop(self._copying[0])
            self._events, self._in_step, self._copying = _MAX_EVENTS, in_step, None
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        self._events -= 1
        if (self._events <= 0 and self._copying is None) or (event == "call" and _enters_dynamo(frame)):
            sys.setprofile(None)
        elif event.startswith("c_") and getattr(function, "__name__", None) in ("to", "cuda"):
            if event == "c_call":
                self._begin_copy(getattr(function, "__self__", None))
            else:
                self._end_copy()

    @session.guarded
    def _begin_copy(self, tensor: Any) -> None:
        spans, torch = self._spans, sys.modules["torch"]
        # Under a torch function mode, as after `set_default_device`, the call is made again from within itself.
        if self._copying is not None or type(tensor) is not torch.Tensor or not spans.may_call_cuda():
            return
        if tensor.is_cpu and tensor.layout == torch.strided:
            kind = DeviceMetric.PINNED_COPY if tensor.is_pinned() else DeviceMetric.COPY
            size, before = tensor.numel() * tensor.element_size(), memory.on_device(spans.cuda, spans.index) or 0
            self._copying = (spans.begin(), kind, size, before)

    @session.guarded
    def _end_copy(self) -> None:
        if self._copying is None:
            return
        spans, time = self._spans, self._began
        (first, kind, size, before), self._copying = self._copying, None
        spans.end(first, lambda nanoseconds: copied and self._write(time, kind, nanoseconds, size))
        # The call's arguments cannot be seen, and `to(dtype)` is no copy to the device. This is asked after the
        # second event, so as to stay out of the time.
        copied = (memory.on_device(spans.cuda, spans.index) or 0) > before
        if copied and not self._in_step:
            self._call_copies = True


def stop() -> None:
    """End this thread's watch, whichever loader it is for."""
    if isinstance(getattr(sys.getprofile(), "__self__", None), Copies):
        sys.setprofile(None)


def _enters_dynamo(frame: FrameType) -> bool:
    """Inside a compiled function, Dynamo would take the profile function for the model's.

    `zero_grad`, which often precedes the copy, passes through Dynamo too, but only to turn it off.
    """
    if not _is_dynamos(frame) or (frame.f_back is not None and _is_dynamos(frame.f_back)):
        return False
    return not getattr(frame.f_code, "co_qualname", "").startswith("DisableContext.")


def _is_dynamos(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch._dynamo")
