"""Two busy workers in a control group that allows half a core. The fix is outside the program: a larger quota."""

import torch
from loop import spin, train
from torch.utils.data import DataLoader, Dataset


class Decoded(Dataset):
    def __len__(self):
        return 40 * 8

    def __getitem__(self, index):
        spin(0.003)
        return torch.full((8,), index)


train(DataLoader(Decoded(), 8, num_workers=2))
