"""A few items take long on the CPU, while another function has more time in all."""

import time

import torch
from loop import FIXED, spin, train
from torch.utils.data import DataLoader, Dataset


def download():
    time.sleep(0.005)


def tile(index):
    spin(0.35 if index % 97 == 50 and not FIXED else 0)


class Scans(Dataset):
    def __len__(self):
        return 100 * 4

    def __getitem__(self, index):
        download()
        tile(index)
        return torch.full((8,), index)


train(DataLoader(Scans(), 4, num_workers=3))
