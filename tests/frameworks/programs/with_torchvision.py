"""An ImageFolder with one costly transform, so that no frame of the pipeline is the user's."""

import sys
from pathlib import Path

import photos
import torch
import torchvision
from torchvision.transforms import v2

if __name__ == "__main__":
    for number in range(80):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Path(f"photos/{number % 2}/{number}.jpg").write_bytes(photos.jpeg(number))
    t = v2 if "--v2" in sys.argv else torchvision.transforms
    transform = t.Compose([t.Resize(128), t.PILToTensor(), t.ConvertImageDtype(torch.float), t.GaussianBlur(31)])
    list(torch.utils.data.DataLoader(torchvision.datasets.ImageFolder("photos", transform), 8, num_workers=2))
