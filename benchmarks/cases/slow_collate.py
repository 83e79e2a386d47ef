"""Trains on padded sequences; the collate function builds its tensor from a list of arrays, element by element."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


class Sequences(Dataset):
    def __init__(self, path):
        self.tokens = np.load(path)

    def __len__(self):
        return 32 * 90

    def __getitem__(self, i):
        return self.tokens[i : i + 13_000 + i % 384]


def pad_batch(sequences):
    width = max(len(sequence) for sequence in sequences)
    rows = [np.pad(sequence, (0, width - len(sequence))) for sequence in sequences]
    return torch.from_numpy(np.stack(rows)) if FIXED else torch.tensor(rows)


def train(loader):
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for tokens in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.01)  # accelerator step
        samples += len(tokens)
        mark = time.perf_counter()
    end = time.perf_counter()
    return {"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as tmp:
        path = Path(tmp, "tokens.npy")
        np.save(path, np.random.default_rng(0).integers(1, 30_000, 40_000, dtype=np.int16))
        loader = DataLoader(Sequences(path), batch_size=32, shuffle=True, num_workers=2, collate_fn=pad_batch)
        print(json.dumps(train(loader)))
