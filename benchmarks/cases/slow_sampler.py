"""The sampler weighs every item again at the start of each epoch, in the trainer."""

import torch
from loop import FIXED, spin, train
from torch.utils.data import DataLoader


class Curriculum:
    order = None

    def rank_by_difficulty(self):
        spin(0.3)
        return range(160)

    def __iter__(self):
        if self.order is None or not FIXED:
            self.order = self.rank_by_difficulty()
        yield from self.order


train(DataLoader(torch.rand(160, 8), 16, sampler=Curriculum()), step=0.02, epochs=4)
