"""The fresh process of one trial. `process.py` starts it."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

from unstall.benchmarking import failures, stacks
from unstall.benchmarking.driver import drive
from unstall.runfile.folder import write_trial


def _main(folder: Path, job_file: int, beat_file: int, stacks_file: int, lifeline: int) -> None:
    # When the benchmark dies, its end of this pipe closes, and SIGIO ends this process and its workers.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, the rest of the sweep survives
    stacks.offer(stacks_file)
    beat = memoryview(mmap.mmap(beat_file, 8)).cast("q")
    del sys.argv[1:]  # the user's file may parse them as it is imported
    with open(job_file, "rb") as file:
        trial = pickle.load(file)
        try:
            job = pickle.load(file)
        except Exception as error:  # noqa: BLE001 - this imports the user's modules
            said = failures.describe(error, "Passing the factory to its process", {})
            write_trial(folder, replace(trial, error=said))
            return
    write_trial(folder, drive(job, folder, beat))  # type: ignore[arg-type]


if __name__ == "__main__":
    _main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
