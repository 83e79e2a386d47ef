"""Trains on compressed signals; start-up binds the process to one core and the workers inherit it."""

import json
import os
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
ALL_CORES = os.sched_getaffinity(0)


class Signals(Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 16 * 90

    def __getitem__(self, i):
        signal = np.frombuffer(zlib.decompress(self.path.read_bytes()), np.uint8)
        return torch.tensor(signal[i : i + 1024])


def init_runtime():
    os.sched_setaffinity(0, {min(ALL_CORES)})


def use_all_cores(worker_id):
    os.sched_setaffinity(0, ALL_CORES)


def train(loader):
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for signals in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.01)  # accelerator step
        samples += len(signals)
        mark = time.perf_counter()
    end = time.perf_counter()
    return {"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}


if __name__ == "__main__":
    torch.manual_seed(0)
    init_runtime()
    with tempfile.TemporaryDirectory() as tmp:
        path = Path(tmp, "signal.z")
        path.write_bytes(zlib.compress(np.random.default_rng(0).integers(0, 16, 400_000, dtype=np.uint8)))
        loader = DataLoader(
            Signals(path), batch_size=16, shuffle=True, num_workers=2, worker_init_fn=use_all_cores if FIXED else None
        )
        print(json.dumps(train(loader)))
