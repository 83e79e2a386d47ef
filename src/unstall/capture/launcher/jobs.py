"""Recognise the scheduled job that this process belongs to, and remember in a run folder who has recorded there.

A folder remembers each fact as an empty marker file that is named by a digest. So a task learns all it needs from a
few look-ups, however many tasks there are, and no value from the environment is stored.
"""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from unstall.runfile.events import JobTask
from unstall.runfile.writer import host_name

ENVIRONMENT_JOB = "UNSTALL_JOB"

_RESTART_VARIABLES = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
_LAUNCH_VARIABLES = ("TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_TASK_VARIABLES = (
    *_RANK_VARIABLES,
    "SLURM_PROCID",
    "PBS_VNODENUM",
    "NODE_RANK",
    "PET_NODE_RANK",
    "JOB_COMPLETION_INDEX",
)
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
# A pod's name ends with its index in the job, or with five characters that Kubernetes draws at random.
_POD_INDEX_SUFFIX = re.compile(r"(_master|_worker)?_[0-9]+$")
_POD_RANDOM_SUFFIX = re.compile(r"_[bcdfghjklmnpqrstvwxz2456789]{5}$")
_MAX_LABEL_CHARS = 40  # keeps a folder's name readable

_MARKER_PREFIX, _DIGEST_CHARS = ".unstall-job-", 16
_MASK_WITHOUT_DIGEST = re.compile(r"\*\*\*(?![0-9a-f]{4})")
_PYTHON_SCRIPT_OR_MODULE = re.compile(r"(?<!\S)(?:-m [A-Za-z_][\w.]*|[^\s=]+\.py)(?!\S)")
_MAX_COMMAND_CHARS = 4000  # every task's system stream stores the command


class RepeatMeaning(enum.Enum):
    """What it means when a task starts again with the same command and the same restart count."""

    RETRY = enum.auto()
    """It is a second attempt within the job, because the scheduler would have counted a restart."""
    RESTART = enum.auto()
    """It is a restart, which this scheduler does not count."""
    RESTART_IF_UNFINISHED = enum.auto()
    """It is a restart unless the task had finished, because a later job may have the same name."""
    NEW_JOB = enum.auto()


@dataclass(frozen=True)
class Job:
    """A job of a scheduler or a launcher, as one of its tasks sees it."""

    name: str
    """This is equal for all tasks and restarts of the job, and for all elements of an array."""
    repeat_meaning: RepeatMeaning
    label: str
    """A short form of the name that can be part of a folder's name."""
    array_element: str = ""
    restart: str = ""
    step: str = ""
    """This is equal for the tasks that were started together."""
    task: str = ""
    devices: str = ""
    """The accelerators that this task was given."""


def current_job(*, launchers: bool = True) -> Job | None:
    """Return the job that the environment describes, if any. Without `launchers`, torchrun or mpirun alone is none."""
    job = _detect_scheduler_job() or _detect_kubernetes_job() or (_detect_launcher_job() if launchers else None)
    if job is None:
        return None
    # One rank may exist on two hosts, so the host is part of a task. But a pod that replaces another has a new name.
    host = "" if job.repeat_meaning is RepeatMeaning.RESTART_IF_UNFINISHED else host_name()
    return replace(
        job,
        repeat_meaning=RepeatMeaning.NEW_JOB if os.isatty(0) else job.repeat_meaning,  # someone typed it again
        label=re.sub(r"[^A-Za-z0-9._]+", "-", job.label).strip("-.")[:_MAX_LABEL_CHARS] or "job",
        restart=_join_variables(*_RESTART_VARIABLES),
        step=_join_variables("SLURM_STEP_ID", *_LAUNCH_VARIABLES, *_SIZE_VARIABLES),
        task=_join_variables(*_TASK_VARIABLES) + host,
        devices=_join_variables(*_DEVICE_VARIABLES),
    )


def _detect_scheduler_job() -> Job | None:
    get = os.environ.get
    repeat_meaning = RepeatMeaning.RESTART
    if job_id := get(ENVIRONMENT_JOB):
        scheduler, element = "named", ""
    # Each element of a Slurm array has a job id of its own, so the array's id comes first.
    elif job_id := get("SLURM_ARRAY_JOB_ID") or get("SLURM_JOB_ID") or get("SLURM_JOBID"):
        scheduler, element = "slurm", get("SLURM_ARRAY_TASK_ID", "")
        repeat_meaning = RepeatMeaning.RETRY
    elif job_id := get("PBS_JOBID"):
        job_id, _, rest = job_id.partition(".")[0].partition("[")  # as in 123[4].server
        scheduler, element = "pbs", rest.rstrip("]")
    elif job_id := get("LSB_JOBID"):
        scheduler, element = "lsf", get("LSB_JOBINDEX", "").lstrip("0")
    elif (job_id := get("JOB_ID")) and (get("SGE_ROOT") or get("SGE_TASK_ID")):
        scheduler, element = "sge", get("SGE_TASK_ID", "").replace("undefined", "")
    else:
        return None
    return Job(f"{scheduler} {job_id}", repeat_meaning, f"{job_id}_{element}" if element else job_id, element)


def _detect_kubernetes_job() -> Job | None:
    """Derive the job from the pod's name, which is all that Kubernetes gives."""
    if not os.environ.get("KUBERNETES_SERVICE_HOST") or os.isatty(0):  # a pod with a terminal is a workstation
        return None
    name = _POD_RANDOM_SUFFIX.sub("", host_name())
    if any(variable in os.environ for variable in _TASK_VARIABLES):
        name = _POD_INDEX_SUFFIX.sub("", name)
    return Job(f"kubernetes {name}", RepeatMeaning.RESTART_IF_UNFINISHED, name.replace("_", "-"))


