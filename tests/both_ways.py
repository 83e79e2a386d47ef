"""Hold a profiled run of a program against a plain one."""

import difflib
import os
import re
import subprocess
import sys

from support import TESTS, profile

PROGRAMS = TESTS / "differential" / "programs"
# This loads each pickle of each folder where unstall cannot be imported, and calls or reads what was in it.
LOADING = """
import pathlib, pickle, sys
sys.modules["unstall"] = None
from observing import seed_all, use
for folder in ("plain", "profiled"):
    for path in sorted(pathlib.Path(folder).glob("*.pickle")):
        value = pickle.loads(path.read_bytes())
        seed_all()
        print(path.name, use(value))
    print("end of the folder")
"""


def assert_same(tmp_path, program, *arguments, options=(), status=0):
    """Assert that a program has the same output, status and pickles when it is profiled, and return that run.

    The programs print their batches and their random state, and send their stderr to stdout.
    """
    env = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "PYTHONPATH": f"{PROGRAMS}{os.pathsep}{program.parent}"}

    def python(*words, cwd):
        command = [sys.executable, *map(str, words)]
        return subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)

    folders = tmp_path / "plain", tmp_path / "profiled"
    for folder in folders:
        folder.mkdir()
    plain = python(program, *arguments, cwd=folders[0])
    assert plain.returncode == status and plain.stdout, plain.stdout + plain.stderr
    profiled = profile(tmp_path / "run", *options, program, *arguments, cwd=folders[1], env=env, status=None)
    without_addresses = (re.sub(r"0x[0-9a-f]+", "", done.stdout).splitlines() for done in (plain, profiled))
    differences = list(difflib.unified_diff(*without_addresses, n=1))
    assert not differences, "\n".join(differences[:60])
    assert profiled.status == status and "unstall: warning" not in profiled.stderr, profiled.stderr
    if list(folders[1].glob("*.pickle")):
        loaded = python("-c", LOADING, cwd=tmp_path)
        assert loaded.returncode == 0, loaded.stderr
        from_plain, from_profiled, _ = loaded.stdout.split("end of the folder\n")
        assert from_profiled == from_plain
    return profiled
