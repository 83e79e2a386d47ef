"""When a background thread drains a loader, time the trainer where it takes the batches from that thread.

The queues and futures that such a thread fills are marked, and waits on marked ones are recorded. These
hooks go in only once a loader is read off the main thread.
"""

from __future__ import annotations

import functools
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from time import monotonic_ns
from types import FrameType
from typing import Any

from unstall.capture import hooks, session, tasks
from unstall.capture.feeds import Feed
from unstall.capture.freeing import watch_assignment
from unstall.capture.sampler.lanes import Lane
from unstall.capture.sampler.watcher import current_frames
from unstall.runfile import layout
from unstall.runfile.codes import UNKNOWN, CallKind

_draining = threading.local()
_carriers: weakref.WeakKeyDictionary[object, Feed] = weakref.WeakKeyDictionary()
_hooked_at: int | None = None


@session.guarded
def follow(feed: Feed, lane: Lane) -> None:
    """Note that the calling thread, which is not the main one, reads `feed`."""
    global _hooked_at
    _draining.feed, _draining.lane = feed, lane
    if _hooked_at is None:
        _hooked_at = monotonic_ns()
        for owner, give, take in ((queue.Queue, "put", "get"), (Future, "set_result", "result")):
            hooks.hook(getattr(owner, give), _giving)
            hooks.hook(getattr(owner, take), _taking)
        if any(frame.f_code.co_name == "_run_once" for frame in _main_frames()):  # the trainer is in an event loop
            tasks.follow()


def _giving(give: Callable[..., Any], carrier: object, /, *args: Any, **kwargs: Any) -> Any:
    lane = getattr(_draining, "lane", None)
    # A pool's thread does other work too, and only the future of a call that has read a batch carries one.
    if lane is not None and lane.account is None and (lane.has_batch or not issubclass(type(carrier), Future)):
        lane.has_batch = False
        _mark(carrier, _draining.feed)
    return give(carrier, *args, **kwargs)


@session.guarded
def _mark(carrier: object, feed: Feed) -> None:
    if type(carrier).__hash__ is object.__hash__ and _carriers.get(carrier) is not feed:
        _carriers[carrier] = feed
        if _hooked_at is not None and _main_thread_waits_unhooked():
            _write(feed, CallKind.RELAYED, _hooked_at, monotonic_ns())


def _main_frames() -> Iterator[FrameType]:
    frame = current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _main_thread_waits_unhooked() -> bool:
    """The trainer's first wait began before the hooks went in, and would be lost."""
    caller = next(itertools.islice(_main_frames(), 1, None), None)
    if caller is None or caller.f_back is None or caller.f_code.co_name not in ("get", "result"):
        return False
    return caller.f_globals["__name__"] in ("queue", Future.__module__) and caller.f_back.f_globals is not globals()


def _taking(take: Callable[..., Any], carrier: object, /, *args: Any, **kwargs: Any) -> Any:
    start = monotonic_ns()
    item = take(carrier, *args, **kwargs)
    if _carriers:
        _taken(carrier, item, start)
    return item


@session.guarded
def _taken(carrier: object, item: object, start: int) -> None:
    feed = _carriers.get(carrier) if type(carrier).__hash__ is object.__hash__ else None
    if feed is None or feed.recorder.closed or threading.get_ident() != threading.main_thread().ident:
        return
    if (outer := feed.recorder.lanes.local.lane.account) is not None:
        feed.feeds(outer)  # a watched prefetcher: it is timed itself
    elif tasks.is_between_tasks():  # an event loop passes the batch on, as for `await to_thread(next, batches)`
        tasks.waits_of(feed).add(None, functools.partial(_write, feed, CallKind.RELAYED), item)
    else:
        end = monotonic_ns()
        # Freeing a tensor lets go of the GIL, and now and then the other thread keeps it: so each one is timed.
        start_timing = watch_assignment(functools.partial(_write, feed, CallKind.FREED))
        _write(feed, CallKind.RELAYED, start, end + feed.recorder.collections.paused_since(end))
        if start_timing is not None:
            start_timing()


def _write(feed: Feed, kind: int, start: int, end: int) -> None:
    feed.recorder.writer.add(layout.CALLS, start, end, feed.id, 0, kind, 0, UNKNOWN, UNKNOWN, UNKNOWN)
