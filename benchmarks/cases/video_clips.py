"""Trains on short clips; fault: one of four transforms decodes frames that are then thrown away."""

import io
import json
import sys
import time

import numpy as np
import torch
from PIL import Image

FIXED = "--fixed" in sys.argv
FRAMES, KEEP = 36, (0, 17, 35)


def decode_frames(clip):
    frames = {}
    for i in KEEP if FIXED else range(FRAMES):
        frames[i] = Image.open(io.BytesIO(clip[i])).convert("RGB")
    return [frames[i] for i in KEEP]


def center_crop(frames):
    return [frame.crop((32, 32, 96, 96)) for frame in frames]


def to_tensor(frames):
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def normalize(video):
    return video.float() / 127.5 - 1


class Clips(torch.utils.data.Dataset):
    def __init__(self, count):
        rng, jpegs = np.random.default_rng(0), [io.BytesIO() for _ in range(400)]
        for jpeg in jpegs:
            Image.fromarray(rng.integers(0, 256, (128, 128, 3), np.uint8)).save(jpeg, "JPEG")
        self.clips = [[jpegs[i].getvalue() for i in rng.integers(0, 400, FRAMES)] for _ in range(count)]

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        item = self.clips[index]
        for transform in (decode_frames, center_crop, to_tensor, normalize):
            item = transform(item)
        return item, index % 10


if __name__ == "__main__":
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(Clips(480), batch_size=8, shuffle=True, num_workers=2)
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for _videos, labels in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.011)  # the accelerator step
        samples += len(labels)
        mark = time.perf_counter()
    end = time.perf_counter()
    print(json.dumps({"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}))
