"""What each thread is producing right now, and the probes that run on that thread itself."""

from __future__ import annotations

import os
import random
import threading
import weakref
from time import monotonic_ns
from types import FrameType

from unstall.capture import background, session, versions
from unstall.capture.sampler import kernel, switch_interval, tracer
from unstall.capture.sampler.account import Account
from unstall.capture.sampler.meter import Meter, Times, yardstick_ns
from unstall.capture.sampler.pace import Pace
from unstall.capture.sampler.stacks import StackTable
from unstall.capture.sampler.ticker import Ticker, has_wakeup_descriptor
from unstall.runfile import layout
from unstall.runfile.codes import CallFlag, TimeKind
from unstall.runfile.writer import StreamWriter

# Metering a call costs up to 200 microseconds, so after the first few it runs at most this often, and thins out too.
_METER_EVERY_NS = 50_000_000
_MAX_METER_SLOWDOWN = 10
GAUGE_EVERY_NS = 5_000_000
_LONG_CALL_INTERVALS = 2
_ALWAYS_METERED = 16
_TRACE_BUDGET = 0.002
_TRACE_AFTER_NS = 80_000_000
_EARLY_TRACES = 5
_TRACE_ITEMS = 4
_TRACE_LIMITS_NS = (10_000_000, 300_000_000)
_WORTH_TRACING = 0.05


