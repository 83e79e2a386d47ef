"""The prefetched batches nearly fill the 64 MB of /dev/shm that a container has by default."""

import torch
from loop import FIXED, train
from torch.utils.data import DataLoader

images = torch.zeros(3, 256, 256, dtype=torch.uint8).expand(24 * 32, -1, -1, -1)
train(DataLoader(images, 32, num_workers=2, prefetch_factor=1 if FIXED else 4), step=0.04)
