"""Two ranks train on all of the data, because there is no DistributedSampler."""

import os

import torch
import torch.distributed as dist
from loop import FIXED, train
from torch.utils.data import DataLoader, DistributedSampler

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = torch.rand(2048, 8)
torch.manual_seed(dist.get_rank())
loader = DataLoader(rows, 64, shuffle=not FIXED, sampler=DistributedSampler(rows) if FIXED else None)
train(loader, step=0.03, count=lambda batch: 2 * len(batch), after_step=dist.all_reduce, prints=dist.get_rank() == 0)
dist.destroy_process_group()
