"""Each new worker builds an index on its first item."""

import torch
from loop import FIXED, spin, train
from torch.utils.data import DataLoader, Dataset


class Indexed(Dataset):
    index = None

    def __len__(self):
        return 10 * 8

    def build_index(self):
        spin(0.3)
        return torch.rand(len(self), 8)

    def __getitem__(self, number):
        if self.index is None:
            self.index = self.build_index()
        return self.index[number]


train(DataLoader(Indexed(), 8, num_workers=2, persistent_workers=FIXED), step=0.02, epochs=4)
