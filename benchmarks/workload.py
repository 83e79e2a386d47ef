"""The program that overhead.py measures: it runs one epoch for each byte on a socket, and answers with its seconds.

Usage: workload.py SOCKET PIPELINE TOOL PHOTOS
"""

import contextlib
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset

# Batches in an epoch, each about a fifth of a second, and workers.
PIPELINES = {"jpeg": (5, 0), "jpeg-2-workers": (10, 2), "trivial": (4000, 0), "trivial-2-workers": (600, 2)}


class Photos(Dataset):
    def __init__(self, folder: str, count: int) -> None:
        paths = sorted(Path(folder).glob("*.jpg"))
        self.paths = [paths[number % len(paths)] for number in range(count)]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.paths[index]) as photo:
            small = ImageOps.mirror(photo.convert("RGB").resize((128, 128), Image.Resampling.BILINEAR))
        return torch.from_numpy(np.array(small)).permute(2, 0, 1).float().div(255), index % 10


def bare_timing(loader: Iterable, waits: list[float]) -> Iterator:
    start = time.perf_counter()
    for batch in loader:
        waits.append(time.perf_counter() - start)
        yield batch
        start = time.perf_counter()


def make_loader(pipeline: str, photos: str) -> DataLoader:
    batches, workers = PIPELINES[pipeline]
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    if pipeline.startswith("jpeg"):
        return DataLoader(Photos(photos, 16 * batches), 16, **options)
    # With workers the batches are plain lists, which need no shared memory.
    return DataLoader(range(batches), 1, collate_fn=list if workers else None, **options)


def main(address: str, pipeline: str, tool: str, photos: str) -> None:
    torch.set_num_threads(1)
    loader, waits, model = make_loader(pipeline, photos), [], torch.nn.Identity()
    if tool == "TraceML":
        import traceml_ai

        traceml_ai.init(mode="auto")
    profiler = torch.profiler.profile() if tool == "torch.profiler" else contextlib.nullcontext()
    with socket.socket(socket.AF_UNIX) as driver, profiler:
        driver.connect(address)
        while driver.recv(1):
            start = time.perf_counter()
            for _ in bare_timing(loader, waits) if tool == "bare timing wrapper" else loader:
                if tool == "TraceML":
                    with traceml_ai.trace_step(model):
                        pass
            driver.sendall(b"%r\n" % (time.perf_counter() - start))


if __name__ == "__main__":
    main(*sys.argv[1:])
