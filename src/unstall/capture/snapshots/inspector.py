"""Decide when a look is affordable, and write what it saw."""

from __future__ import annotations

from time import monotonic_ns, thread_time_ns
from typing import Any

from unstall.capture import session
from unstall.capture.sampler.loader_state import LoaderState
from unstall.capture.sampler.thread_state import ThreadState
from unstall.capture.session import try_inspect
from unstall.capture.snapshots import arrays, padding, prints
from unstall.capture.snapshots.counters import Counters
from unstall.runfile.writer import StreamWriter

_BUDGET = 0.001
_HALVED_AFTER_SECONDS = 10
_MAX_SLOWDOWN = 16
# The first batches are all looked at, because every worker and rank then has the same positions to compare.
_FIRST_LOOKS, _FIRST_CREDIT_NS = 3, 2_000_000
CLOSELY_WATCHED_EPOCHS = 3
_LATE_START_NS = 500_000_000  # the workers of later epochs may be many and short-lived
_MAX_PRINTED = 200


class Inspector:
    """Looks at one source in one process. `age` is how many seconds the run is older than the process."""

    def __init__(self, writer: StreamWriter, account: LoaderState, age: float, *, forked: bool = False) -> None:
        self._writer = writer
        self._account = account
        self._counters = Counters(forked=forked)
        self._born = monotonic_ns() - int(age * 1e9)
        self._credit = self._free = self._looks = 0
        self._due = monotonic_ns() + _LATE_START_NS

    def begin_epoch(self, number: int) -> None:
        """Epochs are counted from 0 over the whole run. The first few get more, as one may be a mere peek."""
        if number < CLOSELY_WATCHED_EPOCHS:
            self._free, self._due = _FIRST_LOOKS, 0
            self._credit = _FIRST_CREDIT_NS // (1 + number)
            self._account.open_files.enable()

    @session.guarded
    def after_batch(self, lane: ThreadState, batch: object, samples: int, **position: int) -> None:
        """Call this on the producing thread, outside the timed call. `batch` is None if a worker has seen it."""
        account = self._account
        account.open_files.count_closed_files()
        if (now := monotonic_ns()) < self._due:
            return
        copied = self._counters.read_copied()  # it keeps to a schedule of its own, outside the budget
        began, totals = thread_time_ns(), account.estimate()
        self._writer.event(
            "look",
            source=account.source_id,
            time=now,
            loading=totals.wall,
            loading_cpu=totals.cpu,
            loading_queued=totals.queued,
            batch=None if batch is None else try_inspect(self._describe, batch, samples),
            copied=copied,
            gil=vars(account.gil).copy(),
            files=account.open_files.summary(),
            **self._counters.read(lane),
            **position,
        )
        self._looks += 1
        self._free -= 1
        if self._free <= 0:
            cost = thread_time_ns() - began
            self._credit -= cost
            slowdown = min(1 + (now - self._born) / 1e9 / _HALVED_AFTER_SECONDS, _MAX_SLOWDOWN)
            self._due = now + int(cost * slowdown / _BUDGET) if self._credit <= 0 else 0

    def _describe(self, batch: object, samples: int) -> dict[str, Any]:
        parts = arrays.parts_of(batch)
        if samples < 0:
            samples = len(parts.columns[0]) if parts.columns else 0
        found: dict[str, Any] = {
            "samples": samples,
            "bytes": parts.bytes,
            "wide_bytes": parts.wide_bytes,
            "tensors": parts.tensors,
            "opaque": parts.opaque,
        }
        columns = arrays.by_sample(parts.columns, samples)
        if (tokens := padding.measure(columns)) is not None:
            found["slots"], found["tokens"] = tokens
        if self._looks < _MAX_PRINTED:
            found["contents"], found["keys"] = prints.of_samples(columns)
            if parts.opaque and not any(getattr(column, "ndim", 1) > 1 for column in columns):
                found["contents"] = []  # the samples themselves were out of sight
        return found
