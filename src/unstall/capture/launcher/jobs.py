"""Which job of a scheduler or launcher this process is a task of, as its environment tells."""

from __future__ import annotations

import enum
import os
import re
from dataclasses import dataclass, replace

from unstall.runfile.writer import host_name

ENVIRONMENT_JOB = "UNSTALL_JOB"


class Restarts(enum.Enum):
    """What it means when one task starts again, with the same command and no higher count of restarts."""

    COUNTED = enum.auto()
    """A second go within the job, because the scheduler would have counted a restart."""
    UNCOUNTED = enum.auto()
    """A restart."""
    IF_CUT_OFF = enum.auto()
    """A restart unless the task had finished, because a later job may have the same name."""
    NEVER = enum.auto()
    """Another job."""


@dataclass(frozen=True)
class Job:
    """One task of one job."""

    name: str
    """The same for all its tasks and restarts, and for all the elements of an array."""
    restarts: Restarts
    label: str
    """For the name of a folder."""
    element: str = ""
    """Of a job array."""
    restart: str = ""
    step: str = ""
    """The same for the tasks that were started together."""
    task: str = ""
    devices: str = ""
    """The accelerators that this task was given."""


_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
_LAUNCH_NAMES = ("TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_RANKS = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_TASKS = (*_RANKS, "SLURM_PROCID", "PBS_VNODENUM", "NODE_RANK", "PET_NODE_RANK", "JOB_COMPLETION_INDEX")
_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
# How the name of a pod ends: with its place in the job, or with the five characters that Kubernetes draws.
_POD_PLACE = re.compile(r"(_master|_worker)?_[0-9]+$")
_POD_DRAWN = re.compile(r"_[bcdfghjklmnpqrstvwxz2456789]{5}$")


def current(*, launchers: bool = True) -> Job | None:
    """None outside a job. Without `launchers`, a start by torchrun or mpirun alone is no job."""
    job = _of_scheduler() or _of_pod() or (_of_launcher() if launchers else None)
    if job is None:
        return None
    return replace(
        job,
        restarts=Restarts.NEVER if os.isatty(0) else job.restarts,  # someone has typed the command again
        label=re.sub(r"[^A-Za-z0-9._]+", "-", job.label).strip("-.")[:40] or "job",
        restart=_values(*_RESTART_COUNTS),
        step=_values("SLURM_STEP_ID", *_LAUNCH_NAMES, *_SIZES),
        # A pod that replaces another has a new name, but a rank may be the same on two hosts.
        task=_values(*_TASKS) + ("" if job.restarts is Restarts.IF_CUT_OFF else host_name()),
        devices=_values(*_DEVICES),
    )


def _of_scheduler() -> Job | None:
    get = os.environ.get
    restarts = Restarts.UNCOUNTED
    if number := get(ENVIRONMENT_JOB):
        scheduler, element = "named", ""
    elif number := get("SLURM_ARRAY_JOB_ID") or get("SLURM_JOB_ID") or get("SLURM_JOBID"):
        # Each element of an array has a job id of its own too.
        scheduler, element = "slurm", get("SLURM_ARRAY_TASK_ID", "")
        restarts = Restarts.COUNTED
    elif number := get("PBS_JOBID"):
        number, _, rest = number.partition(".")[0].partition("[")  # as in 123[4].server
        scheduler, element = "pbs", rest.rstrip("]")
    elif number := get("LSB_JOBID"):
        scheduler, element = "lsf", get("LSB_JOBINDEX", "").lstrip("0")
    elif (number := get("JOB_ID")) and (get("SGE_ROOT") or get("SGE_TASK_ID")):
        scheduler, element = "sge", get("SGE_TASK_ID", "").replace("undefined", "")
    else:
        return None
    return Job(f"{scheduler} {number}", restarts, "_".join(filter(None, [number, element])), element)


def _of_pod() -> Job | None:
    """Kubernetes names a pod after its job, and tells no more. A pod with a terminal is someone's workstation."""
    if not os.environ.get("KUBERNETES_SERVICE_HOST") or os.isatty(0):
        return None
    has_place = any(name in os.environ for name in _TASKS)
    name = _POD_DRAWN.sub("", host_name())
    name = _POD_PLACE.sub("", name) if has_place else name
    return Job(f"kubernetes {name}", Restarts.IF_CUT_OFF, name.replace("_", "-"))


def _of_launcher() -> Job | None:
    if not any(os.environ.get(name) for name in _RANKS) or not any(map(os.environ.get, _SIZES + _LAUNCH_NAMES)):
        return None
    return Job(f"launcher {_values(*_LAUNCH_NAMES)}", Restarts.NEVER, "job")


def _values(*names: str) -> str:
    """A variable that is not set counts as 0, as Slurm's count of restarts is not set before the first."""
    return " ".join(os.environ.get(name) or "0" for name in names)
