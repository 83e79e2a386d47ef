"""Trains a policy on camera clips; frames cross from the workers as float32 instead of uint8."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


class Clips(Dataset):
    def __init__(self, path):
        self.frames = torch.from_numpy(np.load(path))

    def __len__(self):
        return 16 * 70

    def __getitem__(self, i):
        first = i % (len(self.frames) - 4)
        clip = self.frames[first : first + 4]
        return clip if FIXED else clip.float()  # uint8 clips are cast on the accelerator


def train(loader):
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for clips in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.014)  # accelerator step
        samples += len(clips)
        mark = time.perf_counter()
    end = time.perf_counter()
    return {"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as tmp:
        path = Path(tmp, "frames.npy")
        np.save(path, np.random.default_rng(0).integers(0, 256, (64, 3, 256, 256), dtype=np.uint8))
        print(json.dumps(train(DataLoader(Clips(path), batch_size=16, shuffle=True, num_workers=2))))
