"""Generate a workload's dataset on all ranks at once: plan which files are missing, and write them in parallel."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

import numpy as np
import psutil
from numpy.typing import NDArray

from unstall.capture.launcher.resources.machine import allowed_cores
from unstall.common import units
from unstall.common.errors import UnstallError
from unstall.emulate.config.workload import Dataset, Workload
from unstall.emulate.data import formats, layout, marker
from unstall.emulate.data.formats.base import NewFile, RandomContent
from unstall.emulate.data.layout import SPLITS, FileSeries
from unstall.emulate.data.marker import Marker
from unstall.emulate.ranks import Ranks, run_forked
from unstall.emulate.storage import Store, data_store

ProgressCallback = Callable[[int, int, int], None]
"""It is called a few times a second with this rank's finished files, files to write, and bytes written."""

_DISK_BLOCK_BYTES = 4096
_PROGRESS_SECONDS = 0.2
_MAX_LOCAL_WRITERS = 16
_REMOTE_WRITERS = 8  # Uploads wait for the network, so the number of cores does not matter.
_SMALL_FILE_BYTES = 128 << 10  # Below this, a file's time goes to the interpreter, and threads do not help.
_MIN_FILES_PER_PROCESS = 256  # Fewer files do not pay for a fork.
_FILES, _BYTES = range(2)  # These index a writer's counters, which are plain integers so that processes can share them.


@dataclass(frozen=True, kw_only=True)
class _Plan:
    """What generation has to do in a data folder."""

    to_write: NDArray[np.bool_]
    """One flag for each file, training files first."""
    earlier: Marker | None
    replaces_earlier: bool = False
    is_foreign: bool = False
    """Whether someone else has already put all the files there."""


def check_generation(workload: Workload) -> None:
    """Raise UnstallError if `generate_dataset` would refuse, without changing anything."""
    _make_plan(data_store(workload), workload.dataset)


def generate_dataset(workload: Workload, ranks: Ranks, progress: ProgressCallback, warn: Callable[[str], None]) -> int:
    """Write the missing files together with the other ranks, and return the bytes that this rank wrote."""
    store = data_store(workload)
    unfinished, packed_flags = ranks.run_on_first(lambda: _prepare_folder(store, workload.dataset, warn))
    if unfinished is None:
        return 0
    positions = np.flatnonzero(np.unpackbits(packed_flags))[ranks.rank :: ranks.size].copy()
    written_bytes = _write_files(workload, store, positions, ranks, progress)
    ranks.run_on_first(lambda: marker.save_marker(store, replace(unfinished, finished=True)))
    return written_bytes


def remove_dataset(workload: Workload) -> None:
    """Remove the files that unstall generated, if they are this workload's dataset. Only one rank may call this."""
    store = data_store(workload)
    generated = marker.load_marker(store)
    if generated and not marker.describe_differences(generated.dataset, workload.dataset):
        marker.remove_generated(store, generated)


def _make_plan(store: Store, dataset: Dataset) -> _Plan:
    layout.check_dataset(dataset)
    earlier, file_count = marker.load_marker(store), dataset.num_files_train + dataset.num_files_eval
    splits = [layout.split_series(dataset, split) for split in SPLITS]
    present = {series: _find_present(store, series) for split in splits for series in split}
    missing = ~np.concatenate([np.all([present[series] for series in split], axis=0) for split in splits])
    resumes = earlier is not None and earlier.dataset == marker.normalise_dataset(dataset)
    if resumes and not missing.any():
        return _Plan(to_write=missing, earlier=earlier)

    overwritten = marker.find_overwritten(store, earlier) if earlier else set()
    own_series = layout.all_series(earlier.dataset) if earlier else []
    paths = (series.path(int(number)) for series, flags in present.items() for number in np.flatnonzero(flags))
    foreign = next((path for path in paths if path in overwritten or not _is_in_series(path, own_series)), None)
    if foreign is None:
        to_write = missing if resumes else np.ones(file_count, bool)
        plan = _Plan(to_write=to_write, earlier=earlier, replaces_earlier=earlier is not None and not resumes)
        _check_free_space(store, dataset, plan)
        return plan
    if foreign in overwritten:
        raise UnstallError(
            f"{store.path(foreign)} was changed or copied after unstall generated it, so unstall will not write "
            f"over this dataset. Delete {units.count(len(overwritten), 'such file')}, or change dataset.data_folder."
        )
    present_count = sum(int(present[data_series].sum()) for data_series, *_ in splits)
    if present_count < file_count:
        raise UnstallError(
            f"{store.root} has {present_count:,} of the {units.count(file_count, 'file')} to generate, and unstall did "
            f"not make {store.path(foreign)}. Move or delete what is there, or choose another dataset.data_folder."
        )
    return _Plan(to_write=np.zeros(file_count, bool), earlier=earlier, is_foreign=True)


