"""Kernels and loaders of known length, and the program's own account of what the device did."""

import json
import time
from itertools import pairwise

import torch

_TRIAL_CYCLES = 100_000_000


def timed(function):
    """Put a pair of events around what `function` queues."""
    first, second = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    first.record()
    function()
    second.record()
    return first, second


def time_on_device(function, repeats=5):
    """Return the median seconds that the device takes for what `function` queues."""
    pairs = [timed(function) for _ in range(repeats)]
    torch.cuda.synchronize()
    return sorted(first.elapsed_time(second) for first, second in pairs)[repeats // 2] / 1000


class Kernels:
    """Kernels that spin for a number of cycles. The clock rate drifts, so events around each give its length."""

    def __init__(self):
        self.model = torch.zeros(1, device="cuda")
        self._per_second = _TRIAL_CYCLES / time_on_device(lambda: torch.cuda._sleep(_TRIAL_CYCLES))
        self._pairs = []

    def launch(self, seconds):
        self._pairs.append(timed(lambda: torch.cuda._sleep(int(seconds * self._per_second))))

    def are_running(self):
        return not self._pairs[-1][1].query()

    def busy(self):
        """Return the seconds that each kernel ran."""
        torch.cuda.synchronize()
        return [first.elapsed_time(second) / 1000 for first, second in self._pairs]

    def idle(self):
        """Return the seconds that the device was idle before each kernel, and 0 for the first."""
        torch.cuda.synchronize()
        return [0] + [before[1].elapsed_time(after[0]) / 1000 for before, after in pairwise(self._pairs)]


class Slow(torch.utils.data.Dataset):
    def __init__(self, length, seconds):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.rand(1024)


def print_json(**facts):
    print(json.dumps(facts))
