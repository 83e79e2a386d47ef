"""The loop keeps each step's activations."""

import torch
from loop import FIXED, train
from torch.utils.data import DataLoader

history = []
# One buffer for all steps: with a new one each time, glibc's heap can fragment and grow in the fixed form too.
activations = torch.zeros(500_000)


def remember(batch):
    activations.fill_(batch[0, 0])
    history.append(activations.mean().item() if FIXED else activations.clone())


torch.set_num_threads(1)
train(DataLoader(torch.rand(60 * 8, 8), 8, num_workers=1), step=0.03, after_step=remember)
