import itertools
import os
import signal

import pytest
from support import profile, write

import unstall

# Tests that are run as a scheduled job must not record as its tasks.
for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_", "LSB_", "SGE_", "KUBERNETES_"))]:
    del os.environ[name]

# A shell's background job ignores these signals, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def run_source(tmp_path):
    """Write `train.py` and profile it."""
    numbers = itertools.count()

    def run(source, *arguments, options=(), **more):
        write(tmp_path / "train.py", source)
        return profile(tmp_path / f"run{next(numbers)}", *options, "train.py", *arguments, cwd=tmp_path, **more)

    return run


@pytest.fixture
def recorded(tmp_path):
    """Call a function inside `unstall.record`, and return the report."""
    numbers = itertools.count()

    def record(function):
        with unstall.record(tmp_path / f"recorded{next(numbers)}") as recording:
            function()
        return recording.report()

    return record


@pytest.fixture
def without_bytecode(monkeypatch):
    """Keep programs from caching bytecode. Under a file size limit, Python cuts it short and later imports fail."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
