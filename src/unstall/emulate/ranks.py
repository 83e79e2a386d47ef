"""The ranks of a job: one process alone, those of `mpirun` or `srun` through mpi4py, or forked processes."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Barrier
from typing import Any, TypeVar, cast

from unstall.common.errors import UnstallError
from unstall.common.extras import import_extra

T = TypeVar("T")

# SLURM_NTASKS is left out: it is set in a batch script too, but only `srun` starts a step with several tasks.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PALS_LOCAL_SIZE")
# A barrier spins while a sleep would cost more than the wait, and then sleeps a small part of the time waited so far.
_SPIN_SECONDS = 0.0003
_SLEEP_FRACTION = 0.01
_MAX_SLEEP_SECONDS = 0.001
_ABORT_DELAY_SECONDS = 0.2  # On an abort, the launcher drops the output that it has not passed on yet.
_POLL_SECONDS = 0.2
_EXIT_TIMEOUT_SECONDS = 5


class ReportedByRankZero(UnstallError):
    """Ends a rank silently, because rank 0 raises and prints the same `cause`."""

    def __init__(self, cause: UnstallError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class Ranks:
    """This process's place in the job. Every rank must call the methods of this class in the same order."""

    def __init__(self, communicator: Any = None) -> None:
        self._communicator = communicator
        self._shared_error: UnstallError | None = None
        self.rank: int = communicator.Get_rank() if communicator else 0
        self.size: int = communicator.Get_size() if communicator else 1
        self.hosts: list[str] = self.all_gather(socket.gethostname())
        """The host name of each rank."""
        self.local_ranks = [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.rank]]
        """The ranks on this host, including this one."""

    def barrier(self) -> None:
        """Wait for all ranks. MPI's own barrier would spin, and take a core from the readers that it waits for."""
        if self._communicator:
            request, started = self._communicator.Ibarrier(), time.perf_counter()
            while not request.Test():
                if (waited := time.perf_counter() - started) < _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    time.sleep(min(waited * _SLEEP_FRACTION, _MAX_SLEEP_SECONDS))

    def all_gather(self, value: T) -> list[T]:
        """Return the value of every rank, in rank order."""
        self.barrier()
        return self._communicator.allgather(value) if self._communicator else [value]

    def subset(self, chosen: list[int]) -> Ranks | None:
        """Make the chosen ranks a job of their own. The other ranks get None."""
        communicator = self._communicator and self._communicator.Split(self.rank in chosen, self.rank)
        return Ranks(communicator) if self.rank in chosen else None

    def run_on_all(self, function: Callable[[], T]) -> T:
        """Call the function on every rank. If it raises UnstallError on any, all ranks raise, and rank 0 says why."""
        result, own_error = None, None
        try:
            result = function()
        except UnstallError as raised:
            own_error = raised
        for rank, error in enumerate(self.all_gather(own_error)):
            if error is not None:
                cause = error if rank == 0 else type(error)(f"Rank {rank} on {self.hosts[rank]}: {error}")
                self._shared_error = cause if self.rank == 0 else ReportedByRankZero(cause)
                raise self._shared_error
        return cast(T, result)

    def run_on_first(self, function: Callable[[], T]) -> T:
        """Call the function on rank 0, and give every rank its result or its error."""
        result = self.run_on_all(lambda: function() if self.rank == 0 else None)
        return cast(T, self.all_gather(result)[0])

    @contextlib.contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """End the whole MPI job if this rank alone fails in the block, since the others would wait for ever."""
        try:
            yield
        except BaseException as error:
            if not self._communicator or error is self._shared_error:
                raise
            if isinstance(error, UnstallError):
                print(f"unstall: error: Rank {self.rank} on {self.hosts[self.rank]}: {error}", file=sys.stderr)
            elif not isinstance(error, KeyboardInterrupt):
                traceback.print_exc()
            sys.stderr.flush()
            time.sleep(_ABORT_DELAY_SECONDS)
            self._communicator.Abort(1)
            raise


def join_job() -> Ranks:
    """Join the ranks that a launcher has started. Without a launcher, MPI is not loaded."""
    sizes = (int(value) for name in _SIZE_VARIABLES if (value := os.environ.get(name, "")).isdecimal())
    launched = next(sizes, None)
    if launched == 1 or (launched is None and "PMIX_RANK" not in os.environ):
        return Ranks()
    try:
        world = import_extra("mpi4py.MPI", "mpi", "A job with several ranks").COMM_WORLD
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise UnstallError(f"mpi4py cannot start: {cause}. Load your MPI module, or: pip install mpich") from error
    if world.Get_size() == 1 and launched:
        raise UnstallError(
            f"The launcher started {launched} ranks, but MPI sees only one. Use the mpirun of the MPI that mpi4py "
            "was built with, or give srun its --mpi option."
        )
    return Ranks(world)


class _ForkedRanks(Ranks):
    """The rank of a forked process. Such ranks can meet at a barrier, but cannot exchange values."""

    _barrier: Barrier | None = None

    def __init__(self, rank: int, size: int, barrier: Barrier) -> None:
        super().__init__()
        self.rank, self.size, self._barrier = rank, size, barrier

    def barrier(self) -> None:
        if self._barrier is not None:
            self._barrier.wait()


def run_forked(function: Callable[[Ranks], T], size: int, on_poll: Callable[[], None] = lambda: None) -> list[T]:
    """Call the function in `size` forked processes, and return their results in rank order.

    The first UnstallError is raised here, and ends the other processes. `on_poll` is called a few times a second, and
    once more at the end.
    """
    context = multiprocessing.get_context("fork")
    barrier, processes, receivers = context.Barrier(size), [], []
    try:
        for rank in range(size):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_send_result, args=(function, _ForkedRanks(rank, size, barrier), sender))
            process.start()
            processes.append(process)
            sender.close()
            receivers.append(receiver)
        results: dict[Any, T] = {}
        while pending := [receiver for receiver in receivers if receiver not in results]:
            results.update((ready, _receive_result(ready)) for ready in wait(pending, _POLL_SECONDS))
            on_poll()
        return [results[receiver] for receiver in receivers]
    except OSError as error:
        raise UnstallError(f"Cannot start {size} processes: {error.strerror}. Run on fewer ranks or cores.") from error
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(_EXIT_TIMEOUT_SECONDS)
            process.kill()


def _send_result(function: Callable[[Ranks], object], ranks: Ranks, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(BrokenPipeError):
        try:
            sender.send(function(ranks))
        except UnstallError as error:
            sender.send(error)


def _receive_result(receiver: Any) -> Any:
    try:
        result = receiver.recv()
    except EOFError as error:
        raise UnstallError("A process ended without a result. If it was killed, check the free memory.") from error
    if isinstance(result, UnstallError):
        raise result
    return result
