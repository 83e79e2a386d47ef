"""Remember in a run folder which job it belongs to, and which of the job's tasks have recorded there.

Each fact is an empty file that is named by a digest. So a task learns all it needs from a few look-ups, however many
tasks there are, and no value from the environment is stored.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from unstall.capture.launcher.jobs import Job, Restarts
from unstall.runfile.events import JobTask

_PREFIX = ".unstall-job-"
_HIDDEN_VALUE = re.compile(r"\*\*\*(?![0-9a-f]{4})")  # masked, and without a digest
_PYTHON_CODE = re.compile(r"(?<!\S)(?:-m [A-Za-z_][\w.]*|[^\s=]+\.py)(?!\S)")
_MAX_COMMAND_LENGTH = 4000


class Member:
    """One task of a job, with the masked command that it runs. Unless it `shares`, no other task joins its run."""

    def __init__(self, job: Job, command: Sequence[str], *, shares: bool) -> None:
        self.job, self.shares = job, shares
        whole = (job.name, job.element, shares)
        self._array = _name("array", job.name)
        self._job = _name("job", *whole)
        self._restart = _name("restart", *whole, job.restart)
        self._step = _name("step", *whole, job.restart, job.step)
        self._task = _name("task", *whole, job.restart, job.step, job.task)
        self._finished = _name("finished", *whole, job.restart, job.step, job.task)
        self._devices = _name("devices", *whole, job.restart, job.devices)
        self._command = _name("command", *whole, *command)
        line = " ".join(command)
        self._program = _name("program", *whole, *_program_of(line))
        self.hides_values = _HIDDEN_VALUE.search(line) is not None
        """Whether another command may look the same. A digest of the whole would let a short secret be guessed."""
        self.task = JobTask(
            job=self._program.removeprefix(_PREFIX),
            restart=job.restart,
            counts_restarts=job.restarts is Restarts.COUNTED,
            command=line[:_MAX_COMMAND_LENGTH],
        )

    def is_in_step(self, folder: Path) -> bool:
        """Whether other tasks that were started together with this one have recorded there."""
        return _has(folder, self._step) and not _has(folder, self._task)

    def is_in_restart(self, folder: Path) -> bool:
        """Whether the folder has this job's run, but only from before its last restart."""
        return _has(folder, self._job) and not _has(folder, self._restart)

    def continues(self, folder: Path) -> bool:
        """Whether this is a restart of a program that the job has run there, or another task of a step there.

        A restart may have other arguments, such as the checkpoint to resume from.
        """
        return (self.is_in_restart(folder) and _has(folder, self._program)) or self.is_in_step(folder)

    def resumes(self, folder: Path, *, retries: bool) -> bool:
        """Whether the job has run this command there, and this is its restart or, with `retries`, a second go."""
        is_cut_off = not _has(folder, self._finished)
        return (
            self.has_run_in(folder)
            and {
                Restarts.COUNTED: retries and not self.hides_values and _has(folder, self._devices),
                Restarts.UNCOUNTED: is_cut_off or not self.hides_values,
                Restarts.IF_CUT_OFF: is_cut_off,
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
        for name in (self._array, self._job, self._command, self._devices, self._step, self._restart, self._task):
            (folder / name).touch()
        (folder / self._program).touch()

    def finish(self, folder: Path) -> None:
        """Note that this task needs no restart."""
        if self.job.restarts in (Restarts.IF_CUT_OFF, Restarts.UNCOUNTED):
            with contextlib.suppress(OSError):
                (folder / self._finished).touch()


def markers(folder: Path) -> list[Path]:
    """All the files in which the folder remembers its job."""
    return list(folder.glob(_PREFIX + "[0-9a-f]" * 16))


def _program_of(command: str) -> list[str]:
    """The names of its Python scripts and modules; else that of its first word, or of the script of a shell."""
    words = command.split()
    code = _PYTHON_CODE.findall(command) or words[: 2 if words and words[0].endswith("sh") else 1]
    return list(map(os.path.basename, code))


def _has(folder: Path, name: str) -> bool:
    return os.path.exists(folder / name)


def _name(*facts: object) -> str:
    return _PREFIX + hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
