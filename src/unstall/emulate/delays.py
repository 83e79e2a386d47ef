"""Spend the times that a workload names, asleep or on a core, more exactly than `time.sleep` does."""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from time import perf_counter

import numpy as np

from unstall.emulate.config.workload import Time

_DRAWS_AT_ONCE = 1024
_BUSY_WORK = bytes(16 << 10)  # This is enough for zlib to release the GIL.
_MAX_SPIN_SECONDS = 0.0003  # More would take a noticeable part of a core from the readers.
_SPIN_ADJUSTMENT_SECONDS = 0.000_001
_MAX_OVERSHOOT_SECONDS = 0.02  # A longer pause is a real stall, and later delays do not make up for it.
_MAX_SHORTENING = 0.1  # A step gives up at most this fraction of its time to make up for an overshoot.


def draw_seconds(distribution: Time, *seed: int) -> Iterator[float]:
    """Yield durations from the distribution without end. A negative draw counts by its size, as in DLIO."""
    if distribution.type == "normal" and not distribution.stdev:
        yield from repeat(distribution.mean)
    parameters = {
        "normal": (distribution.mean, distribution.stdev),
        "uniform": (distribution.min, distribution.max),
        "gamma": (distribution.shape, distribution.scale),
        "exponential": (distribution.scale,),
        "poisson": (distribution.lam,),
    }[distribution.type]
    draw = getattr(np.random.default_rng([abs(part) for part in seed]), distribution.type)
    while True:
        yield from np.abs(draw(*parameters, size=_DRAWS_AT_ONCE)).tolist()


def burn_cpu(seconds: float) -> None:
    """Use this much of the calling thread's CPU time."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        zlib.crc32(_BUSY_WORK)


class Sleeper:
    """Sleeps so that the total is right: what one sleep overshoots is taken off the next. It never spins."""

    def __init__(self) -> None:
        self._seconds_to_sleep = 0.0

    def sleep(self, seconds: float) -> None:
        self._seconds_to_sleep = max(self._seconds_to_sleep, -_MAX_OVERSHOOT_SECONDS) + seconds
        if self._seconds_to_sleep > 0:
            started = perf_counter()
            time.sleep(self._seconds_to_sleep)
            self._seconds_to_sleep -= perf_counter() - started


class Accelerator:
    """Takes exactly a step's time. A sleep ends about 0.1 ms late, so it wakes early and spins for the rest."""

    def __init__(self, busy_cores: float = 0) -> None:
        self._busy_cores = busy_cores
        self._threads = math.ceil(busy_cores)
        self._pool = ThreadPoolExecutor(self._threads - 1) if busy_cores > 1 else None
        self._spin_seconds = _MAX_SPIN_SECONDS / 3
        self._overshoot_seconds = 0.0

    def compute(self, started: float, seconds: float) -> float:
        """Wait until `seconds` after `started`, and return the time then. Both times are those of `perf_counter`."""
        if self._busy_cores:
            # A host that is short of cores slows this part down, as it would slow a real step.
            thread_seconds = seconds * self._busy_cores / self._threads
            other_threads = self._pool.map(burn_cpu, [thread_seconds] * (self._threads - 1)) if self._pool else ()
            burn_cpu(thread_seconds)
            list(other_threads)
            started, seconds = perf_counter(), seconds - thread_seconds
        # A real device is not slowed when the host's thread has to wait for a core, so later steps make up for that.
        shortening = min(self._overshoot_seconds, seconds * _MAX_SHORTENING)
        end = started + seconds - shortening
        if (sleep_seconds := end - perf_counter() - self._spin_seconds) > 0:
            time.sleep(sleep_seconds)
            # The spin settles at the length where one sleep in five ends too late.
            adjustment = _SPIN_ADJUSTMENT_SECONDS * (4 if perf_counter() > end else -1)
            self._spin_seconds = min(max(self._spin_seconds + adjustment, 0), _MAX_SPIN_SECONDS)
        while (now := perf_counter()) < end:
            pass
        self._overshoot_seconds = min(self._overshoot_seconds - shortening + now - end, _MAX_OVERSHOOT_SECONDS)
        return now
