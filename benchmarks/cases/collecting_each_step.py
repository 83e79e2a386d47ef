"""The loop calls gc.collect() every few steps."""

import gc
import itertools

import torch
from loop import FIXED, train
from torch.utils.data import DataLoader

steps = itertools.count()
if FIXED:
    gc.freeze()
train(DataLoader(torch.rand(50 * 8, 8), 8), step=0.02, after_step=lambda _: next(steps) % 8 or gc.collect())
