"""Send alerts to a file or to a function."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path

from unstall.common.errors import UnstallError, UsageError
from unstall.live.loop import Outlet
from unstall.live.status import Alert

_PEEK_BYTES = 1 << 16


class AlertFile(Outlet):
    """Appends one line of JSON for each. It is opened each time, so that it can be rotated."""

    def __init__(self, path: Path) -> None:
        self.name = f"writing to {path}"
        self._path = path.absolute()
        self._lead = b""
        try:
            if path.is_file() and path.stat().st_size:
                self._check_kind(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.is_fifo():
                path.open("ab").close()
        except OSError as error:
            raise UnstallError(f"Cannot write alerts to {path}: {error.strerror}. Choose a writable file.") from error

    def _check_kind(self, path: Path) -> None:
        with path.open("rb") as file:
            first = file.read(_PEEK_BYTES).removeprefix(b"\xef\xbb\xbf").strip().partition(b"\n")[0]
            file.seek(-1, os.SEEK_END)
            self._lead = b"" if file.read() == b"\n" else b"\n"
        if first and not first.startswith(b'{"'):
            raise UsageError(f"{path} is not a JSON Lines file, so alerts are not added to it. Choose another name.")

    def alert(self, alert: Alert) -> None:
        """In one write, so that the lines of two monitors do not mix."""
        with self._path.open("ab", buffering=0) as file:
            file.write(self._lead + json.dumps(dataclasses.asdict(alert)).encode() + b"\n")
        self._lead = b""


class Callback(Outlet):
    """Calls the user's function with each."""

    def __init__(self, function: Callable[[Alert], object]) -> None:
        self.name = f"the callback {getattr(function, '__name__', function)}"
        self._function = function

    def alert(self, alert: Alert) -> None:
        """The next reading waits for it."""
        self._function(alert)
