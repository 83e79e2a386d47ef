"""The loader that needs no framework. Its workers read the files, and tell the loop only how much they read."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import struct
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from time import perf_counter
from typing import BinaryIO

from unstall.capture import workers
from unstall.common.errors import UnstallError
from unstall.emulate.loaders import recording
from unstall.emulate.loaders.fetching import Fetcher
from unstall.emulate.loaders.share import Share

_NUMBER = struct.Struct("q")
_FAILED = -1  # the rest of what the worker sends is the message
_GO_ON = b"."
# Waking the loop costs a worker more than a cached file does, so when no step holds it back it reports in bunches.
_BUNCH_SECONDS, _MAX_BUNCH = 0.000_3, 512
_EXIT_SECONDS = 2


class Loader:
    """Batches go to the workers in turn and come back in order, as in torch's."""

    def __init__(self, share: Share) -> None:
        self._share, self._order = share, share.order()
        self._workers: list[_Worker] = []
        self._own = Fetcher(share, 0, decode=False) if share.files is not None and not share.workers else None

    def epoch(self, number: int) -> Iterator[int]:
        """See `share.Loader`."""
        steps = self._order.steps
        if self._share.files is None:
            return itertools.repeat(0, steps)
        if self._own is not None:
            return map(self._own.fetch, itertools.repeat(number), self._order.batches(number, range(steps)))
        count = self._share.workers
        self._workers = self._workers or [_Worker(self._share, at) for at in range(count)]
        results = [one.epoch(number, len(range(at, steps, count))) for at, one in enumerate(self._workers)]
        return map(next, itertools.islice(itertools.cycle(results), steps))

    def close(self) -> None:
        """End the workers."""
        if self._own is not None:
            self._own.close()
        for worker in self._workers:
            worker.tell(_NUMBER.pack(0))
        for worker in self._workers:
            worker.end()


class _Worker:
    """The loop's end of one process. It sends an epoch's number, and then a byte for each further batch allowed."""

    def __init__(self, share: Share, number: int) -> None:
        context = multiprocessing.get_context(share.workload.reader.multiprocessing_context)
        (orders, self._orders), (self._results, results) = context.Pipe(False), context.Pipe(False)
        arguments = (share, number, orders, results, (self._orders, self._results))
        self._process = context.Process(target=_worker_loop, args=arguments, daemon=True)  # type: ignore[attr-defined]
        self._share, self._owed = share, 0
        with recording.starting_worker(number, share.workers):
            self._process.start()
        orders.close()
        results.close()

    def epoch(self, number: int, count: int) -> Iterator[int]:
        self.tell(_NUMBER.pack(number))
        self._owed = count
        return self._receive(0 if self._share.only_reads else count - self._share.depth)

    def _receive(self, permits: int) -> Iterator[int]:
        while data := os.read(self._results.fileno(), _MAX_BUNCH * _NUMBER.size):
            sizes = array("q", data[: len(data) // _NUMBER.size * _NUMBER.size])
            if _FAILED in sizes:
                with open(self._results.fileno(), "rb", closefd=False) as rest:
                    message = data[(sizes.index(_FAILED) + 1) * _NUMBER.size :] + rest.read()
                raise UnstallError(message.decode(errors="replace"))
            self._owed -= len(sizes)
            for size in sizes:
                if (permits := permits - 1) >= 0:
                    self.tell(_GO_ON)
                yield size
        self._process.join(_EXIT_SECONDS)
        raise UnstallError(
            f"A reader process ended with status {self._process.exitcode}. If it was killed, check the free memory."
        )

    def tell(self, order: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # its results say why it ended
            os.write(self._orders.fileno(), order)

    def end(self) -> None:
        self._process.join(0 if self._owed else _EXIT_SECONDS)
        self._process.kill()
        self._process.join()


def _worker_loop(share: Share, number: int, orders: Connection, results: Connection, loops: list[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for end in loops:  # or it would never see that the loop has died
        end.close()
    with open(orders.fileno(), "rb", closefd=False) as told, contextlib.suppress(BrokenPipeError):
        try:
            fetcher, order = Fetcher(share, number, decode=False), share.order()
            while epoch := int.from_bytes(told.read(_NUMBER.size), sys.byteorder):
                batches = order.batches(epoch, range(number, order.steps, share.workers))
                if not _serve(share, fetcher, epoch, batches, told, results.fileno()):
                    return
        except UnstallError as error:
            os.write(results.fileno(), _NUMBER.pack(_FAILED) + str(error).encode(errors="replace"))


def _serve(
    share: Share, fetcher: Fetcher, epoch: int, batches: Iterator[Sequence[int]], told: BinaryIO, results: int
) -> bool:
    """Whether the loop is still there."""
    fetch: Callable[[int, Sequence[int]], int] = fetcher.fetch
    if (recorded := workers.this_worker()) is not None:
        recorded.begin_epoch()
        fetch = functools.partial(recorded.produce, fetch)
    sizes, due, is_held = array("q"), 0.0, not share.only_reads
    for made, samples in enumerate(batches, -share.depth):
        if is_held and made >= 0 and not told.read(1):
            return False
        sizes.append(fetch(epoch, samples))
        if is_held or perf_counter() >= due or len(sizes) == _MAX_BUNCH:
            os.write(results, sizes)
            sizes, due = array("q"), perf_counter() + _BUNCH_SECONDS
    os.write(results, sizes)
    return True
