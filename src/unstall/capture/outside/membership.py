"""Remember in a run folder which job it belongs to, and which of the job's tasks have recorded there.

Each fact is an empty file that is named by a digest. So a task learns all it needs from a few look-ups, however many
tasks there are, and no value from the environment is stored.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from unstall.capture.outside.jobs import Job, Restarts

_PREFIX = ".unstall-job-"


class Member:
    """One task of a job, with the command that it runs. Unless it `shares`, no other task joins its run."""

    def __init__(self, job: Job, command: Sequence[str], *, shares: bool) -> None:
        self.job, self.shares = job, shares
        whole = (job.name, job.element, shares)
        self._array = _name("array", job.name)
        self._job = _name("job", *whole)
        self._restart = _name("restart", *whole, job.restart)
        self._step = _name("step", *whole, job.restart, job.step)
        self._task = _name("task", *whole, job.restart, job.step, job.task)
        self._finished = _name("finished", *whole, job.restart, job.step, job.task)
        self._command = _name("command", *whole, *command)

    def continues(self, folder: Path) -> bool:
        """Whether the folder has this job's run, and this is a restart of the job or another task of a step there."""
        if not _has(folder, self._job):
            return False
        return not _has(folder, self._restart) or (_has(folder, self._step) and not _has(folder, self._task))

    def resumes(self, folder: Path, *, retries: bool) -> bool:
        """Whether the job has run this command there, and this is its restart or, with `retries`, a second go."""
        return (
            self.has_run_in(folder)
            and {
                Restarts.COUNTED: retries,
                Restarts.UNCOUNTED: True,
                Restarts.IF_CUT_OFF: not _has(folder, self._finished),
                Restarts.NEVER: False,
            }[self.job.restarts]
        )

    def has_run_in(self, folder: Path) -> bool:
        """Whether the job has run this command there."""
        return _has(folder, self._command)

    def is_in_array_with(self, folder: Path) -> bool:
        """Whether the folder has the run of another element of the same job array."""
        return bool(self.job.element) and _has(folder, self._array) and not _has(folder, self._job)

    def enter(self, folder: Path) -> None:
        """Note that this task records there. The order is such that no task is misled by a part of these facts."""
        for name in (self._array, self._job, self._command, self._step, self._restart, self._task):
            (folder / name).touch()

    def finish(self, folder: Path) -> None:
        """Note that this task needs no restart."""
        if self.job.restarts is Restarts.IF_CUT_OFF:
            with contextlib.suppress(OSError):
                (folder / self._finished).touch()


def markers(folder: Path) -> list[Path]:
    """All the files in which the folder remembers its job."""
    return list(folder.glob(_PREFIX + "[0-9a-f]" * 16))


def _has(folder: Path, name: str) -> bool:
    return os.path.exists(folder / name)


def _name(*facts: object) -> str:
    return _PREFIX + hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
