"""Tell how long a batch held up the training task of an asyncio program.

The task that awaits a source may be the trainer, or one that fetches ahead of it. So a batch is followed from its
arrival through the callbacks that this sets off: the first task that it reaches, and that does not just return it, was
waiting for it. If that task puts its batches into a queue, it is the queue's reader whose wait counts.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from unstall.capture import hooks, imports, session, versions
from unstall.capture.inspection.objects import members

# A task that keeps a batch for longer works on it, even if it then ends.
_HANDING_ON_NS = 2_000_000
_MAX_QUEUE_CREDIT = 32
_MAX_FIELDS = 8
_MAX_HOPS = 16  # tasks may wake each other for ever

Write = Callable[[int, int], object]
"""Takes the start and the end of a wait."""


class _Arrival:
    def __init__(self, waits: Waits, write: Write, batch: object) -> None:
        self.waits = waits
        self.write: Write | None = write
        self.batch = (id(batch), id(type(batch)))
        self.time = self.taken = monotonic_ns()
        self.user: Any = None
        """The first task that kept it for long."""
        self.stops_loop = False
        """Whether it is for plain code that runs the loop until it comes, as in `asyncio.run(fetch())`."""
        self.woken: dict[Any, int] = {}
        """By task, in the order in which it reached them: since when each had been waiting."""
        self.hops = 0
        self.carriers = 1
        """The callbacks, running or scheduled, that may yet wake a task for it."""


class _Callback(threading.local):
    """The one that this thread's event loop is running."""

    ready: Any = None  # the loop's queue
    began = 0
    scheduled = 0  # its length when `arrivals` were last handed on
    loop: Any = None
    task: Any = None
    arrivals: tuple[_Arrival, ...] = ()


_callback = _Callback()
_carried: weakref.WeakKeyDictionary[Any, tuple[_Arrival, ...]] = weakref.WeakKeyDictionary()
_suspended: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_holding: weakref.WeakKeyDictionary[Any, tuple[Waits, tuple[int, int]]] = weakref.WeakKeyDictionary()
"""By task, the last batch that reached it."""
_waits: weakref.WeakKeyDictionary[object, Waits] = weakref.WeakKeyDictionary()


class Waits:
    """Those for the batches of one source. They are written in order, and never overlap."""

    def __init__(self) -> None:
        self._last_end = 0
        self._trainer: Callable[[], Any] = lambda: None
        self._queue: Callable[[], Any] = lambda: None
        self._queue_credit = 0
        """Above 0 while at least every other batch goes into that queue."""

    def add(self, since: int | None, write: Write, batch: object) -> None:
        """A batch has arrived. `since` is when the running task began to await it; None if no task is running."""
        arrival = _Arrival(self, write, batch)
        if _callback.ready is None:  # as under another event loop than asyncio's own
            if since is not None:
                self._write(write, since, arrival.time)
            return
        hand_on()
        if since is not None and (task := _current_task()) is not None:
            arrival.woken[task] = since
            _holding[task] = (self, arrival.batch)
        credit, self._queue_credit = self._queue_credit, max(self._queue_credit - 1, 0)
        if credit and (queue := self._queue()) is not None:
            arrival.write = None
            self._write(write, _reader_waits_since(queue, since or arrival.time) or arrival.time, arrival.time)
        _callback.arrivals = (arrival,)

    def note_queue(self, queue: object) -> None:
        """A task that gets these batches has passed one on."""
        self._queue, self._queue_credit = weakref.ref(queue), min(self._queue_credit + 2, _MAX_QUEUE_CREDIT)

    def settle(self, arrival: _Arrival) -> None:
        """Write the wait for a batch that will wake no more tasks."""
        if arrival.write is None:
            return
        users = [task for task in arrival.woken if task is arrival.user or task is self._trainer() or not task.done()]
        end, began = arrival.time, min(arrival.woken.values(), default=arrival.time)
        if users:
            self._trainer = weakref.ref(users[0])
            start = max((since for since in map(arrival.woken.__getitem__, users) if since <= end), default=began)
        elif arrival.stops_loop:
            start = began
        else:
            # Its place is where the trainer last ran, which may since be waiting for this batch and the next together.
            start = end = min(began if (trainer := self._trainer()) is None else _suspended.get(trainer, began), end)
        self._write(arrival.write, start, end)

    def _write(self, write: Write, start: int, end: int) -> None:
        start, self._last_end = max(start, self._last_end), max(end, self._last_end)
        write(start, self._last_end)


def _reader_waits_since(queue: Any, asked: int) -> int | None:
    """When the task that reads the queue began to be held up by the batch that was `asked` for then, if it was."""
    for getter in queue._getters:
        if not getter.done():
            wakers = (getattr(callback, "__self__", None) for callback, _ in getter._callbacks or ())
            return next((_suspended[task] for task in wakers if task in _suspended), asked)
    # A task that is ready to run has to wait while the source's own code does.
    return max(asked, _callback.began) if _callback.ready else None


def follow() -> None:
    """Hook asyncio's event loop, if and when the program has one."""
    imports.after_import("asyncio", _hook_loop)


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
def _hook_loop(asyncio: Any) -> None:
    if versions.is_known_interpreter():
        hooks.hook(asyncio.Handle._run, _run)
        hooks.hook(asyncio.Queue.put_nowait, _put)


def _put(put: Callable[[Any, Any], None], queue: Any, item: object) -> None:
    put(queue, item)
    if _callback.task is not None:
        _note_put(queue, item)


@session.guarded
def _note_put(queue: Any, item: object) -> None:
    """The queue carries the batches if it is given one, or if it holds their task back by being full."""
    if (held := _holding.get(_callback.task)) is not None:
        waits, batch = held
        parts = (item, *members(item, _MAX_FIELDS).values())
        if any((id(part), id(type(part))) == batch for part in parts) or 0 < queue._maxsize <= len(queue._queue):
            waits.note_queue(queue)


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
    callback.began, callback.scheduled = now, len(callback.ready or ())
    callback.arrivals = _carried.pop(handle, ())
    for arrival in callback.arrivals if task is not None else ():
        arrival.taken = now
        if task not in arrival.woken:
            arrival.woken[task] = _suspended.get(task) or min(arrival.woken.values(), default=arrival.time)
            if arrival.user is None:
                _holding[task] = (arrival.waits, arrival.batch)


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
