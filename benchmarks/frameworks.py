"""Check the verdict and the top stage under real training frameworks, with a slow loader and with a slow step.

Run this on an idle machine, with the Python of `make test-frameworks`.
"""

import contextlib
import io
import runpy
import sys
import tempfile

from common import ROOT, print_table, progress

import unstall

PROGRAMS = ROOT / "tests" / "frameworks" / "programs"
FRAMEWORKS = ("lightning", "transformers", "timm", "webdataset", "torchdata")
# For each case: the settings of `photos.py`, and the right verdict.
CASES = {
    "slow step": ({"WORKERS": 2, "FETCH_SECONDS": 0, "STEP_SECONDS": 0.1}, "compute-bound"),
    "slow workers": ({"WORKERS": 2, "FETCH_SECONDS": 0.01, "STEP_SECONDS": 0}, "input-bound"),
    "no workers": ({"WORKERS": 0, "FETCH_SECONDS": 0.01, "STEP_SECONDS": 0}, "input-bound"),
}


def record_program(framework: str, settings: dict[str, float]) -> unstall.Report:
    import photos

    vars(photos).update(settings, COUNT=165)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        with unstall.record("run") as recording:
            runpy.run_path(str(PROGRAMS / f"with_{framework}.py"), run_name="__main__")
        return recording.report()


def main() -> None:
    sys.path.insert(0, str(PROGRAMS))
    rows, wrong = [], 0
    for framework in sys.argv[1:] or FRAMEWORKS:
        for case, (settings, verdict) in CASES.items():
            progress(f"{framework}, {case}")
            report = record_program(framework, settings)
            top_stage = report.loaders[0].stages[0].name
            has_right_cause = top_stage == "fetch" if verdict == "input-bound" else not report.findings
            is_right = report.verdict == verdict and has_right_cause
            wrong += not is_right
            rows.append([framework, case, report.verdict, top_stage, "yes" if is_right else "no"])
    print_table(["framework", "case", "verdict", "top stage", "right"], rows)
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
