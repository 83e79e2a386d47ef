"""The loop keeps each step's activations."""

import torch
from loop import FIXED, train
from torch.utils.data import DataLoader

history = []


def remember(batch):
    activations = torch.full((500_000,), batch[0, 0])
    history.append(activations.mean().item() if FIXED else activations)


torch.set_num_threads(1)
train(DataLoader(torch.rand(60 * 8, 8), 8, num_workers=1), step=0.03, after_step=remember)
