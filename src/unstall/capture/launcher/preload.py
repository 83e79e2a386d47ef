"""Have a process that is yet to start load the library of `--io`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from unstall.capture import session
from unstall.common.errors import UnstallError

_LIBRARY = Path(session.__file__).with_name("native") / "libunstall_io.so"


def variables() -> dict[str, str]:
    """To add to its environment. Raises UnstallError if there is no library."""
    if sys.platform != "linux":
        raise UnstallError("--io needs Linux. Leave it out here.")
    if not _LIBRARY.is_file():
        raise UnstallError(
            "--io needs a small C library, and no C compiler was found when unstall was installed. Install one, such "
            "as gcc, and then unstall again, with pip's --force-reinstall --no-deps --no-cache-dir."
        )
    # LD_PRELOAD has no way to quote a space, but the search path has no need to.
    by_name = " " in str(_LIBRARY)
    added = (
        {"LD_PRELOAD": _LIBRARY.name, "LD_LIBRARY_PATH": str(_LIBRARY.parent)}
        if by_name
        else {"LD_PRELOAD": str(_LIBRARY)}
    )
    joined = {name: os.pathsep.join(filter(None, [value, os.environ.get(name)])) for name, value in added.items()}
    return {**joined, session.ENVIRONMENT_IO: "1"}


def restart() -> None:
    """Become the same command with the library loaded, unless this is that already."""
    if not os.environ.get(session.ENVIRONMENT_IO):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **variables()})
