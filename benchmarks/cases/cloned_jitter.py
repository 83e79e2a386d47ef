"""A transform's own random.Random is cloned into each worker. No draw shows in the batch, and their number varies."""

import random

import torch
from loop import FIXED, train
from torch.utils.data import DataLoader, Dataset, get_worker_info


class Dropout:
    def __init__(self):
        self.chance = random.Random(7)

    def __call__(self, words):
        return [word for word in words if self.chance.random() > 0.1]


class Sentences(Dataset):
    def __init__(self):
        self.transforms = [sorted, Dropout()]

    def __len__(self):
        return 20 * 8

    def __getitem__(self, index):
        words = range(index, 10 + index + index % 13)
        for transform in self.transforms:
            words = transform(words)
        return torch.tensor(float(sum(words)))


def reseed(_):
    get_worker_info().dataset.transforms[1].chance.seed(get_worker_info().seed)


train(DataLoader(Sentences(), 8, num_workers=2, worker_init_fn=reseed if FIXED else None), step=0.03)
