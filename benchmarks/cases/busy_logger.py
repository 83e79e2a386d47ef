"""A thread that has nothing to do with the loader sums up metrics in Python, without rest."""

import threading
import time

import numpy as np
from loop import FIXED, train
from torch.utils.data import DataLoader, Dataset


def summarise_metrics():
    while True:
        sum(number * number for number in range(20_000))
        if FIXED:
            time.sleep(1)


class Sorted(Dataset):
    def __len__(self):
        return 40 * 8

    def __getitem__(self, index):
        return np.sort(np.random.random(20_000))[:8]


threading.Thread(target=summarise_metrics, daemon=True).start()
train(DataLoader(Sorted(), 8), step=0.02)
