"""Odd datasets and batches through a DataLoader."""

import random

import observing
import odd
import torch
from torch.utils.data import DataLoader


class NoticingMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        odd.notice("mode")
        return function(*args, **(kwargs or {}))


def epochs(seed):
    chance = random.Random(seed)
    make, (dataset, can_shuffle) = odd.changing_batches(chance), odd.dataset(chance)
    workers, samples = int(seed % 16 == 0), []

    def collate(items):
        samples.append(items)
        batch = make(4)
        # An odd batch cannot be pickled, so a worker tells what it has seen.
        return (items, sorted(odd.calls.items()), random.random()) if workers else batch

    loader = DataLoader(
        dataset,
        chance.choice([4, 4, None]),
        shuffle=can_shuffle and chance.random() < 0.5,
        collate_fn=collate,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    return [batch if workers else type(batch).__name__ for _ in range(2) for batch in loader], samples


def show_epochs(seeds):
    torch.set_num_threads(1)
    for seed in seeds:
        observing.seed_all(seed)
        with observing.failing(seed, trace=False), NoticingMode() if seed % 5 == 0 else torch.enable_grad():
            observing.say(seed, observing.digest(epochs(seed)))
        observing.say(sorted(odd.calls.items()))
        observing.random_state()
        odd.calls.clear()
