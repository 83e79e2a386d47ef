"""Each worker keeps every decoded sample."""

import functools

import numpy as np
from loop import FIXED, train
from torch.utils.data import DataLoader, Dataset


@functools.lru_cache(maxsize=8 if FIXED else None)
def decode(index):
    return np.full(100_000, index, np.float32)


class Scans(Dataset):
    def __len__(self):
        return 70 * 8

    def __getitem__(self, index):
        return decode(index)[:64]


train(DataLoader(Scans(), 8, num_workers=2), step=0.03)
