"""Persistent workers fill a large shuffle buffer before each epoch's first batch."""

import time

import torch
from loop import FIXED, train
from torch.utils.data import DataLoader, IterableDataset


def fill_buffer(size):
    time.sleep(size * 1e-4)
    return torch.rand(96, 8)


class Shuffled(IterableDataset):
    def __iter__(self):
        yield from fill_buffer(10 if FIXED else 3500)


train(DataLoader(Shuffled(), 16, num_workers=2, persistent_workers=True), step=0.03, epochs=4)
