"""What unstall and its peers add to a pipeline that never stops loading, each with its defaults.

Machines drift by far more than 1%, so a plain process and a profiled one take turns of some tens of milliseconds,
and the one that rests is frozen with all its helpers. Without workers, both are held to one core, so that a tool's
own processes take their time from the pipeline too. Each repeat starts a new pair, and is one observation. The row
"nothing" profiles neither side, and shows the noise.
"""

import argparse
import contextlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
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

    def __init__(self, root: psutil.Process, connection: socket.socket) -> None:
        self.root, self.connection, self.pids = root, connection, []

    def prepare(self, cores: set[int]) -> None:
        """Take the first turn, which starts the workers, and freeze."""
        self.turn()
        tree = [self.root, *self.root.children(recursive=True)]
        for process in tree:
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)
        self.pids = [process.pid for process in tree]
        self.signal(signal.SIGSTOP, self.pids)

    def turn(self) -> float:
        start = time.perf_counter()
        self.signal(signal.SIGCONT, reversed(self.pids))
        self.connection.sendall(b"+")
        if not self.connection.recv(1):
            sys.exit("A workload ended early. Run its command by hand to see why.")
        self.signal(signal.SIGSTOP, self.pids)
        return time.perf_counter() - start

    @staticmethod
    def signal(number: int, pids: Iterable[int]) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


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


def one_pair(tool: str, pipeline: str, photos: str, duration: float) -> tuple[float, float]:
    """Seconds per batch without the tool and with it, over the first `duration` seconds of each."""
    batches, workers = PIPELINES[pipeline]
    cores = sorted(os.sched_getaffinity(0))
    with started("nothing", pipeline, photos) as plain, started(tool, pipeline, photos) as profiled:
        seconds, turns = {plain: 0.0, profiled: 0.0}, 0
        for side in seconds:
            side.prepare(set(cores[-max(workers, 1) :]))
        while sum(seconds.values()) < 2 * duration:
            turns += 1
            for side in seconds:
                seconds[side] += side.turn()
    return seconds[plain] / turns / batches, seconds[profiled] / turns / batches


def with_interval(values: list[float], unit: str) -> str:
    t = T_95[max(count for count in T_95 if count <= len(values))]
    return f"{statistics.mean(values):+.1f} ± {t * statistics.stdev(values) / len(values) ** 0.5:.1f}{unit}"


def make_photos(folder: str) -> None:
    random = np.random.default_rng(0)
    for number in range(32):
        Image.fromarray(random.integers(0, 256, (94, 125, 3), np.uint8)).resize((500, 375)).save(
            f"{folder}/{number}.jpg"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--repeats", type=int, default=10, help="pairs of processes for unstall and for the noise")
    parser.add_argument("--peer-repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="for each side of a pair")
    options = parser.parse_args()
    rows = {tool: [tool] for tool in options.tools}
    titles = []
    with tempfile.TemporaryDirectory() as photos:
        make_photos(photos)
        for pipeline in options.pipelines:
            plain_seconds = []
            for tool in options.tools:
                repeats = options.repeats if tool in ("nothing", "unstall") else options.peer_repeats
                pairs = [one_pair(tool, pipeline, photos, options.seconds) for _ in range(max(repeats, 2))]
                plain_seconds += [plain for plain, _ in pairs]
                if pipeline.startswith("jpeg"):
                    rows[tool].append(with_interval([100 * (b / a - 1) for a, b in pairs], "%"))
                else:
                    rows[tool].append(with_interval([1e6 * (b - a) for a, b in pairs], " µs"))
                progress(f"{pipeline}, {tool}: {rows[tool][-1]}; ratios {[round(b / a, 3) for a, b in pairs]}")
            titles.append(f"{pipeline} ({statistics.mean(plain_seconds) * 1e6:,.0f} µs a batch)")
    print_table(["added by", *titles], list(rows.values()))


if __name__ == "__main__":
    main()
