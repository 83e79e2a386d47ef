"""Both workers yield the whole stream, but augment it differently, so that only the file names are alike."""

import torch
from loop import FIXED, train
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for number in range(256)[worker.id :: worker.num_workers] if FIXED else range(256):
            yield torch.rand(3, 8, 8), f"photos/{number}.jpg"


train(DataLoader(Stream(), 16, num_workers=2), step=0.03, count=lambda batch: len(batch[1]))
