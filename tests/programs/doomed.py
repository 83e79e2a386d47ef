"""Trains for ever with two workers, and logs the time of each batch and the ids of its processes."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.002)
        return np.zeros(50_000)


if __name__ == "__main__":
    # Batches of arrays travel through the pipe itself, so a worker that is left alone blocks on it.
    for step, _ in enumerate(torch.utils.data.DataLoader(Rows(), 4, num_workers=2, collate_fn=np.stack)):
        print(time.time(), flush=True)
        if step == 100:
            Path("pids.tmp").write_text(
                " ".join(map(str, [os.getpid(), *(w.pid for w in multiprocessing.active_children())]))
            )
            Path("pids.tmp").rename("pids")
            if "--raise" in sys.argv:
                raise ValueError("the loss is NaN")
        time.sleep(0.015)
