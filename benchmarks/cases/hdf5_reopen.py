"""Trains on detector events in one HDF5 file; fault: the file is opened again for each item."""

import json
import sys
import tempfile
import time

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
EVENTS = 7680


class Events(Dataset):
    def __init__(self, path):
        self.path, self.columns = path, None

    def __len__(self):
        return EVENTS

    def __getitem__(self, index):
        return self.read_event(index)

    def read_event(self, index):
        if FIXED:  # opened once in each worker
            if self.columns is None:
                file = h5py.File(self.path, "r")
                self.columns = file["camera/charge"], file["truth/energy"]
            return self.columns[0][index], self.columns[1][index]
        with h5py.File(self.path, "r") as file:
            return file["camera/charge"][index], file["truth/energy"][index]


def main(folder):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    with h5py.File(f"{folder}/events.h5", "w") as file:
        file["camera/charge"] = rng.random((EVENTS, 1024), np.float32)
        file["truth/energy"] = rng.random(EVENTS, np.float32)
    loader = DataLoader(Events(f"{folder}/events.h5"), batch_size=128, shuffle=True, num_workers=2)

    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for _charge, energy in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.012)  # the accelerator step
        samples += len(energy)
        mark = time.perf_counter()
    end = time.perf_counter()
    print(json.dumps({"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
