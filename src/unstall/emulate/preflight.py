"""Checks before a run: what a workload needs, whether it can run here, and what would make its figures misleading."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator
from typing import NamedTuple

from unstall.capture.launcher.resources import machine
from unstall.common import units, words
from unstall.common.errors import UnstallError, UsageError
from unstall.emulate import schedule
from unstall.emulate.checkpoints import layout as checkpoint_layout
from unstall.emulate.checkpoints.checkpointer import check_checkpoints
from unstall.emulate.config.compose import ComposedWorkload
from unstall.emulate.config.workload import Workload
from unstall.emulate.config.writing import dump_yaml, workload_to_tree
from unstall.emulate.data import generation, layout, reading
from unstall.emulate.outputs import iostat
from unstall.emulate.ranks import Ranks
from unstall.emulate.storage import data_store

_LOADER_MODULES = {"pytorch": "torch", "tensorflow": "tensorflow"}
_FORMAT_MODULES = {"hdf5": "h5py", "jpeg": "PIL", "png": "PIL", "parquet": "pyarrow", "tfrecord": "google_crc32c"}
_UNSUPPORTED_LOADERS = {
    "dali": "NVIDIA DALI",
    "native_dali": "NVIDIA DALI",
    "custom": "a plug-in for DLIO's own classes",
}
# From these factors on, the throughput that DLIO derives from the configured sample size is clearly wrong.
_NOTABLE_READ_AMPLIFICATION = 2
_NOTABLE_SIZE_INFLATION = 1.5
# MLPerf Storage asks for a dataset of at least this many steps, and this many times the hosts' memory.
_MLPERF_MIN_STEPS = 500
_MLPERF_MEMORY_MULTIPLE = 5


class Requirement(NamedTuple):
    """A module that the run imports, with what needs it and what to do if it is missing."""

    module: str
    needed_by: str
    remedy: str


def check_workload(workload: Workload, ranks: Ranks, ranks_in_use: int | None = None) -> None:
    """Raise UnstallError on every rank if the workload would fail, before any work is done."""
    ranks.run_on_all(lambda: _check_back_ends(workload))
    ranks.run_on_all(lambda: _check_rank_count(workload, ranks_in_use or ranks.size))
    if workload.workflow.generate_data:
        ranks.run_on_first(lambda: generation.check_generation(workload))
    if workload.workflow.checkpoint:
        saves, loads = schedule.planned_saves(workload, ranks.size), schedule.planned_loads(workload)
        ranks.run_on_first(lambda: check_checkpoints(workload, ranks.size, saves, loads))


def list_requirements(workload: Workload) -> Iterator[Requirement]:
    """Yield the optional modules that the workload's phases import."""
    loader = workload.reader.data_loader
    if workload.workflow.train and (module := _LOADER_MODULES.get(loader)):
        remedy = f"pip install {module}, or pass ++workload.reader.data_loader=builtin"
        yield Requirement(module, f"reader.data_loader={loader}", remedy)
    if workload.workflow.checkpoint and workload.framework == "tensorflow":
        remedy = "pip install tensorflow, or pass ++workload.framework=pytorch, whose checkpoints need no library"
        yield Requirement("tensorflow", "A checkpoint with framework=tensorflow", remedy)
    for module, extra in _extras_by_module(workload).items():
        yield Requirement(module, "This workload's storage or format", f"pip install 'unstall[{extra}]'")


def workload_warnings(workload: Workload, ranks: int) -> Iterator[str]:
    """Yield the warnings that apply to the workload on any machine."""
    dataset, workflow = workload.dataset, workload.workflow
    if _reads_files(workload) or workflow.generate_data:
        drawn, asked = layout.mean_drawn_bytes(dataset), layout.sample_bytes(dataset)
        if drawn >= _NOTABLE_SIZE_INFLATION * asked:
            yield (
                f"dataset.record_length_bytes_stdev is so large that samples average {units.size(round(drawn))}, not "
                f"{units.size(round(asked))}. Scale it together with record_length_bytes."
            )
    if _reads_files(workload) and (factor := reading.read_amplification(workload)) >= _NOTABLE_READ_AMPLIFICATION:
        yield (
            f"Reading one sample of these {dataset.format} files reads {factor:,.0f} times its size, which "
            "the I/O throughput in summary.json leaves out. unstall's report gives what was really read."
        )
    saves = (schedule.checkpoint_steps(workload, epoch, ranks) for epoch in schedule.epoch_numbers(workload))
    if workflow.checkpoint and not any(saves) and not schedule.planned_loads(workload):
        remedy = (
            "Check checkpoint.checkpoint_after_epoch and steps_between_checkpoints."
            if workflow.train
            else "Set checkpoint.num_checkpoints_write or num_checkpoints_read."
        )
        yield f"workflow.checkpoint is on, but no checkpoint falls due. {remedy}"


