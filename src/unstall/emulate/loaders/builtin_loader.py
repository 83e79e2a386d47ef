"""The loader that needs no framework. Its workers read the files, and send back only how many bytes they read.

Each worker has two pipes. On the first, the loader sends an epoch's number (0 means exit), and then one permit for
each batch beyond the prefetched ones. On the second, the worker sends a number of bytes for each batch.
"""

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

from unstall.capture.recorder.workers import current_worker
from unstall.common.errors import UnstallError
from unstall.emulate.loaders import recording
from unstall.emulate.loaders.fetching import Fetcher
from unstall.emulate.loaders.shard import Shard

_NUMBER = struct.Struct("q")
_FAILED = -1  # After this number, the rest of the pipe is the error's message.
_PERMIT = b"."
# Waking the loader costs a worker more than a cached file does, so in a run that only reads, it sends results in bulk.
_SEND_INTERVAL_SECONDS = 0.0003
_MAX_RESULTS_PER_SEND = 512  # These fill the 4096 bytes that a pipe writes atomically.
_EXIT_TIMEOUT_SECONDS = 2


class BuiltinLoader:
    """Deals the batches to its workers in turn, and yields their results in order, as torch's DataLoader does."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._workers: list[_WorkerProcess] = []
        reads_in_process = shard.files is not None and not shard.worker_count
        self._fetcher = Fetcher(shard, 0, decode=False) if reads_in_process else None

    def epoch(self, number: int) -> Iterator[int]:
        shard, steps = self._shard, self._shard.steps
        if shard.files is None:
            return itertools.repeat(0, steps)
        if self._fetcher is not None:
            return map(self._fetcher.fetch, itertools.repeat(number), shard.batches(number, range(steps)))
        self._workers = self._workers or [_WorkerProcess(shard, index) for index in range(shard.worker_count)]
        results = [worker.start_epoch(number) for worker in self._workers]
        return map(next, itertools.islice(itertools.cycle(results), steps))

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()
        for worker in self._workers:
            worker.send(_NUMBER.pack(0))
        for worker in self._workers:
            worker.stop()


class _WorkerProcess:
    """The loader's side of one worker process."""

    def __init__(self, shard: Shard, index: int) -> None:
        context = multiprocessing.get_context(shard.workload.reader.multiprocessing_context)
        worker_commands, self._commands = context.Pipe(duplex=False)
        self._results, worker_results = context.Pipe(duplex=False)
        arguments = (shard, index, worker_commands, worker_results, (self._commands, self._results))
        self._process = context.Process(target=_worker_loop, args=arguments, daemon=True)  # type: ignore[attr-defined]
        self._shard, self._index, self._outstanding_batches = shard, index, 0
        with recording.record_as_worker(index, shard.worker_count):
            self._process.start()
        worker_commands.close()
        worker_results.close()

    def start_epoch(self, number: int) -> Iterator[int]:
        self.send(_NUMBER.pack(number))
        self._outstanding_batches = batches = len(_worker_steps(self._shard, self._index))
        return self._receive(0 if self._shard.only_reads else batches - self._shard.prefetch_factor)

    def send(self, command: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # The worker's results say why it ended.
            os.write(self._commands.fileno(), command)

    def stop(self) -> None:
        self._process.join(0 if self._outstanding_batches else _EXIT_TIMEOUT_SECONDS)
        self._process.kill()
        self._process.join()

    def _receive(self, permits: int) -> Iterator[int]:
        while data := os.read(self._results.fileno(), _MAX_RESULTS_PER_SEND * _NUMBER.size):
            sizes = array("q", data[: len(data) // _NUMBER.size * _NUMBER.size])
            if _FAILED in sizes:
                with open(self._results.fileno(), "rb", closefd=False) as rest:
                    message = data[(sizes.index(_FAILED) + 1) * _NUMBER.size :] + rest.read()
                raise UnstallError(message.decode(errors="replace"))
            self._outstanding_batches -= len(sizes)
            for size in sizes:
                if (permits := permits - 1) >= 0:
                    self.send(_PERMIT)
                yield size
        self._process.join(_EXIT_TIMEOUT_SECONDS)
        raise UnstallError(
            f"A reader process ended with status {self._process.exitcode}. If it was killed, check the free memory."
        )


def _worker_steps(shard: Shard, index: int) -> range:
    return range(index, shard.steps, shard.worker_count)


def _worker_loop(
    shard: Shard, index: int, commands: Connection, results: Connection, loader_ends: list[Connection]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for end in loader_ends:  # While a worker holds these, it cannot see that the loader has died.
        end.close()
    with open(commands.fileno(), "rb", closefd=False) as command_stream, contextlib.suppress(BrokenPipeError):
        try:
            fetcher = Fetcher(shard, index, decode=False)
            while epoch := int.from_bytes(command_stream.read(_NUMBER.size), sys.byteorder):
                batches = shard.batches(epoch, _worker_steps(shard, index))
                if not _serve_epoch(shard, fetcher, epoch, batches, command_stream, results.fileno()):
                    return
        except UnstallError as error:
            os.write(results.fileno(), _NUMBER.pack(_FAILED) + str(error).encode(errors="replace"))


def _serve_epoch(
    shard: Shard, fetcher: Fetcher, epoch: int, batches: Iterator[Sequence[int]], commands: BinaryIO, results: int
) -> bool:
    """Fetch the batches and send their sizes. Return False if the loader has gone."""
    fetch: Callable[[int, Sequence[int]], int] = fetcher.fetch
    if (worker_recorder := current_worker()) is not None:
        worker_recorder.begin_epoch()
        fetch = functools.partial(worker_recorder.produce, fetch)
    sizes, next_send, needs_permits, prefetched = array("q"), 0.0, not shard.only_reads, shard.prefetch_factor
    for position, samples in enumerate(batches):
        if needs_permits and position >= prefetched and not commands.read(len(_PERMIT)):
            return False
        sizes.append(fetch(epoch, samples))
        if needs_permits or perf_counter() >= next_send or len(sizes) == _MAX_RESULTS_PER_SEND:
            os.write(results, sizes)
            sizes, next_send = array("q"), perf_counter() + _SEND_INTERVAL_SECONDS
    os.write(results, sizes)
    return True
