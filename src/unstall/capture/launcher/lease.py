"""The temporary folder that lives as long as a run; `session.Session` says what it is for."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from unstall.capture.session import WARNING_TOKEN


@contextlib.contextmanager
def held() -> Iterator[str]:
    """The lease's path, or "" if there is no room for one."""
    lease = ""
    try:
        try:
            lease = tempfile.mkdtemp(prefix="unstall-")
            Path(lease, WARNING_TOKEN).touch()
        except OSError:
            remove(lease)
            lease = ""
        yield lease
    finally:
        remove(lease)


def saw_failure(lease: str) -> bool:
    """Whether some process has warned that its recording failed."""
    return bool(lease) and Path(lease).is_dir() and not Path(lease, WARNING_TOKEN).exists()


def remove(lease: str) -> None:
    """Remove a lease, and nothing else that its folder may hold."""
    if lease:
        with contextlib.suppress(OSError):
            Path(lease, WARNING_TOKEN).unlink(missing_ok=True)
            Path(lease).rmdir()