def host_warnings(workload: Workload, ranks: Ranks) -> list[str]:
    """Return the warnings about cores and memory, each from the lowest rank that has it. All ranks must call this."""
    if not _reads_files(workload):
        return []
    cores_by_rank = ranks.all_gather(frozenset(machine.allowed_cores()))
    own_warnings = _warn_of_few_cores(workload, ranks, cores_by_rank), _warn_of_page_cache(workload, ranks)
    first_of_each_kind = (next(filter(None, kind), None) for kind in zip(*ranks.all_gather(own_warnings), strict=True))
    return [warning for warning in first_of_each_kind if warning]


def describe_dry_run(composed: ComposedWorkload, ranks: int | None) -> str:
    """Return the whole workload as YAML, with its needs as comments. `ranks` defaults to the fewest possible."""
    workload = composed.workload
    layout.check_dataset(workload.dataset)
    ranks = ranks or (checkpoint_layout.min_ranks(workload) if workload.workflow.checkpoint else 1)
    lines = [f"On {units.count(ranks, 'accelerator')}:", *(f"  {line}" for line in _describe_needs(workload, ranks))]
    lines += [f"Cannot run here: {problem}" for problem in _find_unavailable(workload)]
    lines += [f"Note: {note}" for note in (*composed.notes, *workload_warnings(workload, ranks))]
    comments = "\n".join("# " + words.printable(line) for line in lines)
    return f"{dump_yaml(workload_to_tree(workload, with_defaults=True))}\n{comments}"


def _reads_files(workload: Workload) -> bool:
    return workload.workflow.train and workload.reader.data_loader != "synthetic"


def _extras_by_module(workload: Workload) -> dict[str, str]:
    dataset, storage, workflow = workload.dataset, workload.storage, workload.workflow
    extras, folders = {}, [workload.checkpoint.checkpoint_folder] if workflow.checkpoint else []
    if workflow.generate_data or _reads_files(workload):
        folders += [dataset.data_folder, storage.storage_root]
        # The builtin loader does not decode images, and TensorFlow checks its own records.
        skips_decoding = dataset.format in layout.IMAGE_FORMATS and workload.reader.data_loader == "builtin"
        reads_without_module = skips_decoding or dataset.format == "tfrecord"
        if dataset.format in _FORMAT_MODULES and (workflow.generate_data or not reads_without_module):
            extras[_FORMAT_MODULES[dataset.format]] = "formats"
    if any(storage.storage_type == "s3" or folder.startswith("s3://") for folder in folders):
        extras["s3fs"] = "s3"
    return extras


def _find_unavailable(workload: Workload) -> Iterator[str]:
    """Yield a sentence for each back end or library that the workload needs and that cannot run here."""
    if workload.workflow.train and (name := _UNSUPPORTED_LOADERS.get(loader := workload.reader.data_loader)):
        yield f"reader.data_loader={loader} is {name}, which unstall cannot run. Choose pytorch, tensorflow or builtin."
    if workload.storage.storage_type == "aistore":
        yield "storage.storage_type=aistore is AIStore's own client, which unstall cannot run. Use its S3 endpoint."
    if (profiler := workload.profiling.profiler) in ("darshan", "tensorboard") and workload.workflow.profiling:
        yield f"profiling.profiler={profiler} cannot run in unstall. Choose iostat, or none."
    for module, needed_by, remedy in list_requirements(workload):
        if importlib.util.find_spec(module) is None:
            yield f"{needed_by} needs {module}, which is not installed. To go on: {remedy}."


def _check_back_ends(workload: Workload) -> None:
    if problems := list(_find_unavailable(workload)):
        raise UnstallError(" ".join(problems))
    if iostat.is_requested(workload):
        iostat.check_iostat(workload.profiling.iostat_devices)


def _check_rank_count(workload: Workload, ranks: int) -> None:
    for split in workload.read_splits:
        if not workload.steps(split, ranks):
            files, per_file = workload.dataset.files(split), workload.dataset.num_samples_per_file
            batch_size = workload.reader.batch(split)
            raise UsageError(
                f"dataset.num_files_{layout.SPLIT_KEYS[split]}={files} is too few for {units.count(ranks, 'rank')} "
                f"with batches of {batch_size}: they hold {files * per_file} samples, and one step takes "
                f"{batch_size * ranks}. Give at least {units.count(-(-batch_size * ranks // per_file), 'file')}."
            )
    wanted_steps = workload.train.total_training_steps
    if workload.workflow.train and wanted_steps > (steps := workload.steps("train", ranks)):
        raise UsageError(
            f"train.total_training_steps is {wanted_steps:,}, but the files give {steps:,} steps an epoch on "
            f"{units.count(ranks, 'rank')}. Lower it, or raise dataset.num_files_train."
        )
    if workload.workflow.checkpoint:
        checkpoint_layout.check_parallelism(workload, ranks)


