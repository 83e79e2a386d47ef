"""Trains on filtered spectra; every worker runs its own BLAS thread pool as wide as the machine."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

if "--fixed" in sys.argv:
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


def apply_filters(spectrum, filters):
    for bank in filters:
        spectrum = bank @ spectrum
    return spectrum.mean(axis=1)


class Spectra(Dataset):
    def __init__(self, path):
        self.spectra = np.load(path)
        self.filters = self.spectra[:4] / 96

    def __len__(self):
        return 8 * 140

    def __getitem__(self, i):
        return torch.from_numpy(apply_filters(self.spectra[i % len(self.spectra)], self.filters))


def train(loader):
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for features in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.006)  # accelerator step
        samples += len(features)
        mark = time.perf_counter()
    end = time.perf_counter()
    return {"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as tmp:
        path = Path(tmp, "spectra.npy")
        np.save(path, np.random.default_rng(0).random((32, 192, 192), dtype=np.float32))
        print(json.dumps(train(DataLoader(Spectra(path), batch_size=8, shuffle=True, num_workers=2))))
