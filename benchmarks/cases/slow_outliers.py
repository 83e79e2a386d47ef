"""Trains on tiered storage; a few cold records take very long and hold up the batches queued behind them."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
COLD = {150, 530, 940, 1310, 1700, 2050}


def fetch_record(path, i):
    if i in COLD:
        time.sleep(0.45)  # latency of the cold storage tier
    return np.fromfile(path, np.float32, count=256, offset=i * 1024)


class Records(Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return self.path.stat().st_size // 1024

    def __getitem__(self, i):
        return torch.from_numpy(fetch_record(self.path, i))


def train(loader):
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for records in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.012)  # accelerator step
        samples += len(records)
        mark = time.perf_counter()
    end = time.perf_counter()
    return {"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as tmp:
        path = Path(tmp, "records.bin")
        np.random.default_rng(0).random((16 * 160, 256), dtype=np.float32).tofile(path)
        print(json.dumps(train(DataLoader(Records(path), batch_size=16, num_workers=4, in_order=not FIXED))))
