"""When a prefetch thread reads a loader, time the trainer where it takes the batches from that thread.

The queues and futures that such a thread fills are marked as carriers, and the main thread's waits on carriers are
recorded. These hooks go in only once a loader is read off the main thread.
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

from unstall.capture import session
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection.locations import frame_module, walk_stack
from unstall.capture.recorder import asyncio_waits
from unstall.capture.recorder.freeing import prepare_assignment_timing
from unstall.capture.recorder.loader import LoaderRecorder
from unstall.capture.sampler import threads
from unstall.capture.sampler.thread_state import ThreadState
from unstall.runfile import layout
from unstall.runfile.codes import UNKNOWN, CallKind

_prefetching = threading.local()  # on a prefetch thread: its `thread` state, and the `loader` that it reads
_carriers: weakref.WeakKeyDictionary[object, LoaderRecorder] = weakref.WeakKeyDictionary()
_hooked_at_ns: int | None = None


@session.guarded
def note_prefetch_thread(loader: LoaderRecorder, thread: ThreadState) -> None:
    """Note that the calling thread, which is not the main one, reads the loader."""
    global _hooked_at_ns
    _prefetching.loader, _prefetching.thread = loader, thread
    if _hooked_at_ns is None:
        _hooked_at_ns = monotonic_ns()
        for give, take in ((queue.Queue.put, queue.Queue.get), (Future.set_result, Future.result)):
            hook_function(give, _give)
            hook_function(take, _take)
        if any(frame.f_code.co_name == "_run_once" for frame in _main_thread_stack()):  # it is in an event loop
            asyncio_waits.hook_event_loop()


def _give(give: Callable[..., Any], carrier: object, /, *args: Any, **kwargs: Any) -> Any:
    thread: ThreadState | None = getattr(_prefetching, "thread", None)
    # A pool's thread does other work too, and only the future of a call that has read a batch carries one.
    if thread is not None and thread.loader is None and (thread.holds_batch or not issubclass(type(carrier), Future)):
        thread.holds_batch = False
        _mark_carrier(carrier, _prefetching.loader)
    return give(carrier, *args, **kwargs)


def _take(take: Callable[..., Any], carrier: object, /, *args: Any, **kwargs: Any) -> Any:
    start = monotonic_ns()
    item = take(carrier, *args, **kwargs)
    if _carriers:
        _record_wait(carrier, item, start)
    return item


@session.guarded
def _mark_carrier(carrier: object, loader: LoaderRecorder) -> None:
    if _is_safe_to_hash(carrier) and _carriers.get(carrier) is not loader:
        _carriers[carrier] = loader
        # The trainer's first wait may have begun before the hooks went in, and would be lost.
        if _hooked_at_ns is not None and _main_thread_waits_unhooked():
            _write_call(loader, CallKind.RELAYED, _hooked_at_ns, monotonic_ns())


@session.guarded
def _record_wait(carrier: object, item: object, start: int) -> None:
    loader = _carriers.get(carrier) if _is_safe_to_hash(carrier) else None
    if loader is None or loader.recorder.closed or threading.get_ident() != threads.main_thread_id():
        return
    if (outer := loader.recorder.current_loader) is not None:
        loader.link_to_outer(outer)  # the prefetcher is a loader too, and is timed itself
    elif asyncio_waits.is_between_tasks():  # an event loop passes the batch on, as for `await to_thread(next, batches)`
        write = functools.partial(_write_call, loader, CallKind.RELAYED)
        asyncio_waits.wait_tracker(loader).add_arrival(None, write, item)
    else:
        end = monotonic_ns()
        # Freeing a tensor lets go of the GIL, and now and then the other thread keeps it, so each freeing is timed.
        start_timing_assignment = prepare_assignment_timing(functools.partial(_write_call, loader, CallKind.FREED))
        _write_call(loader, CallKind.RELAYED, start, end + loader.recorder.gc_clock.paused_since(end))
        if start_timing_assignment is not None:
            start_timing_assignment()


def _is_safe_to_hash(carrier: object) -> bool:
    return type(carrier).__hash__ is object.__hash__


def _main_thread_stack() -> Iterator[FrameType]:
    return walk_stack(threads.current_frames().get(threads.main_thread_id()))


def _main_thread_waits_unhooked() -> bool:
    """Return whether the main thread is in a `Queue.get` or a `Future.result` that did not pass through `_take`."""
    caller = next(itertools.islice(_main_thread_stack(), 1, None), None)
    if caller is None or caller.f_back is None or caller.f_code.co_name not in ("get", "result"):
        return False
    return frame_module(caller) in ("queue", Future.__module__) and caller.f_back.f_globals is not globals()


def _write_call(loader: LoaderRecorder, kind: int, start: int, end: int) -> None:
    loader.recorder.writer.add(layout.CALLS, start, end, loader.id, 0, kind, 0, UNKNOWN, UNKNOWN, UNKNOWN)
