"""Train a small network to tell the colour of a disc in a photo. `--fixed` mends the slow input pipeline.

Usage: python train.py PHOTOS [--fixed]
"""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
SIDE, EPOCHS = 64, 2


def decode(path: Path) -> Image.Image:
    with Image.open(path) as photo:
        return photo.convert("RGB")


def blur(photo: Image.Image) -> Image.Image:
    return photo.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1) * photo.width / SIDE))


def shrink(photo: Image.Image) -> Image.Image:
    return photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR)


def to_tensor(photo: Image.Image) -> torch.Tensor:
    if random.random() < 0.5:
        photo = ImageOps.mirror(photo)
    return torch.from_numpy(np.array(photo, dtype=np.float32) / 127.5 - 1).permute(2, 0, 1)


class Photos(Dataset):  # type: ignore[misc]
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        photo = decode(self.paths[index])
        photo = blur(shrink(photo)) if FIXED else shrink(blur(photo))
        return to_tensor(photo), int(self.paths[index].name[0])


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loader = DataLoader(Photos(Path(sys.argv[1])), batch_size=16, shuffle=True, num_workers=1, persistent_workers=True)
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(1)),
        *(nn.Flatten(), nn.Linear(64, 3)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for photos, labels in loader:
            loss = nn.functional.cross_entropy(model(photos), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"  epoch {epoch}: loss {sum(losses) / len(losses):.3f}", flush=True)


if __name__ == "__main__":
    main()
