"""A whole volume is read for each slice of it."""

import tempfile

import numpy as np
from loop import FIXED, train
from torch.utils.data import DataLoader, Dataset


class Slices(Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 40 * 16

    def load_slice(self, volume, depth):
        return np.array(np.load(f"{self.folder}/{volume}.npy", mmap_mode="r" if FIXED else None)[depth])

    def __getitem__(self, index):
        return self.load_slice(index % 20, index // 20)


with tempfile.TemporaryDirectory() as folder:
    for volume in range(20):
        np.save(f"{folder}/{volume}.npy", np.full((512, 64, 64), volume, np.float32))
    train(DataLoader(Slices(folder), 16, num_workers=1))
