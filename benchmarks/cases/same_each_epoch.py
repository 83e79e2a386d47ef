"""NumPy is seeded with the worker's number, so each epoch has the same noise."""

import numpy as np
from loop import FIXED, train
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __len__(self):
        return 12 * 8

    def __getitem__(self, index):
        return index + np.random.normal(size=8)


train(DataLoader(Noisy(), 8, num_workers=2, worker_init_fn=None if FIXED else np.random.seed), step=0.04, epochs=2)