def _warn_of_few_cores(workload: Workload, ranks: Ranks, cores_by_rank: list[frozenset[int]]) -> str | None:
    own_cores, readers = cores_by_rank[ranks.rank], workload.reader.read_threads
    sharing_ranks = [rank for rank in ranks.local_ranks if rank == ranks.rank or own_cores & cores_by_rank[rank]]
    available = len(own_cores) / len(sharing_ranks)
    if quota := machine.cpu_quota():
        available = min(available, quota.cores / len(ranks.local_ranks))
    if not 0 < available < readers:
        return None
    remedy = "Lower reader.read_threads" if readers > 1 else "Run fewer ranks on a host"
    return (
        f"Rank {ranks.rank} has {available:.2g} cores for {units.count(readers, 'reader')}, so the CPU "
        f"may limit it before the storage does. {remedy}, or give each rank more cores."
    )


def _warn_of_page_cache(workload: Workload, ranks: Ranks) -> str | None:
    host_bytes = layout.split_bytes(workload.dataset, "train") * len(ranks.local_ranks) // ranks.size
    uses_cache, memory = data_store(workload).is_local and not workload.reader.odirect, machine.memory_limit_bytes()
    if not uses_cache or not memory or host_bytes >= memory:
        return None
    return (
        f"The {units.size(host_bytes)} that {ranks.hosts[ranks.rank]} reads fit in its {units.size(memory)} of "
        "memory, so they may come from the page cache and not from the storage. "
        f"MLPerf asks for {_MLPERF_MEMORY_MULTIPLE} times the memory."
    )


def _describe_needs(workload: Workload, ranks: int) -> Iterator[str]:
    dataset, workflow = workload.dataset, workload.workflow
    if workflow.generate_data or workflow.train:
        splits = layout.SPLITS if workflow.generate_data else workload.read_splits
        files, size = sum(map(dataset.files, splits)), sum(layout.split_bytes(dataset, split) for split in splits)
        state = "to be generated" if workflow.generate_data else "which must exist"
        yield f"Data: {units.count(files, f'{dataset.format} file')}, about {units.size(size)} in all, {state}."
    try:
        _check_rank_count(workload, ranks)
    except UsageError as error:
        yield f"It would be refused: {error}"
        return
    if workflow.train:
        yield from _describe_training(workload, ranks)
    if workflow.checkpoint:
        size, files = checkpoint_layout.total_bytes(workload, ranks), checkpoint_layout.count_files(workload, ranks)
        saves, loads = len(schedule.planned_saves(workload, ranks)), len(schedule.planned_loads(workload))
        yield (
            f"Checkpoints: {saves:,} to write and {loads:,} to read, each {units.size(size)} "
            f"in {units.count(files, 'file')}. They take {units.size(size * saves)}."
        )
    modules = list(dict.fromkeys(requirement.module for requirement in list_requirements(workload)))
    if ranks > 1:
        modules.append("mpi4py")
    yield f"Libraries: {', '.join(modules) or 'none'}."


def _describe_training(workload: Workload, ranks: int) -> Iterator[str]:
    dataset, batch_size, epochs = workload.dataset, workload.reader.batch_size, workload.train.epochs
    steps, step_seconds = workload.planned_steps("train", ranks), workload.step_time("train").expected
    yield (
        f"Training: {units.count(epochs, 'epoch')} of {units.count(steps, 'step')}, with "
        f"{units.count(workload.reader.read_threads, 'reader')} a rank, and "
        f"{units.duration(epochs * steps * step_seconds)} of computation."
    )
    if step_seconds:
        rate = workload.metric.au * ranks * batch_size / step_seconds
        yield (
            f"For {100 * workload.metric.au:g}% utilisation the storage must deliver {units.number(rate)} samples/s, "
            f"or {units.size(round(rate * reading.read_bytes_per_sample(workload)))}/s."
        )
    if memory := machine.memory_limit_bytes():
        samples_for_memory = _MLPERF_MEMORY_MULTIPLE * memory / max(layout.sample_bytes(dataset), 1)
        min_samples = max(_MLPERF_MIN_STEPS * batch_size * ranks, samples_for_memory)
        min_files = math.ceil(min_samples / dataset.num_samples_per_file)
        yield f"With one host like this one, MLPerf's rules ask for at least {units.count(min_files, 'file')}."
