"""There are as many shards as workers, but one holds most of the data."""

import time

import torch
from loop import FIXED, train
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

SIZES = (80, 80, 80, 80) if FIXED else (248, 24, 24, 24)


class Shards(IterableDataset):
    def __iter__(self):
        for _ in range(SIZES[get_worker_info().id]):
            time.sleep(0.006)
            yield torch.rand(8)


train(DataLoader(Shards(), 8, num_workers=4))
