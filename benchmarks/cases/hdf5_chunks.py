"""Trains on shuffled rows of a count matrix; fault: each row read inflates a whole large HDF5 chunk."""

import json
import sys
import tempfile
import time

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
CELLS, GENES = 1600, 4096


class Cells(Dataset):
    def __init__(self, path):
        self.path, self.counts = path, None

    def __len__(self):
        return CELLS

    def __getitem__(self, index):
        if self.counts is None:  # opened once in each worker
            self.counts = h5py.File(self.path, "r")["counts"]
        return torch.from_numpy(self.read_row(index)).log1p(), index % 12

    def read_row(self, index):
        return self.counts[index]


def main(folder):
    torch.manual_seed(0)
    counts = np.random.default_rng(0).integers(0, 8, (CELLS, GENES), np.uint8).astype(np.float32)
    with h5py.File(f"{folder}/cells.h5", "w") as file:
        chunks = (1 if FIXED else 64, GENES)
        file.create_dataset("counts", data=counts, chunks=chunks, compression="gzip", compression_opts=1)
    loader = DataLoader(Cells(f"{folder}/cells.h5"), batch_size=32, shuffle=True, num_workers=2)

    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for _expression, labels in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.012)  # the accelerator step
        samples += len(labels)
        mark = time.perf_counter()
    end = time.perf_counter()
    print(json.dumps({"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
