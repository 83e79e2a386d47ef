"""Trains with a long validation pass and a checkpoint after each epoch; there is no fault."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __init__(self, path, count):
        self.rows = np.load(path)[:count]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        row = self.rows[i]
        return torch.from_numpy((row - row.mean()) / row.std())


def validate(loader):
    for _ in loader:
        time.sleep(0.025)  # accelerator forward pass


def save_checkpoint(weights, path):
    time.sleep(0.3)  # copy from the accelerator
    torch.save(weights, path)


if __name__ == "__main__":
    torch.manual_seed(0)
    weights = torch.randn(1000, 1000)
    with tempfile.TemporaryDirectory() as tmp:
        path = Path(tmp, "rows.npy")
        np.save(path, np.random.default_rng(0).random((960, 512), dtype=np.float32))
        options = {"batch_size": 32, "num_workers": 2, "persistent_workers": True}
        training = DataLoader(Rows(path, 960), shuffle=True, **options)
        validation = DataLoader(Rows(path, 768), **options)
        samples, wait, start = 0, 0.0, time.perf_counter()
        for epoch in range(2):
            mark = time.perf_counter()
            for rows in training:
                wait += time.perf_counter() - mark
                time.sleep(0.03)  # accelerator step
                samples += len(rows)
                mark = time.perf_counter()
            wait += time.perf_counter() - mark
            validate(validation)
            save_checkpoint(weights, Path(tmp, f"epoch{epoch}.pt"))
        print(json.dumps({"samples": samples, "seconds": time.perf_counter() - start, "wait_seconds": wait}))
