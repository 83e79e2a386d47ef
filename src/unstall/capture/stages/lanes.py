"""What each thread is producing right now, and the probes that run on that thread itself."""

from __future__ import annotations

import math
import random
import sys
import threading
import weakref
from time import monotonic_ns, thread_time_ns
from types import FrameType

from unstall.capture import session
from unstall.capture.stages import tracer
from unstall.capture.stages.account import SHORT_NS, Account
from unstall.capture.stages.kernel import RunQueue
from unstall.capture.stages.stacks import StackTable
from unstall.capture.stages.ticker import Ticker
from unstall.model.codes import UNKNOWN, Seen, Weight
from unstall.runfile import layout
from unstall.runfile.writer import StreamWriter

# Metering a call costs some tens of microseconds, so after the first few it runs at most this often.
_METER_EVERY_NS = 10_000_000
_ALWAYS_METERED = 16
# Every tick is sampled at first; the gap grows by one tick for each so many samples.
_SAMPLES_PER_SLOWDOWN = 600
_MAX_TICKS_PER_SAMPLE = 50
_TRACE_BUDGET = 0.002
_TRACE_ITEMS = 4
_TRACE_LIMITS_NS = (10_000_000, 300_000_000)
_WORTH_TRACING = 0.05
_NEVER = 1 << 62


class Lanes:
    """The lanes of one process, and what they share."""

    def __init__(self, writer: StreamWriter, age: float) -> None:
        self.writer = writer
        self.stacks = StackTable(writer)
        self.random = random.Random()  # the program's own random state stays untouched
        self.age = age
        self.stopped = False
        self.switch_interval: float | None = None
        """The program's own, while the watcher has it lowered."""
        self.known: dict[int, weakref.ref[Lane]] = {}
        self.accounts: dict[int, Account] = {}
        """Those that may have changed since their totals were last written."""
        self.local = _Local(self)

    def all(self) -> list[Lane]:
        """The lanes of the threads that are alive."""
        return [lane for reference in list(self.known.values()) if (lane := reference()) is not None]

    def write(self, account: Account, kind: int, nanoseconds: int, stack: int = 0, landing: int = 0) -> None:
        """Add a row to the `weights` table."""
        self.writer.add(layout.WEIGHTS, monotonic_ns(), account.source, kind, stack, landing, nanoseconds)

    def write_totals(self) -> None:
        """Bring the stream's totals up to date."""
        for source in list(self.accounts):
            account = self.accounts.pop(source)
            changes = account.take_changes()
            for kind, nanoseconds in changes:
                self.write(account, kind, nanoseconds)
            if changes:
                self.accounts[source] = account

    def restore_switch_interval(self) -> None:
        """Undo what the watcher did to see into other threads."""
        interval, self.switch_interval = self.switch_interval, None
        if interval is not None:
            sys.setswitchinterval(interval)

    def yield_ticker(self) -> None:
        """Leave the timer's signal to a recording that begins inside this one."""
        for lane in self.all():
            lane.drop_ticker(forked=False)

    def stop(self, *, forked: bool) -> None:
        """End all probes."""
        self.stopped = True
        self.restore_switch_interval()
        for lane in self.all():
            lane.stop(forked=forked)


class _Local(threading.local):
    def __init__(self, lanes: Lanes) -> None:
        self.lane = Lane(lanes)
        key = id(self.lane)
        lanes.known[key] = weakref.ref(self.lane, lambda _: lanes.known.pop(key, None))


