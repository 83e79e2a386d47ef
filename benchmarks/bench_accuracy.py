"""How close do the figures of `unstall bench` come to the planted costs of a loader that only sleeps or allocates?"""

import runpy
import statistics
import tempfile
import time
from itertools import pairwise

from common import ROOT, print_table

import unstall

FACTORIES = ROOT / "tests" / "programs" / "factories.py"
MB = 1 << 20


def measure(factory: str, **options):
    with tempfile.TemporaryDirectory() as folder:
        return unstall.bench(f"{FACTORIES}:{factory}", repeat=3, folder=folder, **options).loaders[0]


def plain_batch_seconds() -> list[float]:
    """Time the sleeping loader without unstall, since a sleep takes longer than was asked for."""
    times = [time.monotonic() for _ in runpy.run_path(str(FACTORIES))["sleepy"](batches=300)]
    return [end - start for start, end in pairwise(times)]


def main() -> None:
    plain = plain_batch_seconds()
    timed = measure("sleepy", arguments={"first_ms": 200, "batches": 100})
    built = measure("over", dataset=f"{FACTORIES}:table", arguments={"table_mb": 120})
    spiky = measure("spiky")
    figures = [
        ("first batch, s", 0.21, timed.first_batch_seconds),
        ("steady samples/s", 8 / statistics.mean(plain), timed.steady.samples_per_second),
        ("median wait, s", statistics.median(plain), timed.wait_percentiles.p50),
        ("share of the larger stage", 0.6 / 1.2, next(stage.share for stage in timed.stages if stage.name == "read")),
        ("kept by the dataset, MiB", 120, built.dataset_build.kept_memory_bytes / MB),
        ("kept by the loader, MiB", 30, built.loader_build.kept_memory_bytes / MB),
        ("short spike, MiB", 60, spiky.epochs[0].peak_memory_bytes / MB),
    ]
    rows = [[name, f"{truth:.3g}", f"{value:.3g}", f"{value / truth - 1:+.1%}"] for name, truth, value in figures]
    print_table(["figure", "expected", "measured", "error"], rows)


if __name__ == "__main__":
    main()
