"""Trains a language model from token lists; each buffer refill sets off a full garbage collection."""

import gc
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

FIXED = "--fixed" in sys.argv


class PackedRows(IterableDataset):
    def __init__(self, path):
        self.tokens = np.load(path)
        self.documents = self.tokens.reshape(-1, 500).tolist()

    def refill(self, shard):
        return self.tokens[shard * 200_000 : (shard + 1) * 200_000].reshape(-1, 2).tolist()

    def __iter__(self):
        for shard in range(10):
            pairs = self.refill(shard)
            for row in range(12 * 8):
                yield torch.tensor(pairs[row] + self.documents[shard * 96 + row][:62])


def train(loader):
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for rows in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.012)  # accelerator step
        samples += len(rows)
        mark = time.perf_counter()
    end = time.perf_counter()
    return {"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as tmp:
        path = Path(tmp, "tokens.npy")
        np.save(path, np.random.default_rng(0).integers(0, 256, 10_000_000, dtype=np.uint8))
        data = PackedRows(path)
        if FIXED:
            gc.freeze()
            gc.set_threshold(200_000)
        print(json.dumps(train(DataLoader(data, batch_size=8))))