class Lane:
    """One thread that produces batches.

    Around each call into the pipeline, the caller sets `account`, calls `begin` if `due` has passed, and after
    it calls `end` if `due` has passed, or else adds the time to `account.unmetered`. That is spelled out at
    the call sites, because a function call more for every batch would be a tenth of the whole overhead.
    """

    def __init__(self, lanes: Lanes) -> None:
        self.account: Account | None = None
        self.due = 0
        self.thread = threading.get_ident()
        self.native_id = threading.get_native_id()
        self.is_main = self.thread == threading.main_thread().ident
        self.flags = 0 if self.is_main else Seen.OFF_MAIN
        # What the hooks deeper in the call learn about the batch, for the caller to pick up.
        self.items = self.ticket = self.receive = UNKNOWN
        self.ticker: Ticker | None = None
        self.trace: tracer.Trace | None = None
        self._lanes = lanes
        self._queue = RunQueue()
        self._begun = self._armed = False
        self._reading = (monotonic_ns(), thread_time_ns(), self._queue.waited_ns())
        self._unmetered = 0
        self._samples = int(lanes.age * 100)
        self._weight = 0
        self._trace_due = 0
        if self.is_main and not lanes.stopped:
            self.ticker = Ticker.create(self._on_tick)

    @session.guarded
    def begin(self, account: Account) -> None:
        """Start metering a call."""
        self._begun = True
        self._read()
        if self.ticker is not None:
            if not self._armed:
                self._arm(self.ticker)
            if self._reading[0] >= self._trace_due and _needs_trace(account) and tracer.is_available():
                limit = min(max(_TRACE_ITEMS * account.item_ns, _TRACE_LIMITS_NS[0]), _TRACE_LIMITS_NS[1])
                self.trace = tracer.Trace(self._lanes.stacks, self._queue, limit, lambda: self._end_trace(account))
                self.trace.start()

    @session.guarded
    def end(self, account: Account, start: int, end: int) -> None:
        """Finish a call that was metered, or that ran past the time for the next one that is."""
        self._lanes.accounts[account.source] = account
        if self.trace is not None:
            self._end_trace(account)
        else:
            account.item_ns = (end - start) // max(self.items, 1)
        if self._begun:
            account.add(*self._read())
            account.calls += 1
        elif end - start >= SHORT_NS:
            # The last reading is at most one metering interval older than the call, which bounds the error.
            _, cpu, queued = self._read()
            account.add(end - start, cpu, queued)
        else:
            account.unmetered += end - start
            return
        self._begun = False
        self.due = start + _METER_EVERY_NS if account.calls >= _ALWAYS_METERED else 0
        if self._armed and self.ticker is not None and account.unmetered == self._unmetered:
            # Calls come seldom enough for each to be metered, so no signal needs to fall into the training step.
            self._armed = False
            self.ticker.arm(0)
        self._unmetered = account.unmetered

    def stop(self, *, forked: bool) -> None:
        """End this lane's probes for good."""
        self.due = _NEVER
        if self.trace is not None and self.thread == threading.get_ident():
            self.trace.stop()
        self.drop_ticker(forked=forked)

    def drop_ticker(self, *, forked: bool) -> None:
        """Go on without the timer; the watcher thread then samples this lane's CPU time too."""
        ticker, self.ticker = self.ticker, None
        if ticker is not None:
            ticker.close(forked=forked)

    def _read(self) -> tuple[int, int, int]:
        """Wall, CPU and run-queue time since the last reading."""
        wall, cpu, queued = self._reading
        self._reading = now = (monotonic_ns(), thread_time_ns(), self._queue.waited_ns())
        return now[0] - wall, now[1] - cpu, now[2] - queued

    def _arm(self, ticker: Ticker) -> None:
        # A geometric gap has no memory, so it cannot fall into step with the pipeline, wherever it starts.
        mean = min(1 + self._samples // _SAMPLES_PER_SLOWDOWN, _MAX_TICKS_PER_SAMPLE)
        ticks = 1 if mean == 1 else 1 + int(math.log1p(-self._lanes.random.random()) / math.log1p(-1 / mean))
        self._weight = mean * ticker.tick_ns
        self._armed = True
        ticker.arm(ticks)

    def _on_tick(self, _: int, frame: FrameType | None) -> None:
        self._armed = False
        if self.account is None:
            self.due = 0  # the next call arms the timer again
        else:
            self._sample(self.account, frame)

    @session.guarded
    def _sample(self, account: Account, frame: FrameType | None) -> None:
        if (ticker := self.ticker) is None:
            return
        if self.trace is None:
            weight = self._weight + ticker.late_ns()
            stack = self._lanes.stacks.number(frame, self.thread, interrupted=True)
            self._lanes.write(account, Weight.CPU, weight, stack.id)
            self._samples += 1
            account.ticks += weight
            account.dispatch_ticks += weight * stack.dispatches
        self._arm(ticker)

    @session.guarded
    def _end_trace(self, account: Account) -> None:
        trace, self.trace = self.trace, None
        if trace is None:
            return
        for kind, stack, landing, nanoseconds in trace.stop():
            self._lanes.write(account, kind, nanoseconds, stack, landing)
        # Traced code runs slower than it would, so its time is left out of the totals.
        _, cpu, _ = self._read()
        self._trace_due = self._reading[0] + int(cpu / _TRACE_BUDGET)


def _needs_trace(account: Account) -> bool:
    if account.has_workers or account.wall + account.unmetered < SHORT_NS:
        return False
    unexplained = account.blocked - account.sampled_blocked
    return account.dispatch_ticks > _WORTH_TRACING * account.ticks or (
        unexplained > _WORTH_TRACING * account.wall and unexplained > account.blocked / 5
    )
