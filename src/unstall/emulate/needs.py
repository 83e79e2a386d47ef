"""What a workload needs, and whether it can run here. Nothing in this module touches the data."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from typing import NamedTuple

from unstall.common import units
from unstall.common.errors import UnstallError, UsageError
from unstall.emulate import data
from unstall.emulate.checkpoints import sizes as checkpoint_sizes
from unstall.emulate.config.workload import Workload
from unstall.emulate.outputs import iostat

_FRAMEWORKS = {"pytorch": "torch", "tensorflow": "tensorflow"}
_OTHER_LOADERS = {"dali": "NVIDIA DALI", "native_dali": "NVIDIA DALI", "custom": "a plug-in for DLIO's own classes"}
_USE_BUILTIN = "++workload.reader.data_loader=builtin"


class Library(NamedTuple):
    """A module that the run imports, and what to do without it."""

    module: str
    purpose: str
    remedy: str

    @property
    def is_installed(self) -> bool:
        """Without importing it."""
        return importlib.util.find_spec(self.module.partition(".")[0]) is not None


def libraries(workload: Workload) -> Iterator[Library]:
    """For the phases that are on."""
    loader = workload.reader.data_loader
    if workload.workflow.train and (module := _FRAMEWORKS.get(loader)):
        yield Library(module, f"reader.data_loader={loader}", f"pip install {module}, or pass {_USE_BUILTIN}")
    if workload.workflow.checkpoint and workload.framework == "tensorflow":
        remedy = "pip install tensorflow, or pass ++workload.framework=pytorch, whose checkpoints need no library"
        yield Library("tensorflow", "A checkpoint with framework=tensorflow", remedy)
    extras = data.needs(workload)
    in_bucket = workload.storage.storage_type == "s3" or workload.checkpoint.checkpoint_folder.startswith("s3://")
    extras += [("s3fs", "s3")] * (workload.workflow.checkpoint and in_bucket)
    for module, extra in dict.fromkeys(extras):
        yield Library(module, "This workload's storage or format", f"pip install 'unstall[{extra}]'")


def unavailable(workload: Workload) -> Iterator[str]:
    """A sentence for each back end that it names and that cannot run here."""
    if workload.workflow.train and (name := _OTHER_LOADERS.get(loader := workload.reader.data_loader)):
        yield f"reader.data_loader={loader} is {name}, which unstall cannot run. Choose pytorch, tensorflow or builtin."
    if workload.storage.storage_type == "aistore":
        yield "storage.storage_type=aistore is AIStore's own client, which unstall cannot run. Use its S3 endpoint."
    if (profiler := workload.profiling.profiler) in ("darshan", "tensorboard") and workload.workflow.profiling:
        yield f"profiling.profiler={profiler} cannot run in unstall. Choose iostat, or none."
    for library in libraries(workload):
        if not library.is_installed:
            yield f"{library.purpose} needs {library.module}, which is not installed. To go on: {library.remedy}."


def uses_iostat(workload: Workload) -> bool:
    """Whether `iostat.json` is asked for."""
    return workload.workflow.profiling and workload.profiling.profiler == "iostat"


def check_back_ends(workload: Workload) -> None:
    """Raises UnstallError, naming those that cannot run."""
    if missing := list(unavailable(workload)):
        raise UnstallError(" ".join(missing))
    if uses_iostat(workload):
        iostat.check(workload.profiling.iostat_devices)


def check_ranks(workload: Workload, ranks: int) -> None:
    """Raises UsageError if the workload does not fit so many."""
    for split in workload.read_splits:
        key, batch = "train" if split == "train" else "eval", workload.reader.batch(split)
        files, per_file = workload.dataset.files(split), workload.dataset.num_samples_per_file
        if not workload.steps(split, ranks):
            raise UsageError(
                f"dataset.num_files_{key}={files} is too few for {units.count(ranks, 'rank')} with batches of {batch}: "
                f"they hold {files * per_file} samples, and one step takes {batch * ranks}. "
                f"Give at least {units.count(-(-batch * ranks // per_file), 'file')}."
            )
    if workload.workflow.train and (limit := workload.train.total_training_steps) > (
        had := workload.steps("train", ranks)
    ):
        raise UsageError(
            f"train.total_training_steps is {limit:,}, but the files give {had:,} steps an epoch on "
            f"{units.count(ranks, 'rank')}. Lower it, or raise dataset.num_files_train."
        )
    if workload.workflow.checkpoint:
        checkpoint_sizes.check(workload, ranks)
