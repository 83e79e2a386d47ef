"""Trains an image classifier whose workers keep up with the accelerator; there is no fault."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset


def load_image(path):
    with Image.open(path) as image:
        return torch.from_numpy(np.array(image.convert("RGB").resize((96, 96), Image.BILINEAR)))


class Photos(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        return load_image(self.paths[i])


def train(loader):
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for images in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.04)  # accelerator step
        samples += len(images)
        mark = time.perf_counter()
    end = time.perf_counter()
    return {"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}


if __name__ == "__main__":
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as tmp:
        paths = [Path(tmp, f"{i}.jpg") for i in range(16)]
        for path in paths:
            Image.fromarray(rng.integers(0, 256, (60, 80, 3), dtype=np.uint8)).resize((400, 300)).save(path)
        print(json.dumps(train(DataLoader(Photos(paths * 40), batch_size=8, shuffle=True, num_workers=2))))
