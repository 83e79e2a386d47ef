"""The pipelines that what_if.py predicts and then runs. `top` scales the work of each one's largest stage."""

import io
import random
import time
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, get_worker_info

_jpeg = io.BytesIO()
Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)).resize((250, 200)).save(_jpeg, "JPEG")
_FRAME = torch.zeros(3, 384, 384)


def decode(times: int) -> None:
    for _ in range(times):
        Image.open(io.BytesIO(_jpeg.getvalue())).convert("RGB").resize((96, 96))


def tokenise(length: int) -> int:
    total = 0
    for number in range(length):
        total = (total * 31 + number) % 50021
    return total


def download(seconds: float) -> None:
    time.sleep(seconds)


def load_index(_: int) -> None:
    get_worker_info().dataset.index = {str(number): number for number in range(400_000)}


class Items(Dataset):
    def __init__(self, kind: str, length: int, top: float) -> None:
        self.kind, self.length, self.top = kind, length, top

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> object:
        tokenise(2000)
        if self.kind == "jpeg":
            decode(round(4 * self.top))
        elif self.kind == "python":
            tokenise_text(round(50_000 * self.top))
        elif self.kind == "remote":
            download(0.008 * self.top)
        elif self.kind == "tail":
            download(min(0.001 * random.Random(index).paretovariate(0.9), 0.3) * self.top)
        elif self.kind == "frames":
            return _FRAME
        elif self.kind == "boxes":
            return [torch.ones(4) for _ in range(8)]
        return torch.full((16,), index)


def tokenise_text(length: int) -> list[str]:
    return [chr(97 + number % 26).upper() for number in range(length)]


@dataclass(frozen=True)
class Setting:
    kind: str
    step: float
    num_workers: int
    batches: int = 60
    epochs: int = 1
    prefetch_factor: int | None = None
    persistent_workers: bool = False
    in_order: bool = True
    top: float = 1
    cores: int = 2
    step_on_cpu: bool = False


def train(setting: Setting) -> float:
    """Run the pipeline and return its samples per second, by the program's own clock."""
    torch.set_num_threads(1)
    loader = DataLoader(
        Items(setting.kind, 8 * setting.batches, setting.top),
        8,
        num_workers=setting.num_workers,
        prefetch_factor=setting.prefetch_factor,
        persistent_workers=setting.persistent_workers,
        in_order=setting.in_order,
        collate_fn=list if setting.kind == "boxes" else None,
        worker_init_fn=load_index if setting.kind == "index" else None,
    )
    start = time.perf_counter()
    for _ in range(setting.epochs):
        for _batch in loader:
            end = time.thread_time() + setting.step
            while setting.step_on_cpu and time.thread_time() < end:
                np.sort(_FRAME.numpy()[0, :16])
            time.sleep(0 if setting.step_on_cpu else setting.step)
    return 8 * setting.batches * setting.epochs / (time.perf_counter() - start)
