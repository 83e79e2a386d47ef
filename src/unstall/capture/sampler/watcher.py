"""Sample, from a thread of our own, what the ticker cannot see: blocked time, and work on other threads."""

from __future__ import annotations

import gc
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, islice, repeat, takewhile
from time import monotonic_ns
from types import FrameType
from typing import Any

from unstall.capture import versions
from unstall.capture.sampler import kernel, switch_interval, threads
from unstall.capture.sampler.account import Account
from unstall.capture.sampler.lanes import Lane, Lanes
from unstall.capture.sampler.sightings import Sightings
from unstall.runfile.codes import TimeKind

_FAST_NS = 3_000_000
_SEARCHING_NS = 50_000_000  # the meter shows blocked time, but looks have not found it for a while
_SLOW_NS = 600_000_000
_YOUNG_NS = 1_000_000_000  # a new worker may sit idle before its first batch
_LOOKS_PER_SLOWDOWN = 600
_PATIENCE = 16  # looks without a find before the watcher slows down
_BLOCKED_SHARE = 0.05
_MIN_DUTY = 0.02
# Quicker switching eases a trainer's contest with a prefetch thread for the GIL, so beside one it is soon made rare.
_CONTEST_WEIGHT = 20


class Watcher:
    """Looks at the lanes at random moments, often while that finds something and ever less as evidence builds up."""

    def __init__(self, lanes: Lanes, sleep: Callable[[int], bool]) -> None:
        """`sleep` takes nanoseconds, and returns False if it was cut short."""
        self._lanes = lanes
        self._sleep = sleep
        self._young_until = monotonic_ns() + _YOUNG_NS
        self._sampled = 0
        self._thread_looks = int(lanes.pace.age * 100)
        self._misses = 0
        self._older = frozenset(current_frames())
        self._threaded = False
        self._duty = 1.0
        self._sightings = Sightings(lanes)

    def sample_until(self, deadline: int) -> bool:
        """Sample until that time on the monotonic clock. Returns False if a sleep was cut short before."""
        if not versions.is_known_interpreter():
            return self._sleep(deadline - monotonic_ns())
        try:
            return self._sample_until(deadline)
        finally:
            switch_interval.restore()

    def _sample_until(self, deadline: int) -> bool:
        lanes = self._lanes
        # Other threads can only be sampled densely, so it is whole periods that become rare.
        duty = max(1 / (1 + self._thread_looks // _LOOKS_PER_SLOWDOWN) ** 2, _MIN_DUTY)
        self._duty = duty if lanes.random.random() < duty else 0
        threaded = self._threaded
        if self._duty:
            self._threaded = False
        while not lanes.stopped:
            dense = bool(self._duty) and (threaded or self._threaded)
            mean = _FAST_NS if dense else self._interval()
            delay = int(lanes.random.expovariate(1) * mean)  # no memory, so it cannot follow the pipeline's rhythm
            now = monotonic_ns()
            if now + delay >= deadline:
                return self._sleep(deadline - now)
            if dense:
                switch_interval.lower()
            else:
                switch_interval.restore()
            slept = kernel.switches()[0]
            if not self._sleep(delay):
                break
            waited_for_gil = kernel.switches()[0] - slept > 1
            self._look(mean, max(monotonic_ns() - now - delay, 0) if waited_for_gil else 0)
        return False

    def _interval(self) -> int:
        accounts = list(self._lanes.accounts.values())
        blocks = any(not a.has_workers and a.blocked > _BLOCKED_SHARE * a.wall for a in accounts)
        interval = _FAST_NS * self._lanes.pace.slowdown(self._sampled)
        if self._misses <= _PATIENCE:
            return interval
        if blocks:
            return max(interval, _SEARCHING_NS) if self._misses > 10 * _PATIENCE else interval
        return _SEARCHING_NS if monotonic_ns() < self._young_until else _SLOW_NS

    def _look(self, weight: int, gil_wait: int) -> None:
        self._misses += 1
        self._sampled += weight if self._misses <= 10 * _PATIENCE and weight < _SLOW_NS else 0
        for lane in self._lanes.all():
            if (ticker := lane.ticker) is not None and ticker.is_displaced():
                lane.drop_ticker(forked=False)
            if (account := lane.account) is not None and lane.trace is None:
                # A rare look stands for a long time, but what it finds is no older than the call.
                worth = min(weight, max(_FAST_NS * self._lanes.pace.slowdown(self._sampled), lane.meter.age_ns()))
                self._look_at(lane, account, worth, gil_wait)
        self._sightings.write()

    def _look_at(self, lane: Lane, account: Account, weight: int, gil_wait: int) -> None:
        frames = current_frames()
        frames.pop(threading.get_ident(), None)
        frame = frames.pop(lane.thread, None)
        if frame is None or lane.account is not account or (account.has_workers and threads.waits_for_workers(frame)):
            return
        helpers = threads.helpers(frame, frames, self._older) if threads.waits_for_threads(frame) else []
        account.gil.looks += 1
        account.gil.held += gil_wait > 0
        if len(helpers) > 1:
            account.gil.pool_looks += 1
            account.gil.pool_held += gil_wait > 0
        elif gil_wait and not helpers and account.blocked > account.wall / 3:
            self._misses = 0 if self._sightings.write_rivals(frames, account, weight) else self._misses
        if helpers or lane.ticker is None:
            self._threaded = True
            if switch_interval.is_lowered():
                self._thread_looks += _CONTEST_WEIGHT if _trainer_runs_beside(lane, frames) else 1
                seen = {thread: frames[thread] for thread in helpers} or {lane.thread: frame}
                self._sightings.add(seen, lane, account, int((weight + gil_wait) / self._duty), gil_wait)
                del seen
        if helpers:
            self._write_blocked(account, TimeKind.HELPER_WAIT, weight + gil_wait, self._stack(frame, lane.thread))
        elif not gil_wait:  # or else the thread ran at the chosen moment, and has moved on since
            stack = self._stack(frame, lane.thread)
            del frame, frames  # a frame that is held keeps its variables alive
            if kernel.is_asleep(lane.native_id):
                self._write_blocked(account, TimeKind.BLOCKED, weight, stack)
                self._sightings.found_asleep(lane.native_id)

    def _stack(self, frame: FrameType, thread: int) -> int:
        return self._lanes.stacks.number(frame, thread).id

    def _write_blocked(self, account: Account, kind: int, weight: int, stack: int) -> None:
        self._lanes.write(account, kind, weight, stack)
        account.sampled_blocked += weight
        self._misses = 0
        if account.files.wants_glance and account.blocked > account.wall / 2:  # or else the ticker's moment is fairer
            account.files.glance()


def _trainer_runs_beside(lane: Lane, others: dict[int, FrameType]) -> bool:
    main = others.get(threading.main_thread().ident or 0)
    return not lane.is_main and main is not None and not threads.waits_for_threads(main)


def current_frames() -> dict[int, FrameType]:
    """Every thread's innermost frame. On an interpreter where that is not known to be safe, only the caller's."""
    if not versions.is_known_interpreter():
        return {threading.get_ident(): sys._getframe(1)}
    if sys.version_info >= (3, 12):
        return sys._current_frames()
    # Before Python 3.12 a collection can start wherever a frame object is made. In this call it would meet a lock that
    # finalisers may need. In `f_back`, a finaliser could let the frame's thread run on, and free what is being read. So
    # all the frame objects are made here, with the collector off.
    # No other thread may see it off. So the steps are iterators, which `list` runs without any bytecode in between,
    # and so without a switch of threads.
    found: list[dict[int, FrameType]] = []
    stacks = _stacks(chain.from_iterable(map(dict.values, found)))
    functions: list[Callable[[], Any]] = [gc.isenabled, gc.disable, sys._current_frames, gc.enable]
    is_enabled, disable, look, enable = (iter(function, ...) for function in functions)
    work = (map(found.append, look), map(deque(maxlen=0).extend, [stacks]))
    plans = {True: iter((disable, *work, enable)), False: iter(work)}
    steps = map(next, chain.from_iterable(map(plans.__getitem__, islice(is_enabled, 1))))
    try:
        list(steps)
        return found.pop()  # this frame is among them, and a cycle would keep them all until a collection
    finally:
        list(steps)  # an audit hook may have refused the look


def _stacks(innermost: Iterator[FrameType]) -> Iterator[Any]:
    """These frames and all their callers, from an iterator that runs no bytecode."""
    paths: Any = map(chain, zip(innermost, strict=False), repeat(repeat("f_back")))
    callers: Any = map(accumulate, paths, repeat(getattr))
    return chain.from_iterable(map(takewhile, repeat(bool), callers))
