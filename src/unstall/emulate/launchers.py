"""`--launchers`: write scripts with the names of DLIO's commands, for wrappers such as MLPerf's that call those."""

from __future__ import annotations

import os
import re
import shlex
import sys
from pathlib import Path

from unstall.common.errors import UnstallError, UsageError
from unstall.runfile import ownership
from unstall.runfile.folder import write_atomically

_HEADER = b"#!/bin/sh\n# Written by unstall.\n"
_SUBCOMMANDS = {
    "dlio_benchmark": "emulate",
    "dlio_benchmark_query": "emulate",
    "dlio_postprocessor": "emulate postprocess",
}
# `-m` would put the working folder first on the path, where a file of the user's could stand in for a library.
_START_UNSTALL = "import sys; sys.path[:] = filter(None, sys.path); from unstall.cli import main; main()"


def write_launchers(folder: Path) -> list[Path]:
    """Write the scripts, which start this Python, and return their paths. Only unstall's own are replaced."""
    paths = [folder / name for name in _SUBCOMMANDS]
    try:
        for path in paths:
            if os.path.lexists(path) and not ownership.is_ours(path, re.escape(_HEADER)):
                raise UsageError(f"{path} exists, and unstall did not write it. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            command = f'exec {shlex.join([sys.executable, "-c", _START_UNSTALL])} {_SUBCOMMANDS[path.name]} "$@"\n'
            write_atomically(path, _HEADER + os.fsencode(command))
            path.chmod(0o755)
    except OSError as error:
        raise UnstallError(f"Cannot write to {folder}: {error.strerror}. Choose a writable folder.") from error
    return paths
