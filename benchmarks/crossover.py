"""unstall's overhead with little noise: one process alternates between a recorded loader and an unrecorded one.

No peer can be switched like this, so overhead.py is the comparison. The figure is the loop's own extra CPU time plus
that of unstall's thread and of the launcher, which is the slowdown when no core is to spare.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from common import UNSTALL, added, cpu_seconds, print_table
from workload import make_loader, make_photos

from unstall.capture import session
from unstall.capture.hooks.in_place import unhooked_function

TURNS = {"jpeg": 1, "jpeg-split": 1, "trivial": 200}
PARTS = 20  # of a run; their spread gives the interval


def helpers_cpu() -> float:
    """Return the CPU seconds of the launcher and of all threads but the calling one."""
    threads = [(os.getpid(), t.id) for t in psutil.Process().threads() if t.id != threading.get_native_id()]
    return cpu_seconds([*threads, (os.getppid(), os.getppid())])


def alternate(pipeline: str, photos: str, duration: float, control: bool) -> None:
    """Print the seconds per batch of each side in each part of the run. This runs under `unstall run`."""
    torch.set_num_threads(1)
    recording, session.current = session.current, None
    plain = iter(make_loader(pipeline, photos))
    next(plain)
    session.current = None if control else recording
    sides = [plain, iter(make_loader(pipeline, photos))]
    # The unrecorded side goes past the hook as well.
    unhooked = unhooked_function(type(plain).__next__)
    advance = [unhooked, unhooked if control else type(plain).__next__]
    parts, helpers, recorded = [], helpers_cpu(), 0.0
    for part in range(1, PARTS + 1):
        seconds, batches = [0.0, 0.0], 0
        while not batches or recorded + seconds[1] < duration * part / PARTS:
            for side in (0, 1, 1, 0):
                start = time.thread_time()
                for _ in map(advance[side], itertools.repeat(sides[side], TURNS[pipeline])):
                    pass
                seconds[side] += time.thread_time() - start
            batches += 2 * TURNS[pipeline]
        recorded += seconds[1]
        before, helpers = helpers, helpers_cpu()
        # Beside slow batches the helpers work by the clock, so half of their time is owed to the unrecorded turns.
        owed = 0 if control else (helpers - before) * (0.5 if pipeline.startswith("jpeg") else 1)
        parts.append([seconds[0] / batches, (seconds[1] + owed) / batches])
    print(json.dumps(parts))


def measure(pipeline: str, folder: str, duration: float, control: bool) -> str:
    command = [*UNSTALL, "run", __file__, "--inside", json.dumps([pipeline, folder, duration, control])]
    return added(pipeline, json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, nargs="+", default=[10, 60], help="recorded time of a run")
    parser.add_argument("--pipelines", nargs="+", choices=TURNS, default=list(TURNS))
    options = parser.parse_args()
    runs = [(options.seconds[0], True), *((seconds, False) for seconds in options.seconds)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        make_photos(folder)
        longest_first = sorted(itertools.product(runs, options.pipelines), reverse=True)
        cells = {(run, name): pool.submit(measure, name, folder, *run) for run, name in longest_first}
        rows = [
            [
                f"{'nothing' if run[1] else 'unstall'}, {run[0]:g} s",
                *(cells[run, p].result() for p in options.pipelines),
            ]
            for run in runs
        ]
    print_table(["added by", *options.pipelines], rows)


if __name__ == "__main__":
    alternate(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--inside"] else main()
