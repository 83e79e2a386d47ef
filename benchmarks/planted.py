"""A pipeline of stages whose kinds and lengths are given on the command line, timed by its own clock.

Example: planted.py python=4 native=2 sleep=4 --workers 2. The last line of output has each stage's true share.
"""

import argparse
import ctypes
import json
import multiprocessing
import signal
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch

with_gil = ctypes.PyDLL(None)


def python(amount):
    total = 0
    for number in range(amount):
        total += number % 7
    return total


def calls(amount):
    for number in range(amount):
        abs(min(number, 3))


def native(amount):
    """Make one long call that holds the GIL."""
    return sum(range(amount))


def operator(amount):
    """Hold the GIL in an operator of the last expression, where Python runs no signal handler."""
    return -1.5 in range(amount)


def released(amount):
    """Do native work without the GIL."""
    return zlib.crc32(memoryview(NOISE)[: min(amount, len(NOISE))], zlib.adler32(memoryview(NOISE)[:amount]))


def sleep(microseconds):
    time.sleep(microseconds / 1e6)


def nap(microseconds):
    time.sleep(microseconds / 1e6)


def stuck(microseconds):
    """Block with the GIL held, as on a page fault in a mapped file."""
    with_gil.usleep(microseconds)


NOISE = bytes(100_000_000)
WORKING = {function.__name__: function for function in (python, calls, native, operator, released)}
BLOCKING = {function.__name__: function for function in (sleep, nap, stuck)}


def amount_for(name, milliseconds):
    """Return the argument with which a stage takes this long."""
    if name in BLOCKING:
        return round(milliseconds * 1000)
    trial = 2_000_000 if name == "released" else 20_000
    times = []
    for _ in range(5):
        start = time.perf_counter()
        WORKING[name](trial)
        times.append(time.perf_counter() - start)
    return round(trial * milliseconds / 1000 / min(times))


class Planted(torch.utils.data.Dataset):
    def __init__(self, amounts, length, threads):
        self.stages = [({**WORKING, **BLOCKING}[name], amount) for name, amount in amounts.items()]
        self.length, self.threads, self.pool = length, threads, None
        self.seconds = multiprocessing.get_context("spawn").Array("d", len(amounts))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        times = [time.perf_counter()]
        for function, amount in self.stages:
            function(amount)
            times.append(time.perf_counter())
        with self.seconds.get_lock():
            for stage in range(len(self.stages)):
                self.seconds[stage] += times[stage + 1] - times[stage]
        return index

    def __getitems__(self, indices):
        if not self.threads:
            return [self[index] for index in indices]
        self.pool = self.pool or ThreadPoolExecutor(self.threads)
        return list(self.pool.map(self.__getitem__, indices))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("stages", nargs="+", metavar="KIND=MILLISECONDS")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--context")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--take-signal", action="store_true", help="handle SIGURG, so that unstall has no timer")
    options = parser.parse_args()
    if options.take_signal:
        signal.signal(signal.SIGURG, print)
    lengths = {name: float(ms) for name, _, ms in (stage.partition("=") for stage in options.stages)}
    item_ms = sum(lengths.values())
    length = round(options.seconds * 1000 / item_ms) * max(options.workers, 1)
    dataset = Planted({name: amount_for(name, ms) for name, ms in lengths.items()}, length, options.threads)
    loader = torch.utils.data.DataLoader(
        dataset, max(round(64 / item_ms), 1), num_workers=options.workers, multiprocessing_context=options.context
    )
    for _ in loader:
        time.sleep(0.005)
    print(
        json.dumps(
            {name: seconds / sum(dataset.seconds) for name, seconds in zip(lengths, dataset.seconds, strict=True)}
        )
    )


if __name__ == "__main__":
    main()
