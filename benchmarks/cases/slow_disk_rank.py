"""One rank's storage is slow. The model is under DistributedDataParallel, and accumulates gradients."""

import contextlib
import itertools
import os
import time

import torch
import torch.distributed as dist
from loop import FIXED, train
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __len__(self):
        return 40 * 4

    def __getitem__(self, index):
        time.sleep(0.008 if os.environ["RANK"] == "1" and not FIXED else 0.001)
        return torch.rand(8)


def learn(batch):
    with model.no_sync() if next(steps) % 4 else contextlib.nullcontext():
        model(batch).sum().backward()


os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model, steps = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1)), itertools.count(1)
loader = DataLoader(Rows(), 4, num_workers=1)
train(loader, count=lambda batch: 2 * len(batch), after_step=learn, prints=dist.get_rank() == 0)
dist.destroy_process_group()
