"""How close do the figures of `unstall bench` come to the planted costs of a loader that only sleeps or allocates?"""

import tempfile

from common import ROOT, print_table

import unstall

FACTORIES = ROOT / "tests" / "programs" / "factories.py"
MB = 1 << 20


def measure(factory: str, **options):
    with tempfile.TemporaryDirectory() as folder:
        return unstall.bench(f"{FACTORIES}:{factory}", repeat=3, folder=folder, **options).loaders[0]


def main() -> None:
    timed = measure("sleepy", arguments={"first_ms": 200, "batches": 100})
    built = measure("over", dataset=f"{FACTORIES}:table", arguments={"table_mb": 120})
    spiky = measure("spiky")
    figures = [
        ("first batch, s", 0.21, timed.first_batch_seconds),
        ("steady samples/s", 800, timed.steady.samples_per_second),
        ("median wait, s", 0.01, timed.wait_percentiles.p50),
        ("share of the larger stage", 0.6 / 1.2, next(stage.share for stage in timed.stages if stage.name == "read")),
        ("kept by the dataset, MiB", 120, built.dataset_build.kept_memory_bytes / MB),
        ("kept by the loader, MiB", 30, built.loader_build.kept_memory_bytes / MB),
        ("short spike, MiB", 60, spiky.epochs[0].peak_memory_bytes / MB),
    ]
    rows = [[name, f"{truth:.3g}", f"{value:.3g}", f"{value / truth - 1:+.1%}"] for name, truth, value in figures]
    print_table(["figure", "planted", "measured", "error"], rows)


if __name__ == "__main__":
    main()
