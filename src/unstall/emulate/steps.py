"""Take steps: wait for a batch, compute, and meet the other ranks."""

from __future__ import annotations

import itertools
import time
from array import array
from collections.abc import Iterator
from time import perf_counter

from unstall.common.errors import UnstallError
from unstall.emulate import delays
from unstall.emulate.loaders.share import Loader, Share
from unstall.emulate.ranks import Ranks
from unstall.runfile.emulation import Block


class Stepper:
    """The steps over one split, on one rank. `read_bytes` is this epoch's so far."""

    def __init__(self, share: Share, loader: Loader, ranks: Ranks) -> None:
        workload, trains = share.workload, share.split == "train"
        self.steps = share.order().steps
        self.read_bytes = 0
        self._share, self._loader = share, loader
        self._barrier = ranks.barrier if trains and ranks.size > 1 else None
        self._accelerator = delays.Accelerator(workload.train.computation_cores if trains else 0)
        self._seconds = delays.draws(workload.step_time(share.split), workload.train.seed, share.rank, 0)
        self._batches: Iterator[int] = iter(())

    def block(self, epoch: int, first: int, last: int) -> Block:
        """The steps from `first` up to `last`, counted from 0. Opening an epoch is part of its first wait."""
        began, load, compute, proc = (array("d") for _ in range(4))
        barrier, compute_for, read = self._barrier, self._accelerator.compute, 0
        start, origin = time.time(), perf_counter()
        if not first:
            self._batches, self.read_bytes = self._loader.epoch(epoch), 0
        asked = origin
        for size, seconds in zip(itertools.islice(self._batches, last - first), self._seconds, strict=False):
            loaded = perf_counter()
            done = compute_for(loaded, seconds) if seconds else loaded
            read += size
            began.append(asked - origin)
            load.append(loaded - asked)
            compute.append(done - loaded)
            proc.append(done - asked)
            if barrier is not None:
                barrier()
                done = perf_counter()
            asked = done
        self.read_bytes += read
        if len(load) < last - first:
            raise UnstallError(
                f"The files in {self._share.workload.dataset.data_folder} ran out after {first + len(load):,} of "
                f"{self.steps:,} steps. Check dataset.num_samples_per_file, or generate them again."
            )
        if last == self.steps:
            next(self._batches, None)  # so that the loader sees its epoch end
        times = {"began": began, "load": load, "compute": compute, "proc": proc}
        return Block(start=start, seconds=asked - origin, first_step=first, **times)
