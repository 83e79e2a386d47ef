"""The ranks of a job: one process alone, or those of `mpirun` or `srun` through mpi4py."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from unstall.common import extras
from unstall.common.errors import UnstallError

T = TypeVar("T")

# In a batch script SLURM_NTASKS is set too, but only `srun` starts a step with several.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PALS_LOCAL_SIZE")
_SPIN_SECONDS, _NAP_SHARE, _MAX_NAP_SECONDS = 0.0003, 0.01, 0.001
_ABORT_DELAY_SECONDS = 0.2


class SaidElsewhere(UnstallError):
    """Rank 0 raises `cause`, so the others only end."""

    def __init__(self, cause: UnstallError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class Ranks:
    """This process among them. Every rank must call the collective methods in the same order."""

    def __init__(self, world: Any = None) -> None:
        self._world = world
        self._agreed: UnstallError | None = None
        self.rank: int = world.Get_rank() if world else 0
        self.size: int = world.Get_size() if world else 1
        self.hosts: list[str] = self.all_gather(socket.gethostname())
        """Each rank's."""
        self.neighbours = [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.rank]]
        """The ranks on this host."""

    def barrier(self) -> None:
        """Collective. MPI's own would spin, and take a core from the readers that it waits for."""
        if self._world:
            request, began = self._world.Ibarrier(), time.perf_counter()
            while not request.Test():
                if (waited := time.perf_counter() - began) < _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    time.sleep(min(waited * _NAP_SHARE, _MAX_NAP_SECONDS))

    def some(self, chosen: list[int]) -> Ranks | None:
        """Collective: the chosen ranks as a job of their own. The others get None."""
        world = self._world and self._world.Split(self.rank in chosen, self.rank)
        return Ranks(world) if self.rank in chosen else None

    def all_gather(self, value: T) -> list[T]:
        """Collective: each rank's value."""
        self.barrier()
        return self._world.allgather(value) if self._world else [value]

    def agree(self, function: Callable[[], T]) -> T:
        """Collective: call it on every rank. If it raises UnstallError on any, all raise, and rank 0 says why."""
        result, error = None, None
        try:
            result = function()
        except UnstallError as raised:
            error = raised
        errors = [(rank, one) for rank, one in enumerate(self.all_gather(error)) if one is not None]
        if not errors:
            return result  # type: ignore[return-value]
        rank, first = errors[0]
        cause = first if rank == 0 else type(first)(f"Rank {rank} on {self.hosts[rank]}: {first}")
        self._agreed = cause if self.rank == 0 else SaidElsewhere(cause)
        raise self._agreed

    def from_first(self, function: Callable[[], T]) -> T:
        """Collective: call it on rank 0, and give all its result. Errors are as for `agree`."""
        return self.all_gather(self.agree(lambda: function() if self.rank == 0 else None))[0]  # type: ignore[return-value]

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on this rank alone ends every rank, wherever they wait."""
        try:
            yield
        except BaseException as error:
            if not self._world or error is self._agreed:
                raise
            if isinstance(error, UnstallError):
                print(f"unstall: error: Rank {self.rank} on {self.hosts[self.rank]}: {error}", file=sys.stderr)
            elif not isinstance(error, KeyboardInterrupt):
                traceback.print_exc()
            sys.stderr.flush()
            time.sleep(_ABORT_DELAY_SECONDS)  # the launcher drops output that it has not passed on yet
            self._world.Abort(1)
            raise


def join() -> Ranks:
    """MPI is loaded only under a launcher."""
    sizes = [int(value) for name in _SIZE_VARIABLES if (value := os.environ.get(name, "")).isdecimal()]
    launched = sizes[0] if sizes else None
    if launched == 1 or (launched is None and "PMIX_RANK" not in os.environ):
        return Ranks()
    try:
        world = extras.need("mpi4py.MPI", "mpi", "A job with several ranks").COMM_WORLD
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise UnstallError(f"mpi4py cannot start: {cause}. Load your MPI module, or: pip install mpich") from error
    if world.Get_size() == 1 and launched:
        raise UnstallError(
            f"The launcher started {launched} ranks, but MPI sees only one. Use the mpirun of the MPI that mpi4py "
            "was built with, or give srun its --mpi option."
        )
    return Ranks(world)
