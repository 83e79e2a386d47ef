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

from unstall.capture import session
from unstall.capture.hooks.imports import after_import
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection import versions
from unstall.capture.inspection.objects import members

# A task that keeps a batch for longer than this works on it, even if it then ends.
_MAX_PASSING_ON_NS = 2_000_000
# A queue is still taken for the batches' way after at most this many have gone past it.
_MAX_QUEUE_CREDIT = 32
# A batch is looked for among this many members of what is put into a queue, such as a pair of an index and the batch.
_MAX_QUEUED_MEMBERS = 8
# A batch is followed through this many callbacks at most, since tasks may wake each other for ever.
_MAX_HOPS = 16

WriteWait = Callable[[int, int], object]
"""A function that records a wait, given its start and its end."""


class _Arrival:
    """One batch on its way through the event loop's callbacks."""

    def __init__(self, tracker: WaitTracker, write: WriteWait, batch: object) -> None:
        self.tracker = tracker
        self.write: WriteWait | None = write
        self.batch_identity = _identify(batch)
        self.arrived_ns = self.taken_ns = monotonic_ns()
        self.working_task: Any = None
        """The first task that kept the batch for long."""
        self.stops_loop = False
        """Whether the batch is for plain code that runs the loop until it comes, as in `asyncio.run(fetch())`."""
        self.waiting_since: dict[Any, int] = {}
        """The tasks that the batch has woken, in order, each with the time at which it began to wait."""
        self.hops = 0
        self.pending_callbacks = 1
        """The callbacks, running or scheduled, that may yet wake a task for this batch."""


class _RunningCallback(threading.local):
    """The callback that this thread's event loop is running."""

    loop: Any = None
    ready: Any = None  # the loop's queue of scheduled callbacks
    task: Any = None
    began_ns = 0
    ready_seen = 0  # the length of `ready` when the arrivals were last passed on
    arrivals: tuple[_Arrival, ...] = ()


_running = _RunningCallback()
_arrivals_by_handle: weakref.WeakKeyDictionary[Any, tuple[_Arrival, ...]] = weakref.WeakKeyDictionary()
_suspended_at_ns: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_last_batch_by_task: weakref.WeakKeyDictionary[Any, tuple[WaitTracker, tuple[int, int]]] = weakref.WeakKeyDictionary()
_trackers: weakref.WeakKeyDictionary[object, WaitTracker] = weakref.WeakKeyDictionary()


class WaitTracker:
    """Works out the waits for the batches of one loader. They are written in order, and never overlap."""

    def __init__(self) -> None:
        self._last_end_ns = 0
        self._trainer: Callable[[], Any] = lambda: None  # this and `_queue` become weak references
        self._queue: Callable[[], Any] = lambda: None
        self._queue_credit = 0  # it is above 0 while at least every other batch goes into the queue

    def add_arrival(self, awaited_since_ns: int | None, write: WriteWait, batch: object) -> None:
        """Follow a batch that has just arrived. `awaited_since_ns` is None if no task is running."""
        arrival = _Arrival(self, write, batch)
        now = arrival.arrived_ns
        if _running.ready is None:  # the event loop is not asyncio's own, so the batch cannot be followed
            if awaited_since_ns is not None:
                self._write_in_order(write, awaited_since_ns, now)
            return
        pass_on_arrivals()
        if awaited_since_ns is not None and (task := _current_task()) is not None:
            arrival.waiting_since[task] = awaited_since_ns
            _last_batch_by_task[task] = (self, arrival.batch_identity)
        credit, self._queue_credit = self._queue_credit, max(self._queue_credit - 1, 0)
        if credit and (queue := self._queue()) is not None:
            arrival.write = None
            self._write_in_order(write, _reader_waits_since(queue, awaited_since_ns or now) or now, now)
        _running.arrivals = (arrival,)

    def note_queue(self, queue: object) -> None:
        """Note that a task which gets these batches has passed one on through this queue."""
        self._queue, self._queue_credit = weakref.ref(queue), min(self._queue_credit + 2, _MAX_QUEUE_CREDIT)

    def settle(self, arrival: _Arrival) -> None:
        """Write the wait for a batch that will wake no more tasks."""
        if arrival.write is None:
            return
        waiting_since, trainer, end = arrival.waiting_since, self._trainer(), arrival.arrived_ns
        users = [task for task in waiting_since if task is arrival.working_task or task is trainer or not task.done()]
        earliest = min(waiting_since.values(), default=end)
        if users:
            self._trainer = weakref.ref(users[0])
            start = max((waiting_since[task] for task in users if waiting_since[task] <= end), default=earliest)
        elif arrival.stops_loop:
            start = earliest
        else:
            # Nobody waited. The row goes where the trainer last ran, which may since be waiting for the next batch.
            start = end = min(earliest if trainer is None else _suspended_at_ns.get(trainer, earliest), end)
        self._write_in_order(arrival.write, start, end)

    def _write_in_order(self, write: WriteWait, start: int, end: int) -> None:
        start, self._last_end_ns = max(start, self._last_end_ns), max(end, self._last_end_ns)
        write(start, self._last_end_ns)


