"""How the recorder's memory and the report's cost grow with the number of batches."""

import json
import os
import subprocess
import sys
import tempfile
import time

from common import UNSTALL, print_table

LOOP = """
import itertools, json, resource, sys, time
def bare_timing(batches, waits=[]):
    start = time.perf_counter()
    for batch in batches:
        waits.append(time.perf_counter() - start)
        yield batch
        start = time.perf_counter()
if sys.argv[1] == "unstall":
    from unstall import watch
else:
    watch = bare_timing
for _ in watch(itertools.repeat([1, 2], int(sys.argv[2]))):
    pass
print(json.dumps(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1000 * 1.024))
"""
# The least that a report can cost: start Python, load NumPy, read the files and take a median.
FLOOR = """
import glob, sys, numpy
print([numpy.median(numpy.fromfile(name, "u1")[::38]) for name in glob.glob(sys.argv[1] + "/consumer*")])
"""


def loop_megabytes(launcher: list[str], tool: str, batches: int) -> float:
    command = [*launcher, sys.executable, "-c", LOOP, tool, str(batches)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def cost(command: list[str]) -> str:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0
    return f"{time.perf_counter() - start:.2f} s, {usage.ru_maxrss * 1024 / 1e6:.0f} MB"


if __name__ == "__main__":
    rows = []
    for batches in (100_000, 1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as folder:
            recorder = loop_megabytes([*UNSTALL, "run", "-o", folder, "--"], "unstall", batches)
            bare = loop_megabytes([], "bare", batches)
            size = sum(entry.stat().st_size for entry in os.scandir(folder)) / 1e6
            costs = cost([*UNSTALL, "report", folder, "--json"]), cost([sys.executable, "-c", FLOOR, folder])
        rows.append([f"{batches:,}", f"{recorder:.0f} MB", f"{bare:.0f} MB", f"{size:.0f} MB", *costs])
    print_table(["batches", "recorded process", "with a bare wrapper", "run folder", "report", "bare NumPy read"], rows)
