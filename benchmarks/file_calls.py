"""What `--io` adds to a call and to a pipeline of small files, beside DFTracer."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy
from common import UNSTALL, print_table
from PIL import Image

FILES = 2000
# Each alternates between bare system calls, which no tracer sees, and the C library's, so that a drift hits both alike.
CALLS = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}
double added(int opens) {
    char data[4096], path[32];
    double spent[2] = {0, 0};
    int kept = open("data/0.jpg", O_RDONLY);
    for (int turn = 0; turn < 400; turn++) {
        int side = turn % 2;
        double began = now();
        for (int at = 0; at < 1000; at++) {
            sprintf(path, "data/%d.jpg", (turn / 2 * 1000 + at) % 2000);
            if (opens)
                side ? close(open(path, O_RDONLY)) : syscall(SYS_close, syscall(SYS_openat, AT_FDCWD, path, O_RDONLY));
            else
                side ? pread(kept, data, sizeof data, 0) : syscall(SYS_pread64, kept, data, sizeof data, 0L);
        }
        spent[side] += now() - began;
    }
    return (spent[1] - spent[0]) / 200000 / (opens ? 2 : 1);
}
"""
MICRO = """
import ctypes
added = ctypes.CDLL("./calls.so").added
added.restype = ctypes.c_double
print([added(0), added(1)])
"""
PIPELINE = f"""
import json, os, time, numpy
from PIL import Image
os.sched_setaffinity(0, [0])
def batches():
    for first in range(0, {FILES}, 16):
        yield numpy.stack([numpy.asarray(Image.open(f"data/{{at}}.jpg")) for at in range(first, first + 16)])
time.sleep(max(float(os.environ["START"]) - time.time(), 0))
began, done, end = time.process_time(), 0, time.time() + 4
while time.time() < end:
    done += sum(1 for _ in batches())
print(json.dumps((time.process_time() - began) / done))
"""


def start(tool: str, source: str, **variables: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", source]
    if tool == "DFTracer":
        library = next(
            Path(importlib.util.find_spec("dftracer").submodule_search_locations[0]).rglob("libdftracer_preload.so")
        )
        settings = {"ENABLE": "1", "INIT": "PRELOAD", "INC_METADATA": "1", "DATA_DIR": "data", "LOG_FILE": "dftracer"}
        variables |= {"LD_PRELOAD": str(library), **{f"DFTRACER_{name}": value for name, value in settings.items()}}
    elif tool != "nothing":
        options = ["--io"] if tool == "--io" else []
        command = [*UNSTALL, "run", *options, "-o", tempfile.mkdtemp(dir="."), "--", *command]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env={**os.environ, **variables})


def printed(process: subprocess.Popen[bytes]) -> object:
    return json.loads(process.communicate()[0].splitlines()[-1])


def slowdown(tool: str, base: str) -> str:
    """Return how much slower the pipeline is with the tool. Each pair shares one core, so noise hits both alike."""
    ratios = []
    for _ in range(10):
        pair = [start(name, PIPELINE, START=str(time.time() + 2)) for name in (tool, base)]
        with_tool, without = map(printed, pair)
        ratios.append(100 * (with_tool / without - 1))
    return f"{statistics.mean(ratios):+.1f} ± {2.26 * statistics.stdev(ratios) / 10**0.5:.1f}%"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.mkdir("data")
        for number in range(FILES):
            Image.fromarray(numpy.random.randint(0, 255, (64, 64, 3), "u1")).save(f"data/{number}.jpg")
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", "calls.so"], input=CALLS.encode(), check=True
        )
        rows = []
        for tool, base in (("nothing", "nothing"), ("--io", "run"), ("DFTracer", "nothing")):
            each = numpy.median([printed(start(tool, MICRO)) for _ in range(3)], axis=0)
            rows.append([tool, *(f"{value:+.2f} µs" for value in each), slowdown(tool, base)])
    print_table(["added by", "to a pread", "to an open or a close", "to reading 3 kB JPEGs"], rows)