def hook_event_loop() -> None:
    """Hook asyncio's event loop, if and when the program imports it."""
    after_import("asyncio", _hook_asyncio)


def wait_tracker(loader: object) -> WaitTracker:
    """Return the loader's tracker, which is made on first use."""
    return _trackers.get(loader) or _trackers.setdefault(loader, WaitTracker())


def is_between_tasks() -> bool:
    """Return whether an event loop runs a callback on this thread that is no step of a task."""
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio._get_running_loop() is not None and _current_task() is None


def can_identify_trainer() -> bool:
    """Return whether the trainer's waits can be told from other tasks': the loop is hooked, or there is one task."""
    return _running.ready is not None or (_current_task() is not None and len(sys.modules["asyncio"].all_tasks()) == 1)


@session.guarded
def pass_on_arrivals() -> None:
    """Pass the batches that the running callback has to the callbacks that it has scheduled."""
    running = _running
    if running.ready is None:
        return
    arrivals, first = running.arrivals, running.ready_seen
    running.arrivals, running.ready_seen = (), len(running.ready)
    scheduled = [running.ready[index] for index in range(first, running.ready_seen)] if arrivals else []
    # A task's step without arguments is its first, or follows `sleep(0)`: the task was not waiting.
    handles = [handle for handle in scheduled if not handle.cancelled() and (handle._args or not _owning_task(handle))]
    followed = tuple(arrival for arrival in arrivals if arrival.hops < _MAX_HOPS)
    for handle in handles:
        _arrivals_by_handle[handle] = followed
    for arrival in arrivals:
        arrival.hops += 1
        arrival.pending_callbacks += (len(handles) if arrival in followed else 0) - 1
        if arrival.working_task is None and monotonic_ns() - arrival.taken_ns > _MAX_PASSING_ON_NS:
            arrival.working_task = running.task
        arrival.stops_loop |= running.loop._stopping
        if not arrival.pending_callbacks:
            arrival.tracker.settle(arrival)


@session.guarded
def _hook_asyncio(asyncio: Any) -> None:
    if versions.is_known_interpreter():
        hook_function(asyncio.Handle._run, _run_callback)
        hook_function(asyncio.Queue.put_nowait, _put_into_queue)


def _run_callback(run: Callable[[Any], Any], handle: Any) -> Any:
    if session.current is None or session.current.failed:
        return run(handle)
    outer = dict(vars(_running))  # a program may run a loop within a callback
    _before_callback(handle)
    try:
        return run(handle)
    finally:
        _after_callback()
        vars(_running).clear()
        vars(_running).update(outer)


@session.guarded
def _before_callback(handle: Any) -> None:
    running, task, now = _running, _owning_task(handle), monotonic_ns()
    running.loop, running.task, running.ready = handle._loop, task, getattr(handle._loop, "_ready", None)
    running.began_ns, running.ready_seen = now, len(running.ready or ())
    running.arrivals = _arrivals_by_handle.pop(handle, ())
    for arrival in running.arrivals if task is not None else ():
        arrival.taken_ns = now
        if task not in arrival.waiting_since:
            earliest = min(arrival.waiting_since.values(), default=arrival.arrived_ns)
            arrival.waiting_since[task] = _suspended_at_ns.get(task) or earliest
            if arrival.working_task is None:
                _last_batch_by_task[task] = (arrival.tracker, arrival.batch_identity)


@session.guarded
def _after_callback() -> None:
    pass_on_arrivals()
    if _running.task is not None:
        _suspended_at_ns[_running.task] = monotonic_ns()


def _put_into_queue(put: Callable[[Any, Any], None], queue: Any, item: object) -> None:
    put(queue, item)
    if _running.task is not None:
        _note_if_batch_queue(queue, item)


@session.guarded
def _note_if_batch_queue(queue: Any, item: object) -> None:
    """Take the queue for the batches' way if it is given one, or if it holds their task back by being full."""
    if (last_batch := _last_batch_by_task.get(_running.task)) is not None:
        tracker, batch_identity = last_batch
        parts = (item, *members(item, _MAX_QUEUED_MEMBERS).values())
        if batch_identity in map(_identify, parts) or 0 < queue._maxsize <= len(queue._queue):
            tracker.note_queue(queue)


def _reader_waits_since(queue: Any, asked_ns: int) -> int | None:
    """Return since when the batch that was asked for at `asked_ns` has held up the queue's reader, if it has."""
    for getter in queue._getters:
        if not getter.done():
            readers = (getattr(callback, "__self__", None) for callback, _ in getter._callbacks or ())
            return next((_suspended_at_ns[task] for task in readers if task in _suspended_at_ns), asked_ns)
    # A task that is ready to run has to wait while the source's own code does.
    return max(asked_ns, _running.began_ns) if _running.ready else None


def _identify(batch: object) -> tuple[int, int]:
    """Return numbers by which the batch is recognised later, without keeping it alive."""
    return id(batch), id(type(batch))


def _owning_task(handle: Any) -> Any:
    owner = getattr(handle._callback, "__self__", None)
    return owner if hasattr(type(owner), "get_coro") else None


def _current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return None if asyncio is None or asyncio._get_running_loop() is None else asyncio.current_task()
