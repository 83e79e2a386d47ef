"""Trains on dict batches of varying size with gradient accumulation; no fault, and --fixed changes nothing."""

import json
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

ROWS, ACCUMULATE = 2400, 4


class Readings(Dataset):
    def __init__(self):
        self.features = torch.randn(ROWS, 64)
        self.labels = (torch.rand(ROWS) < 0.1).long()  # a rare class: most labels are 0

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        noisy = self.features[index] + 0.01 * torch.randn(64)
        return {"features": noisy, "label": self.labels[index]}


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    cuts = rng.integers(32, 113, ROWS).cumsum()
    batches = [part.tolist() for part in np.split(rng.permutation(ROWS), cuts[cuts < ROWS])]
    loader = DataLoader(Readings(), batch_sampler=batches, num_workers=2, persistent_workers=True)
    model = torch.nn.Linear(64, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for step, batch in enumerate(loader, 1):
        wait += time.perf_counter() - mark
        loss = torch.nn.functional.cross_entropy(model(batch["features"]), batch["label"])
        (loss / ACCUMULATE).backward()
        time.sleep(0.0012 * len(batch["label"]))  # the accelerator step
        if step % ACCUMULATE == 0 or step == len(loader):
            optimizer.step()
            optimizer.zero_grad()
        samples += len(batch["label"])
        mark = time.perf_counter()
    end = time.perf_counter()
    print(json.dumps({"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}))


if __name__ == "__main__":
    main()
