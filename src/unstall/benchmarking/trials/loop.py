"""Iterate over a loader as a training loop would, within the limits of a trial."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from typing import Any

from unstall.benchmarking.trials import batches
from unstall.capture.recorder.process import current_recorder
from unstall.capture.sampler.stacks import StageLabel
from unstall.capture.sampler.thread_state import SPEED_TEST_EVERY_NS
from unstall.capture.session import try_inspect
from unstall.runfile.trial import SampleFingerprints, TrialLimits

# An epoch with no limit of its own may be endless, so it is cut. With a `len()`, it is more likely to end.
CUT_SECONDS_WITH_LENGTH = 60
CUT_SECONDS_WITHOUT_LENGTH = 10
CUT_BATCHES = 1_000_000
_MAX_FINGERPRINTS = 4096
# A few batches tell too little, so a slow loader's tuning trial goes on until it has these, up to this many times over.
_MIN_TUNING_BATCHES = 24
_MAX_TUNING_OVERTIME = 10


class SyncedLoader:
    """A loader whose batches count as delivered only once they are ready on their device.

    `rebuild` replaces an iterator that an earlier epoch has used up, and `sync` is the user's way to wait for a batch.
    """

    def __init__(self, loader: Iterable[Any], rebuild: Callable[[], Any] | None, sync: Callable[[Any], Any] | None):
        self._loader, self._rebuild, self._sync = loader, rebuild, sync
        self._was_iterated = False

    def __iter__(self) -> Iterator[Any]:
        if self._was_iterated and self._rebuild is not None:
            self._loader = self._rebuild()
        self._was_iterated = True
        return self._yield_when_ready(iter(self._loader))

    def _yield_when_ready(self, iterator: Iterator[Any]) -> Iterator[Any]:
        # No variable here may hold a batch while the next is made, or memory would be one batch too high.
        first = [batch for _, batch in zip(range(1), iterator, strict=False)]
        if not first:
            return
        if (sync := self._sync or try_inspect(batches.make_device_sync, first[0])) is None:
            yield first.pop()
            yield from iterator
            return

        def wait_for(batch: Any) -> Any:
            sync(batch)
            return batch

        labelled_wait = wait_for if self._sync else StageLabel("device sync", depth=0)(wait_for)
        yield labelled_wait(first.pop())
        yield from map(labelled_wait, iterator)


class TrialLoop:
    """Runs the epochs of one trial. It keeps `heartbeat[0]` at the number of batches, for another process to watch."""

    def __init__(
        self, limits: TrialLimits, length: int | None, heartbeat: MutableSequence[int], *, fingerprint: bool
    ) -> None:
        self.batch_count = 0
        self.last_batch: object = None
        self.warmup_batches: int | None = None
        """The length of a warm-up that was asked for, once it is over."""
        if limits.asks_warmup and not (limits.warmup_time or limits.warmup_batches):
            self.warmup_batches = 0
        self.cut_note: str | None = None
        self.is_out_of_time = False
        self.fingerprints = SampleFingerprints((), whole_epoch=False) if fingerprint else None
        self._limits, self._heartbeat = limits, heartbeat
        self._cut_seconds: float | None = None
        if limits.max_time is None and limits.max_batches is None:
            self._cut_seconds = CUT_SECONDS_WITHOUT_LENGTH if length is None else CUT_SECONDS_WITH_LENGTH
        self._earlier_seconds = 0.0
        self._timing_start: float | None = None

    def run_epoch(self, loader: Iterable[Any]) -> None:
        """Make one pass over the loader, or as much of one as the limits allow."""
        # This loop's own time counts against the loader, so most batches only pass one check on local variables.
        limits, heartbeat, clock, recorder = self._limits, self._heartbeat, time.monotonic, current_recorder()
        started = clock()
        count = counted_from = self.batch_count
        is_warming_up = limits.asks_warmup and self.warmup_batches is None
        max_count, deadline, next_check = 0, math.inf, 0.0
        fingerprints: list[int] | None = [] if self.fingerprints and not count else None
        is_whole = True
        self.last_batch = batch = None
        for batch in loader:
            heartbeat[0] = count = count + 1
            if limits.step_time or fingerprints is not None:
                self._simulate_step(batch, fingerprints)
            if count < max_count and clock() < next_check:
                continue
            if recorder is not None and not recorder.closed:
                recorder.sampler.measure_core_speed()
            if is_warming_up:
                seconds = self._earlier_seconds + clock() - started
                if is_warming_up := count < (limits.warmup_batches or 0) or seconds < (limits.warmup_time or 0):
                    continue
                self.warmup_batches = counted_from = count
            if not max_count:  # the clock starts after the first batch, which may include a compilation
                max_count, deadline = self._epoch_limits(counted_from)
            if (count >= max_count or clock() >= deadline) and self._may_stop(count, counted_from):
                is_whole = False
                break
            next_check = min(deadline, clock() + SPEED_TEST_EVERY_NS / 1e9)
        self._earlier_seconds += clock() - started
        self.batch_count, self.last_batch = count, batch
        self.is_out_of_time = self._has_tuned_long_enough(count)
        if fingerprints is not None:
            is_whole = is_whole and len(fingerprints) < _MAX_FINGERPRINTS
            self.fingerprints = SampleFingerprints(tuple(fingerprints[:_MAX_FINGERPRINTS]), is_whole)

    def _epoch_limits(self, counted_from: int) -> tuple[int, float]:
        """Return the batch count and the time at which this epoch ends, if it starts counting now."""
        limits, now = self._limits, time.monotonic()
        self._timing_start = self._timing_start or now
        if limits.total_time is not None:
            return sys.maxsize, self._timing_start + limits.total_time
        if self._cut_seconds is not None:
            return counted_from + CUT_BATCHES, now + self._cut_seconds
        max_count = counted_from + limits.max_batches if limits.max_batches else sys.maxsize
        return max_count, now + (limits.max_time or math.inf)

    def _may_stop(self, count: int, counted_from: int) -> bool:
        """Return whether an epoch that has reached a limit ends here, and note a limit that the user did not set."""
        if self._limits.total_time is not None:
            return self._has_tuned_long_enough(count)
        if self._cut_seconds is not None:
            limit = f"{CUT_BATCHES:,} batches" if count - counted_from >= CUT_BATCHES else f"{self._cut_seconds} s"
            self.cut_note = f"An epoch had not ended after {limit}, and was cut there. Set --max-time or --max-batches."
        return True

    def _has_tuned_long_enough(self, count: int) -> bool:
        if self._limits.total_time is None or self._timing_start is None:
            return False
        allowed_seconds = self._limits.total_time * (1 if count >= _MIN_TUNING_BATCHES else _MAX_TUNING_OVERTIME)
        return time.monotonic() - self._timing_start >= allowed_seconds

    def _simulate_step(self, batch: object, fingerprints: list[int] | None) -> None:
        """Spend the time of a training step, part of it on fingerprinting the batch."""
        limits, started, cpu_started = self._limits, time.monotonic(), time.thread_time()
        if fingerprints is not None and len(fingerprints) < _MAX_FINGERPRINTS:
            fingerprints += try_inspect(batches.fingerprint_batch, batch) or []
        if cpu_seconds := limits.step_time * limits.step_on_cpu:
            while time.thread_time() - cpu_started < cpu_seconds:
                pass
            started = max(started, time.monotonic() - cpu_seconds)  # waiting for a core makes a real step longer too
        time.sleep(max(started + limits.step_time - time.monotonic(), 0))
