"""Trains on two ranks under torchrun; fault: rank 1 gets all the large scans and rank 0 waits for it."""

import json
import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

FIXED = "--fixed" in sys.argv
SCANS = 1024


class Scans(torch.utils.data.Dataset):
    def __init__(self):
        self.page = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), np.uint8))

    def load_scan(self, index):
        side = 64 if index < SCANS // 2 else 768  # the collection is ordered by size
        left, top = index % 32 * 8, index // 32 * 8
        return self.page.crop((left, top, left + side, top + side)).resize((48, 48), Image.LANCZOS)

    def __getitem__(self, index):
        return torch.from_numpy(np.array(self.load_scan(index))), index % 10


def main():
    torch.manual_seed(0)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    mine = np.arange(rank, SCANS, world) if FIXED else np.array_split(np.arange(SCANS), world)[rank]
    loader = torch.utils.data.DataLoader(torch.utils.data.Subset(Scans(), mine.tolist()), batch_size=16, shuffle=True)
    gradients = torch.zeros(1024)
    dist.barrier()

    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for _scans, labels in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.012)  # the accelerator step
        dist.all_reduce(gradients)
        samples += len(labels) * world  # counted over all ranks
        mark = time.perf_counter()
    end = time.perf_counter()
    waits = [None] * world
    dist.all_gather_object(waits, wait + end - mark)
    if rank == 0:
        print(
            json.dumps(
                {"samples": samples, "seconds": end - start, "wait_seconds": waits[0], "wait_seconds_by_rank": waits}
            )
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
