"""unstall's figures for each program in tests/cases, beside the program's own count and clock."""

import json
import subprocess
import sys
import tempfile

from common import ROOT, UNSTALL, print_table, progress

import unstall

CASES = ROOT / "tests" / "cases"
TORCHRUN = ["--", sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def compare(case: dict) -> list[str]:
    launcher = [*TORCHRUN, "--nproc-per-node", str(case["ranks"])] if "ranks" in case else []
    with tempfile.TemporaryDirectory() as folder:
        command = [*UNSTALL, "run", "-o", folder, *launcher, CASES / case["script"]]
        own = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
        report = unstall.load(folder)
    samples = sum(loader.samples for loader in report.loaders if loader.role == "train")
    wait = report.loaders[0].wait_seconds
    within = abs(wait - own["wait_seconds"]) <= max(0.1, 0.1 * own["wait_seconds"])
    right = samples == own["samples"] and within and case["verdict"] in (None, report.verdict)
    progress(case["script"])
    figures = (f"{samples} / {own['samples']}", f"{wait:.2f} / {own['wait_seconds']:.2f}")
    return [case["script"], *figures, report.verdict, report.loaders[0].stages[0].name, "yes" if right else "NO"]


if __name__ == "__main__":
    cases = [case for name in ("workers", "data") for case in json.loads((CASES / f"{name}.json").read_text())]
    columns = ["program", "samples / its own", "wait (s) / its own", "verdict", "top stage", "right"]
    print_table(columns, [compare(case) for case in sorted(cases, key=lambda case: case["script"])])
