"""Trains a text model; a prefetch thread tokenises in Python and keeps the GIL from the training thread."""

import json
import queue
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

FIXED = "--fixed" in sys.argv


def tokenise(text):
    state, ids = 0, []
    for char in text:
        state = (state * 31 + ord(char)) % 50021
        if char == " ":
            ids.append(state)
    return torch.tensor(ids[:128])


class Documents(torch.utils.data.Dataset):
    def __init__(self, path):
        self.text = path.read_text()

    def __len__(self):
        return 16 * 65

    def __getitem__(self, i):
        return tokenise(self.text[i : i + 16_000])


def prefetch(batches, ready):
    for batch in batches:
        ready.put(batch)
    ready.put(None)


if __name__ == "__main__":
    random.seed(0)
    with tempfile.TemporaryDirectory() as tmp:
        path = Path(tmp, "corpus.txt")
        path.write_text("".join(random.choices("abcdefg ", k=50_000)))
        loader = DataLoader(Documents(path), batch_size=16, num_workers=2 if FIXED else 0)
        samples, wait, ready = 0, 0.0, queue.Queue(maxsize=4)
        start = mark = time.perf_counter()
        threading.Thread(target=prefetch, args=(iter(loader), ready), daemon=True).start()
        while (tokens := ready.get()) is not None:
            wait += time.perf_counter() - mark
            for _ in range(25):  # accelerator step: short calls that each release the GIL
                time.sleep(0.001)
            samples += len(tokens)
            mark = time.perf_counter()
        end = time.perf_counter()
    print(json.dumps({"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}))
