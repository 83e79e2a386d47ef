"""Ranks without MPI: processes that this one forks."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Barrier
from typing import Any, TypeVar

from unstall.common.errors import UnstallError
from unstall.emulate.ranks import Ranks

T = TypeVar("T")

_POLL_SECONDS, _EXIT_SECONDS = 0.2, 5


class _Forked(Ranks):
    """They can meet at a barrier, and no more."""

    def __init__(self, rank: int, size: int, barrier: Barrier) -> None:
        self._barrier: Barrier | None = None
        super().__init__()
        self.rank, self.size, self._barrier = rank, size, barrier

    def barrier(self) -> None:
        if self._barrier is not None:
            self._barrier.wait()


def run(function: Callable[[Ranks], T], size: int, meanwhile: Callable[[], None] = lambda: None) -> list[T]:
    """Each rank's result. The first UnstallError of any is raised here, and ends the others.

    `meanwhile` is called a few times a second, and once more at the end.
    """
    context = multiprocessing.get_context("fork")
    barrier, processes, ends = context.Barrier(size), [], []
    try:
        for rank in range(size):
            ours, theirs = context.Pipe(False)
            process = context.Process(target=_serve, args=(function, _Forked(rank, size, barrier), theirs))
            process.start()
            processes.append(process)
            theirs.close()
            ends.append(ours)
        results: dict[Any, T] = {}
        while waiting := [end for end in ends if end not in results]:
            results.update((end, _received(end)) for end in wait(waiting, _POLL_SECONDS))
            meanwhile()
        return [results[end] for end in ends]
    except OSError as error:
        raise UnstallError(f"Cannot start {size} processes: {error.strerror}. Run on fewer ranks or cores.") from error
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(_EXIT_SECONDS)
            process.kill()


def _received(end: Any) -> Any:
    try:
        result = end.recv()
    except EOFError as error:
        raise UnstallError("A process ended without a result. If it was killed, check the free memory.") from error
    if isinstance(result, UnstallError):
        raise result
    return result


def _serve(function: Callable[[Ranks], object], ranks: Ranks, results: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(BrokenPipeError):
        try:
            results.send(function(ranks))
        except UnstallError as error:
            results.send(error)
