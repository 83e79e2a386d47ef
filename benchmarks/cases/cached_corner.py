"""A short run reads only the cached start of a file that is larger than memory. Fixed, the file fits."""

import os
import tempfile

import numpy as np
from loop import FIXED, train
from torch.utils.data import DataLoader, IterableDataset

SIZE = 65_536


class Corpus(IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        with open(self.path, "rb") as file:
            for _ in range(30 * 16):
                yield np.sort(np.frombuffer(file.read(SIZE), np.int32))


with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:
    file.write(np.random.default_rng(0).bytes(30 * 16 * SIZE))
    if not FIXED:  # the rest is a hole, and takes no room
        file.truncate(2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    file.flush()
    train(DataLoader(Corpus(file.name), 16, num_workers=1), step=0.04)