def _find_present(store: Store, series: FileSeries) -> NDArray[np.bool_]:
    """Return a flag for each file of the series that says whether anything has its name."""
    present = np.zeros(series.count, bool)
    for folder in series.folders() if series.count else ():
        for name in store.list_folder(store.path(folder)):
            if (number := series.parse_number(folder, name.rstrip("/"))) is not None:
                present[number] = True
    return present


def _is_in_series(path: str, candidates: list[FileSeries]) -> bool:
    folder, _, name = path.rpartition("/")
    return any(series.parse_number(folder, name) is not None for series in candidates)


def _check_free_space(store: Store, dataset: Dataset, plan: _Plan) -> None:
    needed, free = _disk_bytes(dataset, int(plan.to_write.sum())), store.free_bytes()
    if free is None or needed <= free:
        return
    if plan.earlier and plan.replaces_earlier:
        old = plan.earlier.dataset
        free += _disk_bytes(old, sum(int(_find_present(store, FileSeries(old, split)).sum()) for split in SPLITS))
    if needed > free:
        raise UnstallError(
            f"The dataset needs about {units.size(needed)}, but {store.root} has {units.size(free)} free. "
            "Lower dataset.num_files_train, or choose another dataset.data_folder."
        )


def _disk_bytes(dataset: Dataset, file_count: int) -> int:
    index_blocks = len(layout.split_series(dataset, "train")) - 1
    return file_count * (math.ceil(layout.file_bytes(dataset) / _DISK_BLOCK_BYTES) + index_blocks) * _DISK_BLOCK_BYTES


def _prepare_folder(
    store: Store, dataset: Dataset, warn: Callable[[str], None]
) -> tuple[Marker | None, NDArray[np.uint8]]:
    """Save an unfinished marker and make the folders. Return the marker, and one bit for each file to write.

    The marker is None if there is nothing to do.
    """
    plan = _make_plan(store, dataset)
    earlier, packed_flags = plan.earlier, np.packbits(plan.to_write)
    if plan.is_foreign:
        warn(f"{store.root} already has all the files, and unstall did not make them. They are kept as they are.")
        return None, packed_flags
    if earlier and earlier.finished and not plan.replaces_earlier and not plan.to_write.any():
        return None, packed_flags
    if layout.effective_compression(dataset) != dataset.compression:
        warn(f"The format {dataset.format} has no {dataset.compression} compression, so the files are not compressed.")
    if earlier and plan.replaces_earlier:
        marker.remove_generated(store, earlier)
    folders = layout.all_folders(dataset) if store.is_local else []
    own_folders = set(earlier.made_folders if earlier else ())
    own_folders.update(folder for folder in folders if not os.path.isdir(store.path(folder)))
    unfinished = Marker(
        finished=False, dataset=marker.normalise_dataset(dataset), made_folders=tuple(sorted(own_folders))
    )
    store.make_folder(store.root)
    marker.save_marker(store, unfinished)
    for folder in folders:
        store.make_folder(store.path(folder))
    return unfinished, packed_flags


