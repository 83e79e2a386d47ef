"""Trains on photos in tar shards; fault: there are fewer shards than workers, so one worker has no work."""

import io
import json
import sys
import tarfile
import tempfile
import time

import numpy as np
import torch
from PIL import Image

SHARDS, PHOTOS = (4 if "--fixed" in sys.argv else 1), 768


class Shards(torch.utils.data.IterableDataset):
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for path in self.paths[worker.id :: worker.num_workers] if worker else self.paths:
            with tarfile.open(path) as tar:
                for member in tar:
                    photo = Image.open(tar.extractfile(member)).resize((384, 384), Image.BICUBIC)
                    photo = photo.rotate(10).resize((64, 64), Image.LANCZOS)
                    yield torch.from_numpy(np.array(photo)), int(member.name[:-4]) % 10


def write_shard(path, numbers):
    with tarfile.open(path, "w") as tar:
        for number in numbers:
            jpeg, member = io.BytesIO(), tarfile.TarInfo(f"{number}.jpg")
            pixels = np.random.default_rng(number).integers(0, 256, (96, 96, 3), np.uint8)
            Image.fromarray(pixels).save(jpeg, "JPEG")
            member.size = jpeg.tell()
            tar.addfile(member, io.BytesIO(jpeg.getvalue()))
    return path


def main(folder):
    torch.manual_seed(0)
    paths = [write_shard(f"{folder}/{i}.tar", range(i, PHOTOS, SHARDS)) for i in range(SHARDS)]
    loader = torch.utils.data.DataLoader(Shards(paths), batch_size=16, num_workers=2)
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for _photos, labels in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.015)  # the accelerator step
        samples += len(labels)
        mark = time.perf_counter()
    end = time.perf_counter()
    print(json.dumps({"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
