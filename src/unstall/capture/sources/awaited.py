"""Time sources whose batches are awaited: coroutine functions and asynchronous iterators."""

from __future__ import annotations

import functools
import sys
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from time import monotonic_ns
from typing import Any, NamedTuple

from unstall.capture import session
from unstall.capture.hooks import hiding
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.recorder import asyncio_waits
from unstall.capture.recorder.epoch import Epoch
from unstall.capture.sampler.clocks import ThreadTimes
from unstall.capture.sampler.stacks import MAX_STACK_DEPTH
from unstall.capture.sources import iterators
from unstall.capture.weak_id_map import WeakIdMap
from unstall.runfile.codes import UNKNOWN, CallFlag, CallKind, TimeKind

# For each kind of coroutine or generator: the attribute that has its frame, and the one that has what it awaits.
_AWAITED_ATTRIBUTES = {"cr_frame": "cr_await", "gi_frame": "gi_yieldfrom", "ag_frame": "ag_await"}


class _Timing(NamedTuple):
    epoch: Epoch
    original_anext: object


_timings: WeakIdMap[_Timing] = WeakIdMap()


async def await_batch(epoch: Epoch, awaitable: Awaitable[Any], frames_owner: object = None) -> Any:
    """Await a batch as one call of the epoch's loader. `frames_owner` has the frames, if `awaitable` hides them."""
    try:
        if epoch.recorder.closed or epoch.recorder.current_loader is not None:
            return await awaitable
        asyncio_waits.pass_on_arrivals()
        start = monotonic_ns()
        try:
            batch = await _await_sampled(epoch, awaitable, frames_owner or awaitable)
        except Exception as error:
            _finish_call(
                epoch, start, CallKind.EXHAUSTED if isinstance(error, StopAsyncIteration) else CallKind.FAILED, None
            )
            raise
        _finish_call(epoch, start, CallKind.BATCH, batch)
        return batch
    except BaseException:
        hiding.hide_frames()
        raise


def time_async_iterator(iterator: Any, epoch: Epoch | None, *, is_private: bool) -> Any:
    """Have the iterator's elements timed as batches, and return what to give the program: it, or a stand-in."""
    if epoch is not None and iterators.can_hook(type(iterator), "__anext__"):
        _timings.put(iterator, _Timing(epoch, hook_function(type(iterator).__anext__, _anext)))
        return iterator
    return async_stand_in(iterator, epoch, is_private=is_private)


def async_stand_in(iterator: Any, epoch: Epoch | None, *, is_private: bool = False) -> Any:
    """Return a stand-in for an asynchronous iterator, whose elements are the batches of `epoch` if there is one.

    `is_private` says that the iterator is an asynchronous generator that only a hook's routing code has.
    """
    frames_owner = iterator if type(iterator) is types.AsyncGeneratorType else None

    def advance(method: Callable[..., Any], *arguments: object) -> Any:
        step = _call_unseen_by_loop(method, *arguments) if is_private else method(*arguments)
        return step if epoch is None else await_batch(epoch, step, frames_owner)

    return iterators.stand_in(iterator, advance, _AsyncStandIn)


class _AsyncStandIn(iterators.StandIn):
    __slots__ = ()

    def __aiter__(self) -> Any:
        return self

    def __anext__(self) -> Any:
        return self._unstall_advance(self._unstall_iterator.__anext__)

    @property
    def asend(self) -> Any:
        return functools.partial(self._unstall_advance, self._unstall_iterator.asend)


def _anext(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    timing, step = _timings.get(id(args[0])) if args else None, original(*args, **kwargs)
    return await_batch(timing.epoch, step) if timing is not None and timing.original_anext is original else step


def _call_unseen_by_loop(method: Callable[..., Any], *arguments: object) -> Any:
    """Call a method of a private generator, which is closed by the one around it and must not be by the event loop."""
    loop_hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return method(*arguments)
    finally:
        sys.set_asyncgen_hooks(*loop_hooks)


@types.coroutine
def _await_sampled(epoch: Epoch, awaitable: Any, frames_owner: object) -> Generator[Any, Any, Any]:
    """Do `await awaitable` in such a way that the sampler is on while it runs, and off while other tasks do."""
    steps = awaitable if type(awaitable) in (types.CoroutineType, types.GeneratorType) else awaitable.__await__()
    resume, value = steps.send, None
    while True:
        try:
            request = epoch.resume_awaited(resume, value)
        except StopIteration as end:
            return end.value
        finally:
            value = None
        stack_id, suspended_ns = _suspended_stack_id(epoch, frames_owner), monotonic_ns()
        try:
            resume, value = steps.send, (yield request)
        except GeneratorExit:
            steps.close()
            raise
        except BaseException as error:  # noqa: BLE001 - it is thrown into the source, which decides
            resume, value = steps.throw, error
        _write_suspension(epoch, stack_id or 0, monotonic_ns() - suspended_ns)


@session.guarded
def _suspended_stack_id(epoch: Epoch, awaited: Any) -> int:
    """Return the id of the stack at which a coroutine, and those that it awaits in turn, are suspended."""
    frames: list[types.FrameType] = []
    while len(frames) < MAX_STACK_DEPTH:
        frame_attribute = next((name for name in _AWAITED_ATTRIBUTES if hasattr(type(awaited), name)), None)
        if frame_attribute is None:
            break
        if (frame := getattr(awaited, frame_attribute)) is not None:
            frames.append(frame)
        awaited = getattr(awaited, _AWAITED_ATTRIBUTES[frame_attribute])
    return epoch.recorder.sampler.stacks.add_frames(frames[::-1], threading.get_ident()).id


@session.guarded
def _write_suspension(epoch: Epoch, stack_id: int, nanoseconds: int) -> None:
    if not epoch.recorder.closed:
        sampler, state = epoch.recorder.sampler, epoch.loader_state
        state.add_measured(ThreadTimes(wall=nanoseconds), is_short=False)
        state.sampled_blocked_ns += nanoseconds
        sampler.active_loaders[state.source_id] = state
        sampler.write_time(state, TimeKind.BLOCKED, nanoseconds, stack_id)


@session.guarded
def _finish_call(epoch: Epoch, start: int, kind: int, batch: object) -> None:
    if epoch.recorder.closed:
        return
    samples, flags = epoch.inspect_awaited(batch) if kind == CallKind.BATCH else (UNKNOWN, 0)
    if not asyncio_waits.can_identify_trainer():
        start, flags = monotonic_ns(), flags | CallFlag.UNTIMED
    write = functools.partial(epoch.write_awaited, kind, samples, flags)
    asyncio_waits.wait_tracker(epoch.loader).add_arrival(start, write, batch)
