"""Trains a detector; each batch leaves the worker as hundreds of tiny annotation tensors."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
FIELDS = ("boxes", "labels", "area", "crowd", "visible", "track", "weight")


class Detections(Dataset):
    def __init__(self, path):
        self.table = np.load(path)

    def __len__(self):
        return len(self.table)

    def __getitem__(self, i):
        rows = self.table[i, :, : 1 + i % 5]
        return torch.zeros(3, 16, 16), {name: torch.tensor(row) for name, row in zip(FIELDS, rows, strict=False)}


def collate_detections(items):
    images, targets = zip(*items, strict=False)
    if FIXED:
        packed = torch.stack([torch.cat([target[name] for target in targets]) for name in FIELDS])
        targets = packed, [len(target["boxes"]) for target in targets]
    return torch.stack(images), targets


def train(loader):
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for images, _targets in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.04)  # accelerator step
        samples += len(images)
        mark = time.perf_counter()
    end = time.perf_counter()
    return {"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as tmp:
        path = Path(tmp, "annotations.npy")
        np.save(path, np.random.default_rng(0).random((32 * 26, len(FIELDS), 5, 4), dtype=np.float32))
        loader = DataLoader(Detections(path), batch_size=32, shuffle=True, num_workers=2, collate_fn=collate_detections)
        print(json.dumps(train(loader)))
