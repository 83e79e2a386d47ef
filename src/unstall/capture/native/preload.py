"""Make a process that has yet to start load the library of `--io`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from unstall.capture import session
from unstall.common.errors import UnstallError

_LIBRARY = Path(__file__).with_name("libunstall_io.so")


def preload_variables() -> dict[str, str]:
    """Return the environment variables that preload the library. Raise UnstallError if there is no library."""
    if sys.platform != "linux":
        raise UnstallError("--io needs Linux. Leave it out here.")
    if not _LIBRARY.is_file():
        raise UnstallError(
            "--io needs a small C library, and no C compiler was found when unstall was installed. Install one, such "
            "as gcc, and then unstall again, with pip's --force-reinstall --no-deps --no-cache-dir."
        )
    if " " in str(_LIBRARY):  # LD_PRELOAD cannot quote a space, but the search path may have one
        entries = {"LD_PRELOAD": _LIBRARY.name, "LD_LIBRARY_PATH": str(_LIBRARY.parent)}
    else:
        entries = {"LD_PRELOAD": str(_LIBRARY)}
    lists = {name: os.pathsep.join(filter(None, [entry, os.environ.get(name)])) for name, entry in entries.items()}
    return {**lists, session.ENVIRONMENT_IO: "1"}


def restart_with_preload() -> None:
    """Replace this process with the same command and the library loaded, unless it is loaded already."""
    if not os.environ.get(session.ENVIRONMENT_IO):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **preload_variables()})
