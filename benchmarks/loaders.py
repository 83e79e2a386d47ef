"""Factories with planted costs, for gate.py, tune.py and memory.py. Each imports only what it needs."""

import hashlib
import random
import time
import zlib

BYTES = random.Random(0).randbytes(60_000)
MB = 1_000_000


def decode(units):
    total = 0
    for number in range(int(400 * units)):
        total += number * number


def augment(units):
    total = 0
    for number in range(int(400 * units)):
        total += number * number


def compress(units):
    zlib.compress(BYTES[: int(600 * units)])


def digest(units):
    for _ in range(int(units)):
        hashlib.md5(BYTES[:8000]).digest()


def fetch(units):
    time.sleep(units / 25_000)


def wait_for_lock(units):
    time.sleep(units / 25_000)


# Each pipeline is a larger stage and then a smaller one, which is the one that is slowed.
PIPELINES = {"python": (decode, augment), "native": (compress, digest), "latency": (fetch, wait_for_lock)}


def staged(pipeline, second=40, side=None):
    """Yield batches for ever. `side` only tells the configurations apart."""
    larger, smaller = PIPELINES[pipeline]
    while True:
        larger(60)
        smaller(second)
        yield [0] * 8


class Staged:
    def __init__(self, second):
        self.second = second

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        decode(60)
        augment(self.second)
        return index


def in_workers(second=40, side=None):
    from torch.utils.data import DataLoader

    return DataLoader(Staged(second), batch_size=8, num_workers=2)
