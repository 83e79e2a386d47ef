"""Trains on an in-memory table; fault: every row is indexed and collated one by one."""

import json
import sys
import time

import torch
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
ROWS, BATCH, EPOCHS = 98_304, 2048, 2


class ShuffledBlocks:
    def __iter__(self):
        return iter(torch.randperm(ROWS).split(BATCH))


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    table = TensorDataset(torch.randn(ROWS, 16), torch.rand(ROWS), torch.randint(0, 2, (ROWS,)))

    samples, wait = 0, 0.0
    start = time.perf_counter()
    if FIXED:  # one index tensor per batch, so one lookup per column
        loader = DataLoader(table, batch_size=None, sampler=ShuffledBlocks())
    else:
        loader = DataLoader(table, batch_size=BATCH, shuffle=True)
    for _ in range(EPOCHS):
        mark = time.perf_counter()
        for _features, _weights, labels in loader:
            wait += time.perf_counter() - mark
            time.sleep(0.008)  # the accelerator step
            samples += len(labels)
            mark = time.perf_counter()
        wait += time.perf_counter() - mark
    seconds = time.perf_counter() - start
    print(json.dumps({"samples": samples, "seconds": seconds, "wait_seconds": wait}))


if __name__ == "__main__":
    main()
