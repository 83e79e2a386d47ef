"""Time sources whose batches are awaited: coroutine functions and asynchronous iterators."""

from __future__ import annotations

import functools
import sys
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from time import monotonic_ns
from typing import Any

from unstall.capture import hooks, iterators, session, tasks
from unstall.capture.epochs import Epoch
from unstall.capture.graph.beside import Beside
from unstall.capture.sampler.meter import Times
from unstall.capture.sampler.stacks import MAX_DEPTH
from unstall.runfile.codes import UNKNOWN, CallFlag, CallKind, TimeKind

_TRACED = (("cr_frame", "cr_await"), ("gi_frame", "gi_yieldfrom"), ("ag_frame", "ag_await"))

_epochs: Beside[tuple[Epoch, object]] = Beside()
"""By iterator, with the `__anext__` that is timed."""


async def batch(epoch: Epoch, awaitable: Awaitable[Any], running: object = None) -> Any:
    """Await it as one call of the epoch's source. `running` has its frames, if it does not show them itself."""
    try:
        if epoch.feed.recorder.closed or epoch.feed.recorder.lanes.local.lane.account is not None:
            return await awaitable
        tasks.hand_on()
        start = monotonic_ns()
        try:
            result = await _driven(epoch, awaitable, running or awaitable)
        except Exception as error:
            _finish(
                epoch, start, CallKind.EXHAUSTED if isinstance(error, StopAsyncIteration) else CallKind.FAILED, None
            )
            raise
        _finish(epoch, start, CallKind.BATCH, result)
        return result
    except BaseException:
        hooks.hide_frames()
        raise


def timed(iterator: Any, epoch: Epoch | None, *, is_private: bool) -> Any:
    """What to give the program for an asynchronous iterator. One that is written in Python stays its own."""
    if epoch is not None and iterators.can_stay(type(iterator), "__anext__"):
        _epochs.keep(iterator, (epoch, hooks.hook(type(iterator).__anext__, _next)))
        return iterator
    return Batches(iterator, epoch, is_private=is_private)


def _next(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    found, step = _epochs.get(id(args[0])) if args else None, original(*args, **kwargs)
    return batch(found[0], step) if found is not None and found[1] is original else step


class Batches:
    """Stands in for an asynchronous iterator. `is_private` says that only a hooked generator function has it."""

    def __init__(self, iterator: Any, epoch: Epoch | None, *, is_private: bool = False) -> None:
        vars(self).update(_unstall_iterator=iterator, _unstall_epoch=epoch, _unstall_is_private=is_private)

    def __aiter__(self) -> Batches:
        return self

    def __anext__(self) -> Any:
        return self._unstall_timed(self._unstall_iterator.__anext__())

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_unstall_iterator"), name)
        return functools.partial(self._unstall_send, found) if name == "asend" else found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._unstall_iterator, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unstall_iterator.__reduce_ex__(protocol)

    __class__ = property(lambda self: type(self._unstall_iterator))

    def _unstall_send(self, send: Callable[[Any], Any], value: object) -> Any:
        if not self._unstall_is_private:
            return self._unstall_timed(send(value))
        # The event loop closes the generators that it has seen start. This one is closed by the one around it.
        kept = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(None, lambda _: None)
        try:
            return self._unstall_timed(send(value))
        finally:
            sys.set_asyncgen_hooks(*kept)

    def _unstall_timed(self, step: Any) -> Any:
        running = self._unstall_iterator if type(self._unstall_iterator) is types.AsyncGeneratorType else None
        return step if self._unstall_epoch is None else batch(self._unstall_epoch, step, running)


@types.coroutine
def _driven(epoch: Epoch, awaitable: Any, running: object) -> Generator[Any, Any, Any]:
    """`await awaitable`, in such a way that the probes are on while it runs, and off while other tasks do."""
    steps = awaitable if type(awaitable) in (types.CoroutineType, types.GeneratorType) else awaitable.__await__()
    resume, value = steps.send, None
    while True:
        try:
            request = epoch.resume(resume, value)
        except StopIteration as end:
            return end.value
        finally:
            value = None
        stack, paused = _where(epoch, running), monotonic_ns()
        try:
            resume, value = steps.send, (yield request)
        except GeneratorExit:
            steps.close()
            raise
        except BaseException as error:  # noqa: BLE001 - it is thrown into the source, which decides
            resume, value = steps.throw, error
        _write_blocked(epoch, stack or 0, monotonic_ns() - paused)


@session.guarded
def _where(epoch: Epoch, running: Any) -> int:
    """The number of the stack at which the source is suspended."""
    frames: list[types.FrameType] = []
    while len(frames) < MAX_DEPTH and (names := next((n for n in _TRACED if hasattr(type(running), n[0])), None)):
        frames += filter(None, [getattr(running, names[0])])
        running = getattr(running, names[1])
    return epoch.feed.recorder.lanes.stacks.number_suspended(frames[::-1], threading.get_ident()).id


@session.guarded
def _write_blocked(epoch: Epoch, stack: int, nanoseconds: int) -> None:
    if not epoch.feed.recorder.closed:
        lanes, account = epoch.feed.recorder.lanes, epoch.feed.account
        account.add(Times(wall=nanoseconds), is_short=False)
        account.sampled_blocked += nanoseconds
        lanes.accounts[account.source] = account
        lanes.write(account, TimeKind.BLOCKED, nanoseconds, stack)


@session.guarded
def _finish(epoch: Epoch, start: int, kind: int, result: object) -> None:
    if epoch.feed.recorder.closed:
        return
    samples, flags = epoch.look_at_awaited(result) if kind == CallKind.BATCH else (UNKNOWN, 0)
    if not tasks.can_tell():
        start, flags = monotonic_ns(), flags | CallFlag.UNTIMED
    tasks.waits_of(epoch.feed).add(start, functools.partial(epoch.write_awaited, kind, samples, flags), result)
