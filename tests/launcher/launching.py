"""Start `unstall run` without its final report, which takes most of the time of a short run."""

import os
import subprocess
import sys

from support import Outcome

_WITHOUT_REPORT = """
import sys
from unstall.cli import main
sys.modules["unstall.cli.run"]._print_report = lambda folder: None
{setup}
main()
"""


def quiet_run_command(setup=""):
    """Return the command's first words. `setup` is Python code that runs in unstall's process before it begins."""
    return [sys.executable, "-c", _WITHOUT_REPORT.format(setup=setup), "run"]


def run_quietly(cwd, *arguments, status=0, env=None, setup="", **options):
    """Record a program into the folder `run`, check its exit status, and return the outcome."""
    command = [*quiet_run_command(setup), "-o", "run", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=os.environ | (env or {}), **options)
    assert done.returncode == status, done.stderr
    return Outcome(cwd / "run", done.returncode, done.stdout, done.stderr)
