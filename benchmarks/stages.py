"""The worst error, in points of share, on pipelines that time their own stages: unstall beside py-spy."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from common import BIN, UNSTALL, print_table, progress

import unstall

PLANTED = Path(__file__).with_name("planted.py")
MIXES = [
    "python=0.4 native=0.3 sleep=0.3",
    "python=4 native=3 sleep=3",
    "python=30 native=40 sleep=30",
    "calls=3 operator=4 sleep=3",
    "python=3 stuck=4 sleep=3",
    "python=3 native=3 sleep=4 --threads 1",
    "python=2 native=2 sleep=16 --threads 4",
    "python=11 sleep=5 --take-signal",
]
# For --check: the most points by which a share may be off. Threads without a timer are sampled less exactly.
LIMITS = {
    "python=4 native=3 sleep=3 --seconds 8": 5,
    "python=30 native=40 sleep=30 --workers 2 --seconds 8": 5,
    "calls=3 operator=4 sleep=3 --seconds 8": 5,
    "python=3 stuck=4 sleep=3 --workers 2 --seconds 8": 5,
    "python=10 native=20 sleep=20 --threads 1 --workers 2": 12,
    "python=11 sleep=5 --take-signal": 12,
}
# One read stalls for long, while the step hides the work of all the others.
ONE_STALL = """
import time, torch

def retry(index):
    time.sleep(1.5 if index == 30 else 0)

class Items:
    def __len__(self):
        return 80

    def __getitem__(self, index):
        time.sleep(0.04)
        retry(index)
        return []

for _ in torch.utils.data.DataLoader(Items(), None, num_workers=2):
    time.sleep(0.04)
"""


def unstall_error(arguments: list[str], folder: str) -> float:
    done = subprocess.run([*UNSTALL, "run", "-o", folder, PLANTED, *arguments], capture_output=True, check=True)
    shares = Counter({stage.name: stage.share for stage in unstall.load(folder).loaders[0].stages})
    return worst_error(shares, json.loads(done.stdout))


def py_spy_error(arguments: list[str], folder: str) -> float:
    """Return py-spy's worst error. It has no notion of a loader, so only samples inside the planted stages count."""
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


def blames_the_stall(folder: str) -> bool:
    """Return whether the only finding for `ONE_STALL` names the function that stalled."""
    Path(folder, "train.py").write_text(ONE_STALL)
    subprocess.run([*UNSTALL, "run", "-o", "run", "train.py"], cwd=folder, capture_output=True, check=True)
    findings = unstall.load(Path(folder, "run")).findings
    return [(finding.code, finding.function) for finding in findings] == [("slow-outliers", "retry")]


def check_limits() -> bool:
    """Print unstall's errors beside their limits, and return whether all are within them."""
    rows = []
    for mix, limit in LIMITS.items():
        with tempfile.TemporaryDirectory() as folder:
            error = unstall_error(mix.split(), folder)
        rows.append([mix, f"{error:.1f}", str(limit), "yes" if error <= limit else "no"])
    with tempfile.TemporaryDirectory() as folder:
        rows.append(["one long stall is blamed", "", "", "yes" if blames_the_stall(folder) else "no"])
    print_table(["stages (ms an item)", "worst error", "limit", "holds"], rows)
    return all(holds == "yes" for *_, holds in rows)


def compare_with_py_spy() -> None:
    rows = []
    for mix in MIXES:
        rows.append([mix])
        for measure in (unstall_error, py_spy_error):
            for workers in ("0", "2"):
                with tempfile.TemporaryDirectory() as folder:
                    rows[-1].append(f"{measure([*mix.split(), '--workers', workers], folder):.1f}")
        progress(" ".join(rows[-1]))
    print_table(["stages (ms an item)", "unstall, 0 workers", "2 workers", "py-spy, 0 workers", "2 workers"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="hold unstall alone to its limits, in about 90 seconds")
    if parser.parse_args().check:
        sys.exit(0 if check_limits() else 1)
    compare_with_py_spy()
