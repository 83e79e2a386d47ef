"""Measure what `unstall top` costs as a run goes on, beside the cost of reading the whole run once."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import UNSTALL, print_table

import unstall

TRIVIAL = """
import itertools, sys, time, unstall
end = time.time() + float(sys.argv[1])
for _ in unstall.watch(itertools.repeat([1, 2])):
    if time.time() > end:
        break
    sum(range(1000))
"""
WORKERS = """
import sys, time, torch
class Items:
    def __len__(self):
        return 2000
    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.zeros(8)
end, loader = time.time() + float(sys.argv[1]), torch.utils.data.DataLoader(Items(), batch_size=8, num_workers=4)
while time.time() < end:
    for _ in loader:
        time.sleep(0.01)
"""


def measure_top(source: str, seconds: float) -> list[str]:
    """Return a table row: the batches, the CPU and memory of `top` at three times, and the cost of one full load."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = [*UNSTALL, "run", "-o", folder, "--", sys.executable, "-c", source, str(seconds + 15)]
        run = subprocess.Popen(command, **quiet)
        while not Path(folder, "unstall-attached").exists():
            time.sleep(0.1)
        top = psutil.Popen([*UNSTALL, "top", folder, "--prometheus", "0"], **quiet)
        time.sleep(10)
        tenths = []
        for _ in range(10):
            before = sum(top.cpu_times()[:2])
            time.sleep(seconds / 10)
            tenths.append(((sum(top.cpu_times()[:2]) - before) / (seconds / 10), top.memory_info().rss / 1e6))
        run.wait(), top.wait()
        began = time.process_time()
        batches = unstall.load(folder).loaders[0].batches
        whole = time.process_time() - began
    ends = [f"{core:.1%}, {memory:.0f} MB" for core, memory in (tenths[0], tenths[4], tenths[-1])]
    return [f"{batches:,}", *ends, f"{whole:.2f} s"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    rows = [[name, *measure_top(source, seconds)] for name, source in (("trivial", TRIVIAL), ("4 workers", WORKERS))]
    print_table(["loader", "batches", "first tenth", "fifth", "last", "one reading of the whole run"], rows)
