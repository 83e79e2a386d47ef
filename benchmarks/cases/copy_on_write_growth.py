"""Trains from a long file index; forked workers touch its Python objects and slowly copy it."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

FIXED = "--fixed" in sys.argv


class FileIndex(Dataset):
    def __init__(self, path):
        with open(path, "rb") as lines:
            self.names = np.fromfile(lines, "S112") if FIXED else list(lines)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, i):
        return int(self.names[i][-12:-5]) % 1000


def pss_mb():
    pids = [os.getpid()] + [child.pid for child in multiprocessing.active_children()]
    reports = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    return sum(int(text.split("Pss:")[1].split()[0]) for text in reports) / 1024


def train(loader):
    samples, wait, peak = 0, 0.0, 0.0
    start = mark = time.perf_counter()
    for step, labels in enumerate(loader):
        wait += time.perf_counter() - mark
        time.sleep(0.02)  # accelerator step
        samples += len(labels)
        if step % 35 == 34:
            peak = max(peak, pss_mb())
        mark = time.perf_counter()
    end = time.perf_counter()
    return {"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark, "peak_pss_mb": peak}


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as tmp:
        with open(Path(tmp, "index.txt"), "wb") as out:
            out.writelines(b"%b%07d.jpg\n" % (b"shard/abc/" * 10, i) for i in range(800_000))
        data = FileIndex(Path(tmp, "index.txt"))
        sampler = RandomSampler(data, replacement=True, num_samples=150 * 768)
        print(json.dumps(train(DataLoader(data, batch_size=768, sampler=sampler, num_workers=2))))
