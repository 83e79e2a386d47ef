"""What unstall and its peers add to a pipeline that never stops loading, each with its defaults.

Machines drift by far more than 1%, so a plain process and a profiled one take turns, epoch by epoch, and the one
that rests is frozen with all its helpers. Each repeat starts a new pair, and is one observation. The row
"nothing" profiles neither side, and shows the noise.
"""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from common import BIN, UNSTALL, print_table, progress
from PIL import Image
from workload import PIPELINES

WORKLOAD = str(Path(__file__).with_name("workload.py"))
PLAIN = [sys.executable, WORKLOAD]
TOOLS = {
    "nothing": PLAIN,
    "unstall": [*UNSTALL, "run", WORKLOAD],
    "bare timing wrapper": PLAIN,
    "TraceML": [BIN / "traceml", "run", WORKLOAD, "--args"],
    "torch.profiler": PLAIN,
    "py-spy": [BIN / "py-spy", "record", "--subprocesses", "-o", "profile.svg", "--", *PLAIN],
    "viztracer": [BIN / "viztracer", "--", WORKLOAD],
}
# Student's t for a 95% interval, by the number of observations; the next smaller entry serves in between.
T_95 = {2: 12.71, 3: 4.3, 4: 3.18, 5: 2.78, 6: 2.57, 8: 2.36, 10: 2.26, 15: 2.14, 20: 2.09, 30: 2.05}


class Side:
    """One workload, with whatever processes its tool runs."""

    def __init__(self, process: psutil.Process, connection: socket.socket) -> None:
        self.root, self.connection, self.answers = process, connection, connection.makefile()
        self.frozen: list[psutil.Process] = []

    def epoch(self) -> float:
        for process in reversed(self.frozen):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        self.connection.sendall(b"+")
        seconds = float(self.answers.readline())
        self.frozen = [self.root, *self.root.children(recursive=True)]
        for process in self.frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        return seconds


@contextlib.contextmanager
def started(tool: str, pipeline: str, photos: str) -> Iterator[Side]:
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"{folder}/turns")
        server.listen()
        server.settimeout(120)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": {**os.environ, "TMPDIR": folder}}
        root = psutil.Popen([*TOOLS[tool], address, pipeline, tool, photos], cwd=folder, **quiet)
        try:
            with server.accept()[0] as connection:
                yield Side(root, connection)
        finally:
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            root.wait()


def one_pair(tool: str, pipeline: str, photos: str, turns: int) -> tuple[float, float]:
    """Seconds per batch without the tool and with it. Only the first epoch, which starts the workers, is left out."""
    with started("nothing", pipeline, photos) as plain, started(tool, pipeline, photos) as profiled:
        seconds = {plain: 0.0, profiled: 0.0}
        for side in seconds:
            side.epoch()
        for turn in range(turns):
            for side in (plain, profiled) if turn % 2 else (profiled, plain):
                seconds[side] += side.epoch()
    batches = turns * PIPELINES[pipeline][0]
    return seconds[plain] / batches, seconds[profiled] / batches


def with_interval(values: list[float], unit: str) -> str:
    t = T_95[max(count for count in T_95 if count <= len(values))]
    return f"{statistics.mean(values):+.1f} ± {t * statistics.stdev(values) / len(values) ** 0.5:.1f}{unit}"


def make_photos(folder: str) -> None:
    random = np.random.default_rng(0)
    for number in range(32):
        Image.fromarray(random.integers(0, 256, (94, 125, 3), np.uint8)).resize((500, 375)).save(f"{folder}/{number}.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--repeats", type=int, default=10, help="pairs of processes for unstall and for the noise")
    parser.add_argument("--peer-repeats", type=int, default=3)
    parser.add_argument("--turns", type=int, default=30)
    options = parser.parse_args()
    rows = {tool: [tool] for tool in options.tools}
    titles = []
    with tempfile.TemporaryDirectory() as photos:
        make_photos(photos)
        for pipeline in options.pipelines:
            plain_seconds = []
            for tool in options.tools:
                repeats = options.repeats if tool in ("nothing", "unstall") else options.peer_repeats
                pairs = [one_pair(tool, pipeline, photos, options.turns) for _ in range(max(repeats, 2))]
                plain_seconds += [plain for plain, _ in pairs]
                if pipeline.startswith("jpeg"):
                    rows[tool].append(with_interval([100 * (b / a - 1) for a, b in pairs], "%"))
                else:
                    rows[tool].append(with_interval([1e6 * (b - a) for a, b in pairs], " µs"))
                progress(f"{pipeline}, {tool}: {rows[tool][-1]}")
            titles.append(f"{pipeline} ({statistics.mean(plain_seconds) * 1e6:,.0f} µs a batch)")
    print_table(["added by", *titles], list(rows.values()))


if __name__ == "__main__":
    main()
