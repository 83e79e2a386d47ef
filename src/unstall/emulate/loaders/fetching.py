"""Read and preprocess the samples of a batch, in whichever process or thread a loader uses for that.

The profiler treats this file as the user's own code, and findings recognise the stage `preprocess` by its name.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from unstall.emulate import delays
from unstall.emulate.data.reading import create_reader
from unstall.emulate.loaders.shard import Shard


class Fetcher:
    """Fetches batches for one thread. Each `worker` number draws its own preprocessing times."""

    def __init__(self, shard: Shard, worker: int, *, decode: bool) -> None:
        assert shard.files is not None
        workload, reader = shard.workload, shard.workload.reader
        self._reader = create_reader(workload, shard.files, decode=decode)
        self._trace = shard.trace
        self._preprocesses = not (reader.preprocess_time.is_zero and reader.preprocess_cpu_time.is_zero)
        seed = (workload.train.seed, shard.rank, worker + 1)
        self._sleep_times = delays.draw_seconds(reader.preprocess_time, *seed, 0)
        self._cpu_times = delays.draw_seconds(reader.preprocess_cpu_time, *seed, 1)
        self._sleeper = delays.Sleeper()

    def fetch(self, epoch: int, samples: Sequence[int]) -> int:
        """Read and preprocess the samples, and return the bytes that were read."""
        if not self._preprocesses and self._trace is None:
            return self._reader.read(samples)
        total_bytes = 0
        for sample in samples:
            read_start = time.time()
            total_bytes += (size := self._reader.read((sample,)))
            read_end = time.time()
            if self._preprocesses:
                preprocess(next(self._cpu_times), next(self._sleep_times), self._sleeper)
            if self._trace is not None:
                self._trace.add("item", read_start, read_end - read_start, epoch, sample, size)
                self._trace.add("preprocess", read_end, time.time() - read_end, epoch, sample, size)
        if self._trace is not None:
            self._trace.flush()
        return total_bytes

    def close(self) -> None:
        self._reader.close()


def preprocess(cpu_seconds: float, sleep_seconds: float, sleeper: delays.Sleeper) -> None:
    """Spend one sample's preprocessing time, first on a core and then asleep."""
    if cpu_seconds:
        delays.burn_cpu(cpu_seconds)
    if sleep_seconds:
        sleeper.sleep(sleep_seconds)
