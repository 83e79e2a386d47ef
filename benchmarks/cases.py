"""Run each program in tests/cases again and again, faulty and fixed, and count how often unstall is right."""

import argparse
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import ROOT, print_table, progress

import unstall

sys.path.insert(0, str(ROOT / "tests"))
import catalogue


def judge(case: dict, fixed: bool, folder: Path) -> dict[str, bool]:
    own = catalogue.run(case, folder, fixed)
    report = unstall.load(folder)
    checks = {"fixed form loses it" if fixed else "finding": catalogue.is_diagnosed(case, report, fixed)}
    if not fixed:
        checks["samples"] = sum(loader.samples for loader in report.loaders if loader.role == "train") == own["samples"]
        checks["wait"] = abs(report.loaders[0].wait_seconds - own["wait_seconds"]) <= max(
            0.1, 0.1 * own["wait_seconds"]
        )
        checks["verdict"] = case["verdict"] in (None, report.verdict)
    progress(f"{folder.name}: {', '.join(name for name, right in checks.items() if not right) or 'right'}")
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="*", default=["workers", "data"], help="of workers, data and more")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=1, help="more than one loads the machine, which is harder")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    options = parser.parse_args()
    cases = [case for case in catalogue.cases_in(*options.manifests) if not catalogue.obstacle(case)]
    forms = [(case, fixed) for case in cases for fixed in ((False, True) if case["finding"] else (False,))]
    results: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.at_once) as pool:
        parent = options.keep or Path(scratch)
        jobs = [
            (case, pool.submit(judge, case, fixed, parent / f"{case['script'][:-3]}{'-fixed' * fixed}.{repeat}"))
            for repeat in range(options.repeats)
            for case, fixed in forms
        ]
        for case, job in jobs:
            for name, right in job.result().items():
                results[case["script"]][name].append(right)
    columns = ["samples", "wait", "verdict", "finding", "fixed form loses it"]
    rows = [[script, *(f"{sum(r[c])}/{len(r[c])}" if r[c] else "" for c in columns)] for script, r in results.items()]
    print_table(["program", *columns], sorted(rows))


if __name__ == "__main__":
    main()
