"""The collate function returns NumPy arrays, which are pickled through a pipe."""

import numpy as np
from loop import FIXED, train
from torch.utils.data import DataLoader

frames = np.random.default_rng(0).integers(0, 256, (16, 512, 512, 3), np.uint8)
train(DataLoader(list(frames) * 30, 16, num_workers=2, collate_fn=None if FIXED else np.stack))
