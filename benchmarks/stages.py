"""The worst error, in points of share, on pipelines that time their own stages: unstall beside py-spy."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from common import BIN, ROOT, UNSTALL, print_table, progress

import unstall

PLANTED = ROOT / "tests" / "programs" / "planted.py"
MIXES = [
    "python=0.4 native=0.3 sleep=0.3",
    "python=4 native=3 sleep=3",
    "python=30 native=40 sleep=30",
    "calls=3 operator=4 sleep=3",
    "python=3 stuck=4 sleep=3",
    "python=3 native=3 sleep=4 --threads 1",
    "python=2 native=2 sleep=16 --threads 4",
]


def by_unstall(arguments: list[str], folder: str) -> float:
    done = subprocess.run([*UNSTALL, "run", "-o", folder, PLANTED, *arguments], capture_output=True, check=True)
    shares = Counter({stage.name: stage.share for stage in unstall.load(folder).loaders[0].stages})
    return worst_error(shares, json.loads(done.stdout))


def by_py_spy(arguments: list[str], folder: str) -> float:
    """py-spy has no notion of a loader, so it is given the answer: only samples inside the planted stages count."""
    stacks = Path(folder, "stacks.txt")
    options = ["--idle", "--subprocesses", "--format", "raw", "-o", stacks]
    done = subprocess.run(
        [BIN / "py-spy", "record", *options, "--", sys.executable, PLANTED, *arguments], capture_output=True
    )
    truth = json.loads(next(line for line in done.stdout.splitlines() if line.startswith(b"{")))
    samples: Counter[str] = Counter()
    for line in stacks.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        samples.update({name: int(count) for name in truth if f";{name} (" in stack and "__getitem__" in stack})
    return worst_error({name: samples[name] / samples.total() for name in truth}, truth)


def worst_error(shares: dict[str, float], truth: dict[str, float]) -> float:
    return 100 * max(abs(shares[name] - share) for name, share in truth.items())


if __name__ == "__main__":
    rows = []
    for mix in MIXES:
        rows.append([mix])
        for measure in (by_unstall, by_py_spy):
            for workers in ("0", "2"):
                with tempfile.TemporaryDirectory() as folder:
                    rows[-1].append(f"{measure([*mix.split(), '--workers', workers], folder):.1f}")
        progress(" ".join(rows[-1]))
    print_table(["stages (ms an item)", "unstall, 0 workers", "2 workers", "py-spy, 0 workers", "2 workers"], rows)
