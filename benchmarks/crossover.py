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

import psutil
import torch
from common import UNSTALL, added, cpu_seconds, print_table, progress
from workload import make_loader, make_photos

from unstall.capture import session

TURNS = {"jpeg": 1, "jpeg-split": 1, "trivial": 200}


def helpers_cpu() -> float:
    threads = [(os.getpid(), t.id) for t in psutil.Process().threads() if t.id != threading.get_native_id()]
    return cpu_seconds([*threads, (os.getppid(), os.getppid())])


def alternate(pipeline: str, photos: str, duration: float, control: bool) -> None:
    """Runs under `unstall run`, and prints the seconds per batch of each side."""
    torch.set_num_threads(1)
    recording, session.current = session.current, None
    plain = iter(make_loader(pipeline, photos))
    next(plain)
    session.current = None if control else recording
    sides = [plain, iter(make_loader(pipeline, photos))]
    # The unrecorded side goes past the hook as well.
    unhooked = type(plain).__next__.__wrapped__
    advance = [unhooked, unhooked if control else type(plain).__next__]
    seconds, batches, helpers = [0.0, 0.0], 0, helpers_cpu()
    while seconds[1] < duration:
        for at in (0, 1, 1, 0):
            side, start = sides[at], time.thread_time()
            for _ in map(advance[at], itertools.repeat(side, TURNS[pipeline])):
                pass
            seconds[at] += time.thread_time() - start
        batches += 2 * TURNS[pipeline]
    # Beside slow batches the helpers work by the clock, so half of their time is owed to the unrecorded turns.
    helpers = 0 if control else (helpers_cpu() - helpers) * (0.5 if pipeline.startswith("jpeg") else 1)
    print(json.dumps([seconds[0] / batches, (seconds[1] + helpers) / batches]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, nargs="+", default=[10, 60], help="recorded time of a run")
    parser.add_argument("--pipelines", nargs="+", choices=TURNS, default=list(TURNS))
    parser.add_argument("--repeats", type=int, default=4)
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        make_photos(folder)
        for duration, control in [(options.seconds[0], True), *((seconds, False) for seconds in options.seconds)]:
            rows.append([f"{'nothing' if control else 'unstall'}, {duration:g} s"])
            for pipeline in options.pipelines:
                command = [*UNSTALL, "run", __file__, "--inside", json.dumps([pipeline, folder, duration, control])]
                runs = [
                    subprocess.run(command, cwd=folder, capture_output=True, check=True) for _ in range(options.repeats)
                ]
                rows[-1].append(added(pipeline, [json.loads(run.stdout) for run in runs]))
                progress(", ".join(rows[-1]))
    print_table(["added by", *options.pipelines], rows)


if __name__ == "__main__":
    alternate(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--inside"] else main()
