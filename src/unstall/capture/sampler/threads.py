"""Tell from a thread's stack what it is doing: working, waiting for other threads, or waiting for workers."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from types import FrameType

from unstall.capture.sampler.stacks import MAX_DEPTH, module_of

_POOLS = ("concurrent.futures.", "multiprocessing.pool")
_WAITS = ("threading", "queue", "selectors", "asyncio.", *_POOLS)
_SENDERS = ("multiprocessing.queues", "multiprocessing.resource_sharer")
# torch's and torchdata's iterators are in these while they start, await or stop their workers.
_WORKER_WAITS = frozenset({"_get_data", "_get_iterator", "_shutdown_workers", "_pin_memory_loop"})
# These have threads that wait for the workers, and the consumer waits for those.
_RELAYING = ("grain.", "torchdata.nodes", "multiprocessing.connection", "multiprocessing.queues")

own: set[int] = set()
"""The kernel's ids of unstall's threads, which `threading` does not know."""


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(MAX_DEPTH):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def waits_for_threads(frame: FrameType) -> bool:
    """Whether the thread sits in a lock, queue, future or event loop of the standard library."""
    module = module_of(frame)
    return any(module == name or (name[-1] == "." and module.startswith(name)) for name in _WAITS)


def waits_for_workers(frame: FrameType) -> bool:
    """Whether the thread is in a loader's own dealings with its worker processes."""
    if any(f.f_code.co_name in _WORKER_WAITS and module_of(f).startswith("torch") for f in _frames(frame)):
        return True
    caller = next((module_of(f) for f in _frames(frame) if not waits_for_threads(f)), "")
    return waits_for_threads(frame) and caller.startswith(_RELAYING)


def sends_batches(frame: FrameType) -> bool:
    """Whether this is one of multiprocessing's own threads, which pickle batches and pass descriptors."""
    return any(f.f_code.co_name in ("_feed", "_serve") and module_of(f) in _SENDERS for f in _frames(frame))


def native_ids() -> dict[int | None, int | None]:
    """The kernel's id for each of Python's thread ids."""
    return {thread.ident: thread.native_id for thread in threading.enumerate()}


def helpers(waiter: FrameType, others: dict[int, FrameType], older: frozenset[int]) -> list[int]:
    """The threads that `waiter` most likely waits for.

    A heartbeat or logging thread looks busy too. So if the wait is on a pool, pool threads come first, and
    then threads that are not among the `older` ones, which were there before the first batch.
    """
    if _in_pool(waiter):
        others = {thread: frame for thread, frame in others.items() if _in_pool(frame)} or others
    busy = [t for t, f in others.items() if not (waits_for_threads(f) or sends_batches(f) or waits_for_workers(f))]
    return [thread for thread in busy if thread not in older] or busy


def _in_pool(frame: FrameType) -> bool:
    return any(module_of(f).startswith(_POOLS) for f in _frames(frame))
