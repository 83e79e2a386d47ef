"""Trains on augmented images; fault: the dataset's numpy generator is cloned into every worker."""

import json
import sys
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

FIXED = "--fixed" in sys.argv


class Images(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.images = self.rng.integers(0, 256, (2048, 3, 40, 40), np.uint8)

    def __len__(self):
        return len(self.images)

    def augment(self, image):
        top, left = self.rng.integers(0, 9, 2)
        gain = self.rng.uniform(0.6, 1.4)
        return (image[:, top : top + 32, left : left + 32] * (gain / 255)).astype(np.float32), gain

    def __getitem__(self, index):
        image, gain = self.augment(self.images[index])
        return image, index % 10, gain


def reseed(worker_id):
    worker = get_worker_info()
    worker.dataset.rng = np.random.default_rng(worker.seed)


def main():
    torch.manual_seed(0)
    loader = DataLoader(Images(), batch_size=64, shuffle=True, num_workers=2, worker_init_fn=reseed if FIXED else None)
    samples, wait, draws = 0, 0.0, set()
    start = mark = time.perf_counter()
    for _images, labels, gains in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.12)  # the accelerator step
        samples += len(labels)
        draws.update(gains.tolist())
        mark = time.perf_counter()
    end = time.perf_counter()
    # The images all differ, so "unique_samples" counts distinct augmentation draws.
    print(
        json.dumps(
            {
                "samples": samples,
                "seconds": end - start,
                "wait_seconds": wait + end - mark,
                "unique_samples": len(draws),
            }
        )
    )


if __name__ == "__main__":
    main()
