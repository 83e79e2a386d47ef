"""Iterate as a training loop would, within the limits."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from typing import Any

from unstall.benchmarking import batches
from unstall.capture import session
from unstall.capture.sampler.labels import Labelled
from unstall.capture.sampler.lanes import GAUGE_EVERY_NS
from unstall.runfile.trial import Limits, Prints

# An epoch with no limit of its own may be endless. With a `len()` that is less likely.
SECONDS_IF_SIZED, SECONDS_IF_UNSIZED, BATCHES_IF_UNLIMITED = 60, 10, 1_000_000
_MAX_PRINTS = 4096
_MIN_TUNING_BATCHES, _MAX_TUNING_STRETCH = 24, 10


class Synced:
    """A loader whose batches count as delivered only once they are ready. `remake` replaces a used-up iterator."""

    def __init__(self, loader: Iterable[Any], remake: Callable[[], Any] | None, sync: Callable[[Any], Any] | None):
        self._loader, self._remake, self._sync = loader, remake, sync
        self._used = False

    def __iter__(self) -> Iterator[Any]:
        if self._used and self._remake is not None:
            self._loader = self._remake()
        self._used = True
        return self._ready(iter(self._loader))

    def _ready(self, iterator: Iterator[Any]) -> Iterator[Any]:
        # No name here may hold a batch while the next is made, or memory would be a batch too high.
        first = [batch for _, batch in zip(range(1), iterator, strict=False)]
        if not first:
            return
        if (sync := self._sync or session.optional(batches.device_sync, first[0])) is None:
            yield first.pop()
            yield from iterator
            return

        def ready(batch: Any) -> Any:
            sync(batch)
            return batch

        labelled = ready if self._sync else Labelled("device sync", depth=0)(ready)
        yield labelled(first.pop())
        yield from map(labelled, iterator)


class Loop:
    """`beat[0]` is kept at the number of batches so far, for another process to see."""

    def __init__(self, limits: Limits, length: int | None, beat: MutableSequence[int], *, printing: bool) -> None:
        self.done = 0
        self.batch: object = None
        """The last one."""
        self.warmup: int | None = (
            0 if limits.asks_warmup and not (limits.warmup_time or limits.warmup_batches) else None
        )
        """Its batches, once a warm-up that was asked for is over."""
        self.note: str | None = None
        self.is_over = False
        self.prints = Prints((), whole_epoch=False) if printing else None
        self._limits, self._beat = limits, beat
        unlimited = limits.max_time is None and limits.max_batches is None
        self._cut_after = (SECONDS_IF_UNSIZED if length is None else SECONDS_IF_SIZED) if unlimited else None
        self._seconds = 0.0
        self._first: float | None = None

    def epoch(self, loader: Iterable[Any]) -> None:
        """One pass, or as much of it as the limits allow."""
        limits, beat, clock = self._limits, self._beat, time.monotonic
        began, done, warming = clock(), self.done, limits.asks_warmup and self.warmup is None
        counted_from, last, deadline, pause, recorder = done, 0, math.inf, 0.0, session.recorder()
        seen: list[int] | None = [] if self.prints and not done else None
        whole, self.batch, batch = True, None, None
        for batch in loader:
            beat[0] = done = done + 1
            if limits.step_time or seen is not None:
                self._step(batch, seen)
            if done < last and clock() < pause:
                continue
            if recorder is not None and not recorder.closed:
                recorder.lanes.gauge_speed()
            if warming:
                elapsed = self._seconds + clock() - began
                if warming := done < (limits.warmup_batches or 0) or elapsed < (limits.warmup_time or 0):
                    continue
                self.warmup = counted_from = done
            if not last:  # the clock starts after the first batch, which may include a compilation
                last, deadline = self._bounds(counted_from)
            if (done >= last or clock() >= deadline) and self._stops(done, counted_from, last):
                whole = False
                break
            pause = min(deadline, clock() + GAUGE_EVERY_NS / 1e9)
        self._seconds += clock() - began
        self.done, self.batch = done, batch
        self.is_over = limits.total_time is not None and self._time_is_up(done)
        if seen is not None:
            self.prints = Prints(tuple(seen[:_MAX_PRINTS]), whole and len(seen) < _MAX_PRINTS)

    def _bounds(self, counted_from: int) -> tuple[int, float]:
        limits, now = self._limits, time.monotonic()
        self._first = self._first or now
        if limits.total_time is not None:
            return 1 << 62, self._first + limits.total_time
        if self._cut_after is not None:
            return counted_from + BATCHES_IF_UNLIMITED, now + self._cut_after
        return counted_from + (limits.max_batches or 1 << 62), now + (limits.max_time or math.inf)

    def _stops(self, done: int, counted_from: int, last: int) -> bool:
        if self._limits.total_time is not None:
            return self._time_is_up(done)
        if self._cut_after is not None:
            limit = f"{done - counted_from:,} batches" if done >= last else f"{self._cut_after} s"
            self.note = f"An epoch had not ended after {limit}, and was cut there. Set --max-time or --max-batches."
        return True

    def _time_is_up(self, done: int) -> bool:
        """A slow loader gets longer, since a few batches tell too little."""
        assert self._limits.total_time is not None
        stretch = (time.monotonic() - (self._first or math.inf)) / self._limits.total_time
        return stretch >= (1 if done >= _MIN_TUNING_BATCHES else _MAX_TUNING_STRETCH)

    def _step(self, batch: object, seen: list[int] | None) -> None:
        limits, began, cpu = self._limits, time.monotonic(), time.thread_time()
        if seen is not None and len(seen) < _MAX_PRINTS:
            seen += session.optional(batches.fingerprints, batch) or []
        if on_cpu := limits.step_time * limits.step_on_cpu:
            while time.thread_time() - cpu < on_cpu:
                pass
            began = max(began, time.monotonic() - on_cpu)  # waiting for a core made the step longer
        time.sleep(max(began + limits.step_time - time.monotonic(), 0))
