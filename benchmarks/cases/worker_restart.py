"""Fine-tunes for many short epochs; every epoch starts new workers, which reload the vocabulary."""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

FIXED = "--fixed" in sys.argv


class Sentences(Dataset):
    def __init__(self, vocabulary_path):
        self.vocabulary_path, self.vocabulary = vocabulary_path, None

    def __len__(self):
        return 320

    def __getitem__(self, i):
        return torch.tensor([self.vocabulary[f"word{i * 31 + k}"] for k in range(32)])


def load_vocabulary(worker_id):
    data = get_worker_info().dataset
    with open(data.vocabulary_path) as lines:
        data.vocabulary = {line.strip().lower(): i for i, line in enumerate(lines)}


def train(loader, epochs):
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for _ in range(epochs):
        for tokens in loader:
            wait += time.perf_counter() - mark
            time.sleep(0.015)  # accelerator step
            samples += len(tokens)
            mark = time.perf_counter()
    end = time.perf_counter()
    return {"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as tmp:
        path = Path(tmp, "vocabulary.txt")
        path.write_text("".join(f"Word{i}\n" for i in range(250_000)))
        loader = DataLoader(
            Sentences(path),
            batch_size=32,
            shuffle=True,
            num_workers=2,
            worker_init_fn=load_vocabulary,
            persistent_workers=FIXED,
        )
        print(json.dumps(train(loader, epochs=8)))
