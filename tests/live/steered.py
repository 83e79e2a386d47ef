"""Trains until the file `stop` appears. While the file `hang` exists, no item comes."""

import os
import sys
import time

import unstall


def download():
    while os.path.exists("hang"):
        time.sleep(0.05)


def decode():
    time.sleep(0.003)


class Pictures:
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        download()
        decode()
        return index


if sys.argv[1:] == ["workers"]:
    from torch.utils.data import DataLoader

    loader = DataLoader(Pictures(), batch_size=2, num_workers=2)
else:
    loader = unstall.watch(([item, item] for item in Pictures()), name="Pictures")
for step, _ in enumerate(loader):
    time.sleep(0.01)
    if step % 5 == 0:
        print("step", step, flush=True)
    if os.path.exists("stop"):
        break
print("trained")
sys.exit(7)