class Lanes:
    """The lanes of one process, and what they share."""

    def __init__(self, writer: StreamWriter, pace: Pace) -> None:
        self.writer = writer
        self.stacks = StackTable(writer)
        self.random = random.Random()  # the program's own random state stays untouched
        self.pace = pace
        self.in_trial = session.ENVIRONMENT_TRIAL in os.environ
        """A benchmark's gate needs the cores' speed more closely than a training run should pay for."""
        self._gauge_due = 0
        self.stopped = False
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

    def gauge_speed(self, source: int = 0) -> None:
        """Time the yardstick, unless that was just done. Not from a tick: the other cores are all awake then."""
        if (now := monotonic_ns()) >= self._gauge_due:
            self._gauge_due = now + GAUGE_EVERY_NS
            self.writer.add(layout.WEIGHTS, now, source, TimeKind.YARDSTICK, 0, 0, yardstick_ns())

    def write_totals(self) -> bool:
        """Bring the stream's totals up to date. Returns whether some call has ended since the last time."""
        moved = False
        for source in list(self.accounts):
            account = self.accounts.pop(source)
            changes = account.take_changes()
            for kind, nanoseconds in changes:
                self.write(account, kind, nanoseconds)
                moved |= kind == TimeKind.TOTAL_WALL
            if changes:
                self.accounts[source] = account
        return moved

    def yield_ticker(self) -> None:
        """Leave the timer's signal to a recording that begins inside this one."""
        for lane in self.all():
            lane.drop_ticker(forked=False)

    def stop(self, *, forked: bool) -> None:
        """End all probes."""
        self.stopped = True
        if not forked:
            switch_interval.restore()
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
        self.flags = 0 if self.is_main else CallFlag.OFF_MAIN
        self.has_batch = False
        """Off the main thread: whether it has read one since it last handed something over."""
        self.ticker: Ticker | None = None
        self.trace: tracer.Trace | None = None
        self._lanes = lanes
        self.meter = Meter()
        self._begun = False
        self._trainer: tuple[int, int] | None = None
        self._unmetered = 0
        self._sampled = 0.0
        self._interval = _METER_EVERY_NS
        self._trace_due = self._traces = 0
        if self.is_main and not lanes.stopped and versions.is_known_interpreter():
            self.ticker = session.guarded(Ticker.create)(self._on_tick)

    @session.guarded
    def begin(self, account: Account) -> None:
        """Start metering a call."""
        self._begun = True
        background.resume()  # after a fork that raised, nothing else has
        if (ticker := self.ticker) is not None and not ticker.goes_unnoticed():
            self.drop_ticker(forked=False)
        self.meter.read()
        if not self.is_main:
            self._trainer = kernel.runs(threading.main_thread().native_id)
        if (ticker := self.ticker) is not None:
            period = self._lanes.pace.slowdown(self._sampled)
            if ticker.period != period:
                self._arm(ticker, period)
            if monotonic_ns() >= self._trace_due and _needs_trace(account) and tracer.is_available():
                limit = min(max(_TRACE_ITEMS * account.item_ns, _TRACE_LIMITS_NS[0]), _TRACE_LIMITS_NS[1])
                self.trace = tracer.Trace(self._lanes.stacks, self.meter.queue, limit, lambda: self._end_trace(account))
                self.trace.start()

    @session.guarded
    def end(self, account: Account, start: int, end: int) -> None:
        """Finish a call that was metered, or that ran past the time for the next one that is."""
        self._lanes.accounts[account.source] = account
        if self.trace is not None:
            self._end_trace(account)
        else:
            account.item_ns = (end - start) // max(account.items, 1)
        is_short = end - start < _LONG_CALL_INTERVALS * self._interval
        if self._begun:
            account.add(self._read_meter(), is_short=is_short)
            account.calls += 1
            if self._trainer is not None:
                self._count_trainer(account, self._trainer, end - start)
        elif not is_short:
            # The last reading is at most one metering interval older than the call, which bounds the error.
            account.add(self._read_meter().within(end - start), is_short=False)
        else:
            account.unmetered += end - start
            return
        self._begun = False
        if not account.has_workers:
            self._lanes.gauge_speed(account.source)
        self._interval = _METER_EVERY_NS * min(self._lanes.pace.slowdown(account.wall), _MAX_METER_SLOWDOWN)
        self.due = start + self._interval if account.calls >= _ALWAYS_METERED else 0
        if (ticker := self.ticker) is not None and account.unmetered == self._unmetered:
            # Calls come seldom enough for each to be metered, so no signal needs to fall into the training step.
            ticker.disarm()
        self._unmetered = account.unmetered

    def stop(self, *, forked: bool) -> None:
        """End this lane's probes for good."""
        self.due = 0  # the next call then finds that the recording has ended
        if self.trace is not None and self.thread == threading.get_ident():
            self.trace.stop()
        self.drop_ticker(forked=forked)

    def drop_ticker(self, *, forked: bool) -> None:
        """Go on without the timer; the watcher thread then samples this lane's CPU time too."""
        ticker, self.ticker = self.ticker, None
        if ticker is not None:
            ticker.close(forked=forked)

    def _read_meter(self) -> Times:
        # The watcher's CPU samples, unlike ticks, also fall where the thread has just woken and waits for a core.
        times = self.meter.read()
        return times if self.ticker is not None else times._replace(waking=0)

    def _count_trainer(self, account: Account, before: tuple[int, int], wall: int) -> None:
        """How the main thread fared beside this one's call: each wait for the GIL wakes it a few times."""
        if (after := kernel.runs(threading.main_thread().native_id)) is not None:
            account.gil.beside += wall
            account.gil.trainer_cpu += after[0] - before[0]
            account.gil.trainer_wakeups += after[1] - before[1]

    def _arm(self, ticker: Ticker, period: int) -> None:
        # Each tick of the call is as likely as any other to be sampled, wherever the call starts.
        ticker.arm(1 + int(period * self._lanes.random.random()), period)

    @session.guarded
    def _on_tick(self, _: int, frame: FrameType | None) -> None:
        ticker, account = self.ticker, self.account
        if ticker is None or not ticker.period:
            return
        if has_wakeup_descriptor():
            self.drop_ticker(forked=False)
            return
        weight = ticker.take_ns()
        self._sampled += weight * account.sample_worth if account else weight
        if account is None and monotonic_ns() >= self.due:  # the next call will be metered, and arm the timer again
            ticker.disarm()
            return
        if account is not None and weight and self.trace is None:
            stack = self._lanes.stacks.number(frame, self.thread, interrupted=True)
            self._lanes.write(account, TimeKind.CPU, weight, stack.id)
            account.count_ticks(stack, weight)
            if account.files.wants_glance:
                account.files.glance()
        if (period := self._lanes.pace.slowdown(self._sampled)) > ticker.period:
            self._arm(ticker, period)

    @session.guarded
    def _end_trace(self, account: Account) -> None:
        trace, self.trace = self.trace, None
        if trace is None:
            return
        worked = 0
        for kind, stack, landing, nanoseconds in trace.stop():
            self._lanes.write(account, kind, nanoseconds, stack, landing)
            worked += nanoseconds if kind != TimeKind.TRACED_BLOCKED else 0
        # The tracer's own time is left out of the totals. No sample was taken meanwhile, and none is missed.
        times = self.meter.read()
        cpu, spent = times.cpu, max(times.cpu - worked, 0)
        account.add(times._replace(wall=times.wall - spent, cpu=cpu - spent), is_short=False)
        account.sampled_blocked += times.wall - cpu - times.queued
        self._traces += 1
        # Where a trace alone can place blocked time, one stray delay would mislead, so the first few come sooner.
        budget = _TRACE_BUDGET * (50 if self._traces < _EARLY_TRACES and _blocks_unseen(account) else 1)
        self._trace_due = monotonic_ns() + int(cpu * self._traces / budget)


def _needs_trace(account: Account) -> bool:
    if account.has_workers or account.wall < _TRACE_AFTER_NS:
        return False
    return account.dispatch_ticks > _WORTH_TRACING * account.ticks or _blocks_unseen(account)


def _blocks_unseen(account: Account) -> bool:
    blocked = account.blocked
    return blocked - account.sampled_blocked > max(_WORTH_TRACING * account.wall, blocked / 5)
