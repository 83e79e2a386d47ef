"""Real JPEGs, a small model and planted delays, for the training programs beside this file."""

import io
import time

import numpy as np
import torch
from PIL import Image

# Whoever runs a program sets these first.
COUNT, WORKERS = 85, 2
FETCH_SECONDS, STEP_SECONDS = 0.01, 0.005


def jpeg(number):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(number).integers(0, 256, (48, 48, 3), np.uint8)).save(file, "JPEG")
    return file.getvalue()


def fetch(item):
    """Return the item as slowly as remote storage would."""
    time.sleep(FETCH_SECONDS)
    return item


def accelerator_step():
    time.sleep(STEP_SECONDS)


def model():
    torch.set_num_threads(1)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(4, 2)
    return torch.nn.Sequential(*layers)


def train(loader, epochs):
    network, samples = model(), 0
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
            accelerator_step()
            samples += len(labels)
    return samples


class Photos(torch.utils.data.Dataset):
    def __init__(self, count, transform=None):
        self.files, self.transform = [jpeg(number) for number in range(count)], transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(fetch(self.files[index])))
        if self.transform:
            return self.transform(image), index % 2
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, index % 2
