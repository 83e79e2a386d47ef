"""The programs in cases/: how to run each, and whether a report gives its answer. The benchmarks use this too."""

import json
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
TORCHRUN = ["--", sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]


def cases_in(*manifests):
    return [case for name in manifests for case in json.loads((TESTS / "cases" / f"{name}.json").read_text())]


def obstacle(case):
    """Why the case cannot run on this machine, if it cannot."""
    if "container" in case and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        return "it needs a mount namespace"
    return None


def command(case, folder, fixed=False):
    limits = {"shm": ["shm"], "quota": ["quota", "64" if fixed else "0.5"]}.get(case.get("container"))
    container = [*UNSHARE, sys.executable, TESTS / "programs" / "container.py", *limits] if limits else []
    launcher = [*TORCHRUN, "--nproc-per-node", str(case["ranks"])] if "ranks" in case else []
    program = [*launcher, TESTS / "cases" / case["script"], *(["--fixed"] if fixed else [])]
    return [*container, sys.executable, "-m", "unstall", "run", "--force", "-o", folder, *program]


def run(case, folder, fixed=False):
    """The program's own figures."""
    done = subprocess.run(command(case, folder, fixed), capture_output=True, text=True)
    assert done.returncode == 0 and "unstall: warning" not in done.stderr and "Traceback" not in done.stderr, (
        done.stderr
    )
    return json.loads(done.stdout.splitlines()[-1])


def is_diagnosed(case, report, fixed=False):
    if case["finding"] is None:
        return not report.findings
    if fixed:
        return all(finding.code != case["finding"] for finding in report.findings)
    leading = [finding for finding in report.findings[:3] if finding.code == case["finding"]]
    return any((finding.function or "").endswith(case["culprit"] or "") for finding in leading)