def _detect_launcher_job() -> Job | None:
    if any(map(os.environ.get, _RANK_VARIABLES)) and any(map(os.environ.get, _SIZE_VARIABLES + _LAUNCH_VARIABLES)):
        return Job(f"launcher {_join_variables(*_LAUNCH_VARIABLES)}", RepeatMeaning.NEW_JOB, "job")
    return None


def _join_variables(*names: str) -> str:
    """Join the variables' values. An unset one counts as 0, as Slurm's restart count is unset before the first."""
    return " ".join(os.environ.get(name) or "0" for name in names)


class JobMember:
    """One task of a job, with the masked command that it runs. Without `shares_run`, no other task joins its run."""

    def __init__(self, job: Job, command: Sequence[str], *, shares_run: bool) -> None:
        self.job, self.shares_run = job, shares_run
        line = " ".join(command)
        self.has_hidden_values = _MASK_WITHOUT_DIGEST.search(line) is not None
        """Whether another command may look the same. A digest of the typed one would let a short secret be guessed."""
        # The names of the marker files, from the widest group that this task belongs to down to the task itself.
        identity = (job.name, job.array_element, shares_run)
        self._array = _marker_name("array", job.name)
        self._job = _marker_name("job", *identity)
        self._program = _marker_name("program", *identity, *_program_names(line))
        self._command = _marker_name("command", *identity, *command)
        self._restart = _marker_name("restart", *identity, job.restart)
        self._devices = _marker_name("devices", *identity, job.restart, job.devices)
        self._step = _marker_name("step", *identity, job.restart, job.step)
        self._task = _marker_name("task", *identity, job.restart, job.step, job.task)
        self._finished = _marker_name("finished", *identity, job.restart, job.step, job.task)
        self.task = JobTask(
            job=self._program.removeprefix(_MARKER_PREFIX),
            restart=job.restart,
            counts_restarts=job.repeat_meaning is RepeatMeaning.RETRY,
            command=line[:_MAX_COMMAND_CHARS],
        )

    def has_peers_in(self, folder: Path) -> bool:
        """Return whether tasks that were started together with this one have recorded there, and this one has not."""
        return os.path.exists(folder / self._step) and not os.path.exists(folder / self._task)

    def ran_command_in(self, folder: Path) -> bool:
        """Return whether the job has run this very command there."""
        return os.path.exists(folder / self._command)

    def continues_run_in(self, folder: Path) -> bool:
        """Return whether this task is a peer of those in the folder, or a counted restart of their program.

        A restart may have other arguments, such as the checkpoint to resume from.
        """
        is_restart = self._has_only_earlier_starts(folder) and os.path.exists(folder / self._program)
        return is_restart or self.has_peers_in(folder)

    def repeats_run_in(self, folder: Path, *, allow_retry: bool) -> bool:
        """Return whether the job ran this command there, and this is an uncounted restart or an allowed retry."""
        if not self.ran_command_in(folder):
            return False
        is_unfinished = not os.path.exists(folder / self._finished)
        match self.job.repeat_meaning:
            case RepeatMeaning.RETRY:
                return allow_retry and not self.has_hidden_values and os.path.exists(folder / self._devices)
            case RepeatMeaning.RESTART:
                return is_unfinished or not self.has_hidden_values
            case RepeatMeaning.RESTART_IF_UNFINISHED:
                return is_unfinished
            case RepeatMeaning.NEW_JOB:
                return False

    def would_replace_own_job(self, folder: Path) -> bool:
        """Return whether the folder holds the run of a peer, an earlier start, or another element of the same array."""
        is_same_array = bool(self.job.array_element) and os.path.exists(folder / self._array)
        is_other_element = is_same_array and not os.path.exists(folder / self._job)
        return is_other_element or self._has_only_earlier_starts(folder) or self.has_peers_in(folder)

    def mark_entered(self, folder: Path) -> None:
        """Remember that this task records there. In this order, no task is misled by seeing only the first markers."""
        for name in (self._array, self._job, self._command, self._devices, self._step, self._restart, self._task):
            (folder / name).touch()
        (folder / self._program).touch()

    def mark_finished(self, folder: Path) -> None:
        """Remember that this task needs no restart."""
        if self.job.repeat_meaning in (RepeatMeaning.RESTART, RepeatMeaning.RESTART_IF_UNFINISHED):
            with contextlib.suppress(OSError):
                (folder / self._finished).touch()

    def _has_only_earlier_starts(self, folder: Path) -> bool:
        return os.path.exists(folder / self._job) and not os.path.exists(folder / self._restart)


def list_job_markers(folder: Path) -> list[Path]:
    """Return the marker files in which the folder remembers its job."""
    return list(folder.glob(_MARKER_PREFIX + "[0-9a-f]" * _DIGEST_CHARS))


def _program_names(command: str) -> list[str]:
    """Return the names of a command's Python scripts and modules, or else of its executable and any shell script."""
    words = command.split()
    is_shell = bool(words) and words[0].endswith("sh")
    paths = _PYTHON_SCRIPT_OR_MODULE.findall(command) or words[: 2 if is_shell else 1]
    return list(map(os.path.basename, paths))


def _marker_name(*facts: object) -> str:
    return _MARKER_PREFIX + hashlib.sha256(ascii(facts).encode()).hexdigest()[:_DIGEST_CHARS]
