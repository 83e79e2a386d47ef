"""Tell how long a batch held up the training task of an asyncio program.

The task that awaits a source may be the trainer, or one that fetches ahead of it. So a batch is followed from its
arrival through the callbacks that this sets off, and the tasks that they wake were waiting for it. The first batches
show how many tasks a batch passes on its way; a later one that wakes fewer has come in time.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from unstall.capture import hooks, imports, session, versions

# A task that keeps a batch for longer works on it, and whatever it then wakes, as a logger, does not take it over.
_HANDING_ON_NS = 2_000_000
_TELLING_BATCHES = 4
_MAX_HOPS = 16  # tasks may wake each other for ever

Write = Callable[[int, int], object]
"""Takes the start and the end of a wait."""


class _Arrival:
    def __init__(self, waits: Waits, write: Write) -> None:
        self.waits, self.write = waits, write
        self.time = self.taken = monotonic_ns()
        self.user: Any = None
        """The first task that kept it for long."""
        self.stops_loop = False
        """Whether it is for plain code that runs the loop until it comes, as in `asyncio.run(fetch())`."""
        self.woken: dict[Any, int] = {}
        """By task, since when it had been waiting."""
        self.takers: list[Any] = []
        """Those of them that it was handed on to."""
        self.hops = 0
        self.carriers = 1
        """The callbacks, running or scheduled, that may yet wake a task for it."""


class _Callback(threading.local):
    """The one that this thread's event loop is running."""

    ready: Any = None  # the loop's queue
    scheduled = 0  # its length when `arrivals` were last handed on
    loop: Any = None
    task: Any = None
    arrivals: tuple[_Arrival, ...] = ()


_callback = _Callback()
_carried: weakref.WeakKeyDictionary[Any, tuple[_Arrival, ...]] = weakref.WeakKeyDictionary()
_suspended: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_waits: weakref.WeakKeyDictionary[object, Waits] = weakref.WeakKeyDictionary()


class Waits:
    """Those for the batches of one source. They are written in order, and never overlap."""

    def __init__(self) -> None:
        self._batches = self._last_end = 0
        self._takers = 1
        self._trainer: Callable[[], Any] = lambda: None

    def add(self, since: int | None, write: Write) -> None:
        """A batch has arrived. `since` is when the running task began to await it; None if no task is running."""
        arrival = _Arrival(self, write)
        if _callback.ready is None:  # as under another event loop than asyncio's own
            if since is not None:
                write(max(since, self._last_end), arrival.time)
                self._last_end = arrival.time
            return
        hand_on()
        if since is not None and (task := _current_task()) is not None:
            arrival.woken[task] = since
            arrival.takers.append(task)
        _callback.arrivals = (arrival,)

    def settle(self, arrival: _Arrival) -> None:
        """Write the wait for a batch that will wake no more tasks."""
        takers = [task for task in arrival.takers if task is arrival.user or not task.done()]
        self._batches += 1
        if self._batches <= _TELLING_BATCHES:
            self._takers = max(self._takers, len(takers))
        if len(takers) >= self._takers:
            self._trainer = weakref.ref(takers[self._takers - 1])
        trainer, end = self._trainer(), arrival.time
        began = min(arrival.woken.values(), default=end)
        if trainer in arrival.woken or arrival.stops_loop:
            waiting = (since for task, since in arrival.woken.items() if task is trainer or not task.done())
            start = max((since for since in waiting if since <= end), default=began)
        else:
            # Its place is where the trainer last ran, which may since be waiting for this batch and the next together.
            start = end = min(began if trainer is None else _suspended.get(trainer, began), end)
        start, self._last_end = max(start, self._last_end), max(end, self._last_end)
        arrival.write(start, self._last_end)


def follow() -> None:
    """Hook asyncio's event loop, if and when the program has one."""
    imports.after_import("asyncio.events", _hook_loop)


def waits_of(source: object) -> Waits:
    """The same for each call with this object."""
    return _waits.get(source) or _waits.setdefault(source, Waits())


def is_between_tasks() -> bool:
    """Whether an event loop runs a callback on this thread that is no step of a task."""
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio._get_running_loop() is not None and _current_task() is None


def can_tell() -> bool:
    """Whether a wait of the running task can be told from one of the trainer's: if not followed, it must be alone."""
    return _callback.ready is not None or (_current_task() is not None and len(sys.modules["asyncio"].all_tasks()) == 1)


@session.guarded
def hand_on() -> None:
    """Pass the batches that the running callback has to those that it has scheduled."""
    callback = _callback
    if callback.ready is None:
        return
    arrivals, first = callback.arrivals, callback.scheduled
    callback.arrivals, callback.scheduled = (), len(callback.ready)
    scheduled = [callback.ready[at] for at in range(first, callback.scheduled)] if arrivals else []
    # A task's step without arguments is its first, or follows `sleep(0)`: it was not waiting.
    carriers = [handle for handle in scheduled if not handle.cancelled() and (handle._args or not _task_of(handle))]
    followed = tuple(arrival for arrival in arrivals if arrival.hops < _MAX_HOPS)
    for handle in carriers:
        _carried[handle] = followed
    for arrival in arrivals:
        arrival.hops += 1
        arrival.carriers += len(carriers) * (arrival in followed) - 1
        if arrival.user is None and monotonic_ns() - arrival.taken > _HANDING_ON_NS:
            arrival.user = callback.task
        arrival.stops_loop |= callback.loop._stopping
        if not arrival.carriers:
            arrival.waits.settle(arrival)


@session.guarded
def _hook_loop(events: Any) -> None:
    if versions.is_known_interpreter():
        hooks.hook(events.Handle._run, _run)


def _run(run: Callable[[Any], Any], handle: Any) -> Any:
    if session.current is None or session.current.failed:
        return run(handle)
    outer = dict(vars(_callback))  # a program may run a loop within a callback
    _begin(handle)
    try:
        return run(handle)
    finally:
        _end()
        vars(_callback).clear()
        vars(_callback).update(outer)


@session.guarded
def _begin(handle: Any) -> None:
    callback, task, now = _callback, _task_of(handle), monotonic_ns()
    callback.loop, callback.task, callback.ready = handle._loop, task, getattr(handle._loop, "_ready", None)
    callback.scheduled = len(callback.ready or ())
    callback.arrivals = _carried.pop(handle, ())
    for arrival in callback.arrivals if task is not None else ():
        arrival.taken = now
        if task not in arrival.woken:
            arrival.woken[task] = _suspended.get(task) or min(arrival.woken.values(), default=arrival.time)
            if arrival.user is None:
                arrival.takers.append(task)


@session.guarded
def _end() -> None:
    hand_on()
    if _callback.task is not None:
        _suspended[_callback.task] = monotonic_ns()


def _task_of(handle: Any) -> Any:
    owner = getattr(handle._callback, "__self__", None)
    return owner if hasattr(type(owner), "get_coro") else None


def _current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return None if asyncio is None or asyncio._get_running_loop() is None else asyncio.current_task()
