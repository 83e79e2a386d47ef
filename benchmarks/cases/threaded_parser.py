"""A pool of threads parses in Python, so they only take turns."""

from concurrent.futures import ThreadPoolExecutor

import torch
from loop import FIXED, train
from torch.utils.data import DataLoader, Dataset


def parse(index):
    total = 0
    for number in range(120_000):
        total += number % 7
    return torch.tensor([index, total])


class Documents(Dataset):
    def __len__(self):
        return 30 * 8

    def __getitems__(self, indices):
        if FIXED:
            return list(map(parse, indices))
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(parse, indices))


train(DataLoader(Documents(), 8, num_workers=2 if FIXED else 0))
