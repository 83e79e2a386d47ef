"""Odd batches from a function, a generator and an iterator of the script's own."""

import random
import sys

import observing
import odd


def get_batch(make):
    return make(4)


def batches(make):
    for _ in range(8):
        yield make(4)


class Shards:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return map(self.make, [4] * 8)


observing.merge_output()
for seed in range(*map(int, sys.argv[1:])):
    observing.seed_all(seed)
    make = odd.changing_batches(random.Random(seed))
    seen = [type(batch).__name__ for batch in (*(get_batch(make) for _ in range(8)), *batches(make), *Shards(make))]
    observing.say(seed, observing.digest(seen), sorted(odd.calls.items()))
    observing.random_state()
    odd.calls.clear()
