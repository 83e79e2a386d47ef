"""The first epoch reads from the disk, and the later ones from the page cache. Fixed, each epoch is measured cold."""

import os
import tempfile

import numpy as np
from loop import FIXED, train
from torch.utils.data import DataLoader, Dataset, RandomSampler

RECORDS, SIZE = 8192, 4096


class Records(Dataset):
    def __init__(self, file):
        self.file, self.cached = file, True

    def __len__(self):
        return RECORDS

    def __getitem__(self, index):
        return np.frombuffer(bytearray(os.pread(self.file, SIZE, index * SIZE)), np.uint8)


class Evicting(RandomSampler):
    def __iter__(self):
        if FIXED or self.data_source.cached:
            os.posix_fadvise(self.data_source.file, 0, 0, os.POSIX_FADV_DONTNEED)
            self.data_source.cached = False
        return super().__iter__()


with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:
    file.write(np.random.default_rng(0).bytes(RECORDS * SIZE))
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
    records = Records(file.fileno())
    train(DataLoader(records, 256, sampler=Evicting(records)), step=0.002, epochs=3)
