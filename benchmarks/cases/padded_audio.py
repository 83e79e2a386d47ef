"""Spectrograms are padded with zeros, time first, and there is no mask."""

import torch
from loop import FIXED, train
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(0)
lengths = (torch.rand(480) ** 3 * 400 + 40).int().tolist()
clips = [torch.randn(length, 20) for length in (sorted(lengths) if FIXED else lengths)]
train(DataLoader(clips, 16, collate_fn=pad_sequence), step=0.03, count=lambda batch: batch.shape[1])
