"""Each of three workers yields the whole stream, in an order of its own."""

import torch
from loop import FIXED, train
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Stream(IterableDataset):
    def __init__(self):
        self.images = torch.rand(768, 3, 8, 8)

    def __iter__(self):
        worker = get_worker_info()
        mine = self.images[worker.id :: worker.num_workers] if FIXED else self.images
        for index in torch.randperm(len(mine)):
            yield {"image": mine[index], "label": 0}


train(DataLoader(Stream(), 64, num_workers=3), step=0.03, count=lambda batch: len(batch["label"]))
