"""The training loop of the programs in more.json."""

import gc
import json
import sys
import time

FIXED = "--fixed" in sys.argv


def spin(seconds):
    """Python work for so much CPU time, whatever the machine's speed."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(200))


def train(loader, step=0.01, epochs=1, count=len, after_step=lambda batch: None, prints=True):
    gc.collect()  # or the imports may leave a full collection due, which each forked worker would then make
    samples, wait = 0, 0.0
    start = time.perf_counter()
    for _ in range(epochs):
        mark = time.perf_counter()
        for batch in loader:
            wait += time.perf_counter() - mark
            time.sleep(step)  # the accelerator
            after_step(batch)
            samples += count(batch)
            mark = time.perf_counter()
        wait += time.perf_counter() - mark
    if prints:
        print(json.dumps({"samples": samples, "seconds": time.perf_counter() - start, "wait_seconds": wait}))
