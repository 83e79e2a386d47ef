"""Time the stream across each call of a loader.

The device reaches the first event when it has finished the work that was queued before the call, and the second no
earlier than the call returns. So the time between them is what the device really lost.
"""

from __future__ import annotations

import random
import sys
from threading import get_ident
from time import monotonic_ns
from typing import Any

from unstall.capture import session
from unstall.capture.device import copies, memory
from unstall.capture.device.events import Spans
from unstall.runfile import layout
from unstall.runfile.codes import DeviceMetric
from unstall.runfile.writer import StreamWriter

# A pair of events costs some tens of microseconds. Of batches that come more quickly, a random part gets one.
_EVERY_BATCH_NS = 4_000_000
_SMOOTHING = 8
# The memory is read often at first, while the loader's queue of pinned batches fills.
_FIRST_SURVEY_NS, _SURVEY_NS = 20_000_000, 5_000_000_000


class Clock:
    """For one loader, on the thread that made it.

    An iterator may be handed to a background thread. Its calls do not hold the steps up, and a query from there would
    spoil a graph that the trainer is capturing, so they are ignored.
    """

    def __init__(self, writer: StreamWriter, source: int, cuda: Any, index: int) -> None:
        self._writer, self._source, self._cuda = writer, source, cuda
        self._thread = get_ident()
        self._spans = Spans(cuda, index)
        self._copies = copies.Copies(self._spans, self._write)
        self._random = random.Random()
        self._time, self._event = 0, None
        self._last, self._cycle, self._follows_other = monotonic_ns(), _EVERY_BATCH_NS, False
        self._survey_due, self._survey_period = 0, _FIRST_SURVEY_NS
        self._cards: set[int] = set()
        self._name_card(index)

    @session.guarded
    def before(self, *, batch: bool) -> None:
        """Call this as a call of the loader begins: `next()` if `batch`, or else `iter()` or a lazy batch's read."""
        if get_ident() != self._thread:
            return
        copies.stop()
        now = monotonic_ns()
        self._cycle, self._last = self._cycle + (now - self._last - self._cycle) // _SMOOTHING, now
        # An epoch's first wait is unlike the others, so no other can stand for it.
        if not batch or self._follows_other or self._random.random() * _EVERY_BATCH_NS < self._cycle:
            self._spans.drop(self._event)
            self._time, self._event = now, self._spans.begin()
        self._follows_other = not batch
        if batch:
            self._copies.before_batch(now)

    @session.guarded
    def after(self) -> None:
        """Call this as soon as it has ended."""
        if get_ident() != self._thread:
            return
        copies.stop()
        if self._event is not None:
            time, event, self._event = self._time, self._event, None
            self._spans.end(event, lambda nanoseconds: self._write(time, DeviceMetric.LOST, nanoseconds, 0))
            if time >= self._survey_due:
                self._survey(time)

    @session.guarded
    def before_step(self) -> None:
        """Call this last before a batch is returned."""
        if get_ident() == self._thread:
            self._copies.before_step()

    def _survey(self, time: int) -> None:
        self._survey_due, self._survey_period = time + self._survey_period, min(2 * self._survey_period, _SURVEY_NS)
        if (pinned := memory.pinned(self._cuda)) is not None:
            self._write(time, DeviceMetric.PINNED, 0, pinned)
        for index in range(self._cuda.device_count()):
            if index not in self._cards and memory.on_device(self._cuda, index):
                self._name_card(index)

    def _name_card(self, index: int) -> None:
        self._cards.add(index)
        card = self._cuda.get_device_properties(index)
        uuid = f"GPU-{card.uuid}" if hasattr(card, "uuid") else None
        self._writer.event("card", index=index, name=card.name, uuid=uuid, memory_bytes=card.total_memory)

    def _write(self, time: int, kind: int, nanoseconds: int, size: int) -> None:
        self._writer.add(layout.DEVICE, time, self._source, kind, nanoseconds, size)


@session.guarded
def create(writer: StreamWriter, source: int) -> Clock | None:
    """None until the program has put something on a GPU. An event on any other would cost a context there."""
    cuda = sys.modules.get("torch.cuda")
    # Another thread may be in the middle of importing it.
    if cuda is None or not getattr(cuda, "is_initialized", bool)():
        return None
    used = (index for index in (cuda.current_device(), *range(cuda.device_count())) if memory.on_device(cuda, index))
    index = next(used, None)
    return None if index is None else Clock(writer, source, cuda, index)