def _write_files(
    workload: Workload, store: Store, positions: NDArray[np.intp], ranks: Ranks, progress: ProgressCallback
) -> int:
    dataset = workload.dataset
    if workload.reader.write_threads > 1:
        return _write_on_threads(store, dataset, positions, workload.reader.write_threads, ranks, progress)
    writer_count = _count_writers(dataset, store, len(ranks.local_ranks))
    # For these files, threads would only queue for the interpreter's lock, or for h5py's.
    if store.is_local and (layout.file_bytes(dataset) < _SMALL_FILE_BYTES or dataset.format == "hdf5"):
        process_count = min(writer_count, len(positions) // _MIN_FILES_PER_PROCESS)
        if process_count > 1 and ranks.size == 1:  # Not every MPI survives a fork.
            return _write_in_processes(store, dataset, positions, process_count, progress)
        writer_count = 1
    return _write_on_threads(store, dataset, positions, writer_count, ranks, progress)


def _count_writers(dataset: Dataset, store: Store, local_ranks: int) -> int:
    """Return how many writers fit this rank's share of the cores, and of half the free memory."""
    core_share = min(len(allowed_cores()), (os.cpu_count() or 1) // local_ranks, _MAX_LOCAL_WRITERS)
    # The other formats are streamed. These hold several copies of an image or of a row group.
    group_rows = min(dataset.parquet.row_group_size, dataset.num_samples_per_file)
    samples_held = {"parquet": 8 * group_rows, "jpeg": 3, "png": 3}.get(dataset.format, 0)
    memory_share = psutil.virtual_memory().available / 2 / local_ranks
    fit_in_memory = math.floor(memory_share / max(1, samples_held * layout.mean_drawn_bytes(dataset)))
    return max(1, min(core_share if store.is_local else _REMOTE_WRITERS, fit_in_memory))


def _write_on_threads(
    store: Store, dataset: Dataset, positions: NDArray[np.intp], count: int, ranks: Ranks, progress: ProgressCallback
) -> int:
    counters, stop = [0, 0], threading.Event()
    writer = _FileWriter(store, dataset, positions, counters, stop.is_set)

    def wait_briefly() -> bool:
        done, running = wait(futures, _PROGRESS_SECONDS, FIRST_EXCEPTION)
        for future in done:
            future.result()
        return not running

    with ThreadPoolExecutor(count, "unstall-generate") as pool:
        try:
            futures = [pool.submit(writer.write_files) for _ in range(count)]
            finished = False
            while not finished:  # The ranks poll in step, so that a failure on one stops them all.
                finished = all(ranks.all_gather(ranks.run_on_all(wait_briefly)))
                progress(counters[_FILES], len(positions), counters[_BYTES])
        finally:
            stop.set()
    return counters[_BYTES]


def _write_in_processes(
    store: Store, dataset: Dataset, positions: NDArray[np.intp], count: int, progress: ProgressCallback
) -> int:
    parent = os.getpid()
    counters = [memoryview(mmap.mmap(-1, 16)).cast("q") for _ in range(count)]

    def write_part(part: Ranks) -> None:
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())

        def should_stop() -> bool:
            return stop.is_set() or os.getppid() != parent

        with contextlib.suppress(CancelledError):
            _FileWriter(store, dataset, positions[part.rank :: count], counters[part.rank], should_stop).write_files()

    def total(counter: int) -> int:
        return sum(process_counters[counter] for process_counters in counters)

    run_forked(write_part, count, lambda: progress(total(_FILES), len(positions), total(_BYTES)))
    if total(_FILES) < len(positions):
        raise UnstallError(f"A process that was writing to {store.root} was told to stop. Run again to resume.")
    return total(_BYTES)


class _FileWriter:
    """Writes the files at the given positions and counts them. Several threads may call `write_files` at once."""

    def __init__(
        self,
        store: Store,
        dataset: Dataset,
        positions: NDArray[np.intp],
        counters: list[int] | memoryview,
        should_stop: Callable[[], bool],
    ) -> None:
        self._store, self._dataset, self._positions = store, dataset, iter(positions)
        self._counters, self._should_stop = counters, should_stop
        self._shape_at = layout.draw_shapes(dataset)
        self._series = {split: layout.split_series(dataset, split) for split in SPLITS}
        self._lock = threading.Lock()

    def write_files(self) -> None:
        while not self._should_stop():
            with self._lock:
                position = next(self._positions, None)
            if position is None:
                return
            self._write_file(int(position))

    def _paths_at(self, position: int) -> list[str]:
        train_count = self._dataset.num_files_train
        if position < train_count:
            return [self._store.path(series.path(position)) for series in self._series["train"]]
        return [self._store.path(series.path(position - train_count)) for series in self._series["valid"]]

    def _write_file(self, position: int) -> None:
        dataset, paths, counted_bytes = self._dataset, self._paths_at(position), 0

        def count_bytes() -> None:
            nonlocal counted_bytes
            if self._should_stop():
                raise CancelledError
            written_bytes = sum(file.tell() for file in (output, *indexes))
            with self._lock:
                self._counters[_BYTES] += written_bytes - counted_bytes
            counted_bytes = written_bytes

        # The files close in reverse order, so a data file never appears before its indexes.
        with contextlib.ExitStack() as stack:
            output, *indexes = (stack.enter_context(self._store.create_atomic(path)) for path in paths)
            content = RandomContent(dataset, position, count_bytes)
            try:
                formats.WRITERS[dataset.format](
                    NewFile(dataset, position, self._shape_at(position), content, output, indexes)
                )
            except MemoryError as error:
                raise UnstallError(
                    f"There is too little memory to make {paths[0]}. Lower reader.write_threads, the size of a "
                    "sample, or dataset.parquet.row_group_size."
                ) from error
            except (ValueError, RuntimeError) as error:
                raise UnstallError(f"Cannot make {paths[0]}: {error}. Check the workload's dataset keys.") from error
            count_bytes()
        with self._lock:
            self._counters[_FILES] += 1
