"""Trains on a stream of JSON lines; fault: the stream is not sharded, so every worker yields all of it."""

import json
import sys
import tempfile
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

FIXED = "--fixed" in sys.argv


class Records(IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        worker = get_worker_info()
        with open(self.path) as lines:
            for number, line in enumerate(lines):
                if FIXED and worker and number % worker.num_workers != worker.id:
                    continue
                record = json.loads(line)
                yield torch.tensor(record["features"]), record["label"]


def main(folder):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    with open(f"{folder}/train.jsonl", "w") as file:
        for _ in range(2048):
            print(json.dumps({"features": rng.random(32).tolist(), "label": int(rng.integers(5))}), file=file)
    loader = DataLoader(Records(f"{folder}/train.jsonl"), batch_size=128, num_workers=2)

    samples, wait, seen = 0, 0.0, set()
    start = mark = time.perf_counter()
    for features, labels in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.12)  # the accelerator step
        samples += len(labels)
        seen.update(row.tobytes() for row in features.numpy())
        mark = time.perf_counter()
    end = time.perf_counter()
    print(
        json.dumps(
            {"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark, "unique_samples": len(seen)}
        )
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
