"""Spend the times that a workload names: asleep, or on a core."""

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

_DRAWS = 1024
_BUSYWORK = bytes(16 << 10)  # enough for zlib to give up the GIL
_MAX_SPIN_SECONDS, _SPIN_STEP_SECONDS = 0.000_3, 0.000_001
_REPAID_SHARE, _MAX_DEBT_SECONDS = 0.1, 0.02


def draws(time: Time, *seed: int) -> Iterator[float]:
    """Without end."""
    if time.type == "normal" and not time.stdev:
        yield from repeat(time.mean)
    parameters = {
        "normal": (time.mean, time.stdev),
        "uniform": (time.min, time.max),
        "gamma": (time.shape, time.scale),
        "exponential": (time.scale,),
        "poisson": (time.lam,),
    }[time.type]
    draw = getattr(np.random.default_rng([abs(part) for part in seed]), time.type)
    while True:
        yield from np.abs(draw(*parameters, size=_DRAWS)).tolist()


def burn(seconds: float) -> None:
    """Use so much of this thread's CPU time."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        zlib.crc32(_BUSYWORK)


class Sleeper:
    """Sleeps whose sum is right: what one overshoots is taken off the next. It never spins."""

    def __init__(self) -> None:
        self._owed = 0.0

    def sleep(self, seconds: float) -> None:
        """Or not at all, if the last ones overshot by more."""
        self._owed = max(self._owed, -_MAX_DEBT_SECONDS) + seconds
        if self._owed > 0:
            began = perf_counter()
            time.sleep(self._owed)
            self._owed -= perf_counter() - began


class Accelerator:
    """Takes a step's time exactly. A sleep ends about 0.1 ms late, so it wakes early and spins for the rest."""

    def __init__(self, cores: float = 0) -> None:
        self._cores = cores
        self._threads = math.ceil(cores)
        self._pool = ThreadPoolExecutor(self._threads - 1) if cores > 1 else None
        self._early = _MAX_SPIN_SECONDS / 3
        self._debt = 0.0

    def compute(self, began: float, seconds: float) -> float:
        """Return once the seconds since `began` are over, with the time of `perf_counter` then."""
        if self._cores:
            # A host that is short of cores slows this part down, as it would the real one.
            shares = [seconds * self._cores / self._threads] * self._threads
            others = self._pool.map(burn, shares[1:]) if self._pool else ()
            burn(shares[0])
            list(others)
            began, seconds = perf_counter(), seconds - shares[0]
        # A device is not slowed when the host's thread is kept from its core, so later steps make up for that.
        repaid = min(self._debt, seconds * _REPAID_SHARE)
        end = began + seconds - repaid
        if (nap := end - perf_counter() - self._early) > 0:
            time.sleep(nap)
            # It settles where one sleep in five ends too late.
            step = _SPIN_STEP_SECONDS * (4 if perf_counter() > end else -1)
            self._early = min(max(self._early + step, 0), _MAX_SPIN_SECONDS)
        while (now := perf_counter()) < end:
            pass
        self._debt = min(self._debt - repaid + now - end, _MAX_DEBT_SECONDS)
        return now
