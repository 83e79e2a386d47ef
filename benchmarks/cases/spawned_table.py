"""A table in memory is pickled to each spawned worker."""

import tempfile

import numpy as np
from loop import FIXED, train
from torch.utils.data import DataLoader, Dataset


class Table(Dataset):
    def __init__(self, path):
        self.path, self.rows = path, None if FIXED else np.load(path)

    def __len__(self):
        return 320

    def __getitem__(self, index):
        if self.rows is None:
            self.rows = np.load(self.path, mmap_mode="r")
        return np.array(self.rows[index])


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, np.arange(15_000_000, dtype=np.float32).reshape(-1, 100))
        train(DataLoader(Table(file.name), 16, num_workers=2, multiprocessing_context="spawn"), step=0.03)
