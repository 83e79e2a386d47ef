"""Nothing is wrong: streams draw from a small pool with replacement, most labels are alike, and epochs repeat."""

import torch
from loop import train
from torch.utils.data import DataLoader, IterableDataset


class Pool(IterableDataset):
    def __init__(self):
        self.rows = torch.rand(300, 16)

    def __iter__(self):
        for place, index in enumerate(torch.randint(len(self.rows), (12 * 64,))):
            yield self.rows[index], place % 2, place


train(DataLoader(Pool(), 64, num_workers=2), step=0.05, epochs=2, count=lambda batch: len(batch[0]))
