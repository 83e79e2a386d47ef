"""Get the stacks of other threads, and tell from one whether it works, waits for threads or waits for workers."""

from __future__ import annotations

import functools
import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, islice, repeat, takewhile
from types import FrameType
from typing import Any

from unstall import libraries
from unstall.capture.hooks.builtin_functions import replace_builtin
from unstall.capture.inspection import versions
from unstall.capture.inspection.locations import frame_module, walk_stack
from unstall.capture.sampler.stacks import MAX_STACK_DEPTH
from unstall.libraries import find_library

_POOL_MODULES = ("concurrent.futures.", "multiprocessing.pool")
_WAITING_MODULES = ("threading", "queue", "selectors", "multiprocessing.pool")
_WAITING_PACKAGES = ("asyncio.", "concurrent.futures.")
_SENDING_MODULES = ("multiprocessing.queues", "multiprocessing.resource_sharer")
# A thread that blocks in one of these waits for workers, or for another thread that does.
_WORKER_WAIT_MODULES = (*libraries.WORKER_WAIT_MODULES, "multiprocessing.connection", "multiprocessing.queues")
_WORKER_CONTROL_FUNCTIONS = {name for library in libraries.LIBRARIES for name in library.worker_control_functions}

_LOWERED_INTERVAL_SECONDS = 0.0001
_ROUNDING_SECONDS = 5e-7  # the setter rounds down to whole microseconds

_get_interval, _set_interval = sys.getswitchinterval, sys.setswitchinterval
_interval_lock = threading.RLock()
_program_interval: float | None = None  # kept here while the interpreter's is lowered

own_native_ids: set[int] = set()
"""The kernel's ids of unstall's threads, which `threading` does not know."""


def main_thread_id() -> int:
    return threading.main_thread().ident or 0


def native_thread_ids() -> dict[int | None, int | None]:
    """Return the kernel's id for each of Python's thread ids."""
    return {thread.ident: thread.native_id for thread in threading.enumerate()}


def waits_for_threads(frame: FrameType) -> bool:
    """Return whether the thread sits in a lock, queue, future or event loop of the standard library."""
    module = frame_module(frame)
    return module in _WAITING_MODULES or module.startswith(_WAITING_PACKAGES)


def waits_for_workers(frame: FrameType) -> bool:
    """Return whether the thread is in a loader's own dealings with its worker processes."""
    for outer in _stack(frame):
        name = outer.f_code.co_name
        if name in _WORKER_CONTROL_FUNCTIONS and name in find_library(frame_module(outer)).worker_control_functions:
            return True
    caller = next((frame_module(outer) for outer in _stack(frame) if not waits_for_threads(outer)), "")
    return waits_for_threads(frame) and caller.startswith(_WORKER_WAIT_MODULES)


def sends_batches(frame: FrameType) -> bool:
    """Return whether this is one of multiprocessing's own threads, which pickle batches and pass descriptors."""
    return any(
        outer.f_code.co_name in ("_feed", "_serve") and frame_module(outer) in _SENDING_MODULES
        for outer in _stack(frame)
    )


def find_helper_threads(waiter: FrameType, others: dict[int, FrameType], older: frozenset[int]) -> list[int]:
    """Return the ids of those `others` that the thread at `waiter` most likely waits for.

    A heartbeat or logging thread looks busy too. So if the wait is on a pool, pool threads come first, and
    then threads that are not among the `older` ones, which were there before the first batch.
    """
    if _is_in_pool(waiter):
        others = {thread_id: frame for thread_id, frame in others.items() if _is_in_pool(frame)} or others
    busy = [
        thread_id
        for thread_id, frame in others.items()
        if not (waits_for_threads(frame) or sends_batches(frame) or waits_for_workers(frame))
    ]
    return [thread_id for thread_id in busy if thread_id not in older] or busy


def current_frames() -> dict[int, FrameType]:
    """Return every thread's innermost frame, or only the caller's on an interpreter where more might be unsafe."""
    if not versions.is_known_interpreter():
        return {threading.get_ident(): sys._getframe(1)}
    if sys.version_info >= (3, 12):
        return sys._current_frames()
    # Before Python 3.12 a collection can start wherever a frame object is made. In this call it would meet a lock that
    # finalisers may need. In `f_back`, a finaliser could let the frame's thread run on, and free what is being read. So
    # all the frame objects are made here, with the collector off.
    # No other thread may see it off. So the steps are iterators, which `list` runs without any bytecode in between,
    # and so without a switch of threads.
    result: list[dict[int, FrameType]] = []
    all_frames = _with_callers(chain.from_iterable(map(dict.values, result)))
    functions: list[Callable[[], Any]] = [gc.isenabled, gc.disable, sys._current_frames, gc.enable]
    is_enabled, disable, get_frames, enable = (iter(function, ...) for function in functions)
    work = (map(result.append, get_frames), map(deque(maxlen=0).extend, [all_frames]))
    plans = {True: iter((disable, *work, enable)), False: iter(work)}
    steps = map(next, chain.from_iterable(map(plans.__getitem__, islice(is_enabled, 1))))
    try:
        list(steps)
        return result.pop()  # this frame is among them, and a cycle would keep them all until a collection
    finally:
        list(steps)  # if an audit hook has refused `_current_frames`, the collector is still off


def _with_callers(innermost: Iterator[FrameType]) -> Iterator[Any]:
    """Return an iterator over these frames and all their callers, which runs no bytecode."""
    paths: Any = map(chain, zip(innermost, strict=False), repeat(repeat("f_back")))
    callers: Any = map(accumulate, paths, repeat(getattr))
    return chain.from_iterable(map(takewhile, repeat(bool), callers))


def _stack(frame: FrameType) -> Iterator[FrameType]:
    return islice(walk_stack(frame), MAX_STACK_DEPTH)


def _is_in_pool(frame: FrameType) -> bool:
    return any(frame_module(outer).startswith(_POOL_MODULES) for outer in _stack(frame))


def is_switch_interval_lowered() -> bool:
    return _program_interval is not None


def lower_switch_interval() -> None:
    """Switch threads quickly, until the interval is restored or the program sets one. The program still reads its own.

    A thread that asks for the GIL gets it where it is next released, or after the switch interval. At the usual 5 ms,
    `current_frames` would find other threads only where they release it.
    """
    global _program_interval
    _hook_sys_functions()
    with _interval_lock:
        if _program_interval is None:
            _program_interval = _get_interval()
            _set_interval(min(_program_interval + _ROUNDING_SECONDS, _LOWERED_INTERVAL_SECONDS))


def restore_switch_interval() -> None:
    """Go back to the program's switch interval."""
    global _program_interval
    with _interval_lock:
        if _program_interval is not None:
            _set_interval(_program_interval + _ROUNDING_SECONDS)
            _program_interval = None


@functools.cache
def _hook_sys_functions() -> None:
    replace_builtin(_get_interval, _get_interval_for_program)
    replace_builtin(_set_interval, _set_interval_for_program)


def _get_interval_for_program(*args: Any, **kwargs: Any) -> float:
    with _interval_lock:
        actual = _get_interval(*args, **kwargs)
        return actual if _program_interval is None else _program_interval


def _set_interval_for_program(*args: Any, **kwargs: Any) -> None:
    with _interval_lock:
        restore_switch_interval()
        _set_interval(*args, **kwargs)


def _restore_interval_in_child() -> None:
    global _interval_lock
    _interval_lock = (
        threading.RLock()
    )  # the background thread, which the child does not have, may have held the old one
    restore_switch_interval()


os.register_at_fork(after_in_child=_restore_interval_in_child)
