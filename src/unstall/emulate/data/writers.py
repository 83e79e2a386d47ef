"""Write one rank's files, on threads or in forked processes."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, ThreadPoolExecutor, wait

import numpy as np
import psutil
from numpy.typing import NDArray

from unstall.capture.launcher.limits import cores
from unstall.common.errors import UnstallError
from unstall.emulate import forked
from unstall.emulate.config.workload import Dataset, Workload
from unstall.emulate.data import formats, sizes
from unstall.emulate.data.content import Content, Draft
from unstall.emulate.data.names import SPLITS, series_of
from unstall.emulate.ranks import Ranks
from unstall.emulate.stores import Store

Progress = Callable[[int, int, int], None]
"""Takes the rank's files done, its files to write and its bytes so far, a few times a second."""

_REPORT_SECONDS = 0.2
_MOST_WRITERS, _REMOTE_THREADS = 16, 8
_SMALL_FILE = 128 << 10
_FILES_WORTH_A_PROCESS = 256
_FILES, _BYTES = range(2)


def write(workload: Workload, store: Store, positions: NDArray[np.intp], ranks: Ranks, progress: Progress) -> int:
    """Collective. Returns the bytes that this rank wrote."""
    dataset, asked = workload.dataset, workload.reader.write_threads
    count = asked if asked > 1 else _writers(dataset, store, len(ranks.neighbours))
    # Threads would only queue for the interpreter's lock, or for h5py's.
    if asked <= 1 and store.is_local and (sizes.file_bytes(dataset) < _SMALL_FILE or dataset.format == "hdf5"):
        processes = min(count, len(positions) // _FILES_WORTH_A_PROCESS)
        if processes > 1 and ranks.size == 1:  # not every MPI survives a fork
            return _in_processes(store, dataset, positions, processes, progress)
        count = 1
    return _on_threads(store, dataset, positions, count, ranks, progress)


def _writers(dataset: Dataset, store: Store, neighbours: int) -> int:
    wanted = (
        min(len(cores()), (os.cpu_count() or 1) // neighbours, _MOST_WRITERS) if store.is_local else _REMOTE_THREADS
    )
    rows = min(dataset.parquet.row_group_size, dataset.num_samples_per_file)
    held = sizes.drawn_bytes(dataset) * {"parquet": 8 * rows, "jpeg": 3, "png": 3}.get(dataset.format, 0)
    return max(1, min(wanted, math.floor(psutil.virtual_memory().available / 2 / neighbours / max(1, held))))


def _on_threads(
    store: Store, dataset: Dataset, positions: NDArray[np.intp], threads: int, ranks: Ranks, progress: Progress
) -> int:
    tally, stop = [0, 0], threading.Event()
    writer = _Writer(store, dataset, positions, tally, stop.is_set)
    with ThreadPoolExecutor(threads, "unstall-generate") as pool:
        try:
            running = [pool.submit(writer.write_files) for _ in range(threads)]
            finished = False
            while not finished:  # in step with the other ranks, so that one's failure stops them all
                finished = all(ranks.all_gather(ranks.agree(lambda: _all_done(running))))
                progress(tally[_FILES], len(positions), tally[_BYTES])
        finally:
            stop.set()
    return tally[_BYTES]


def _all_done(running: list[Future[None]]) -> bool:
    done, left = wait(running, _REPORT_SECONDS, FIRST_EXCEPTION)
    for future in done:
        future.result()
    return not left


def _in_processes(store: Store, dataset: Dataset, positions: NDArray[np.intp], count: int, progress: Progress) -> int:
    tallies, parent = memoryview(mmap.mmap(-1, 16 * count)).cast("q"), os.getpid()

    def write_part(part: Ranks) -> None:
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        own, tally = positions[part.rank :: count], tallies[2 * part.rank :]
        with contextlib.suppress(CancelledError):
            _Writer(store, dataset, own, tally, lambda: stop.is_set() or os.getppid() != parent).write_files()

    def report() -> None:
        progress(sum(tallies[_FILES::2]), len(positions), sum(tallies[_BYTES::2]))

    forked.run(write_part, count, report)
    if sum(tallies[_FILES::2]) < len(positions):
        raise UnstallError(f"A process that was writing to {store.root} was told to stop. Run again to resume.")
    return sum(tallies[_BYTES::2])


class _Writer:
    """One process's files, which its threads take in turn. It adds the files and the bytes to `tally`."""

    def __init__(
        self,
        store: Store,
        dataset: Dataset,
        positions: NDArray[np.intp],
        tally: list[int] | memoryview,
        is_stopped: Callable[[], bool],
    ) -> None:
        self._store, self._dataset, self._positions = store, dataset, iter(positions)
        self._shape_at, self._series = sizes.shapes(dataset), [series_of(dataset, split) for split in SPLITS]
        self._lock = threading.Lock()
        self._tally, self._is_stopped = tally, is_stopped

    def write_files(self) -> None:
        while not self._is_stopped():
            with self._lock:
                position = next(self._positions, None)
            if position is None:
                return
            self._write_file(int(position))

    def _write_file(self, position: int) -> None:
        dataset, counted = self._dataset, 0
        is_eval = position >= dataset.num_files_train
        number = position - is_eval * dataset.num_files_train
        paths = [self._store.path(series.path(number)) for series in self._series[is_eval]]

        def count() -> None:
            nonlocal counted
            if self._is_stopped():
                raise CancelledError
            before, counted = counted, sum(file.tell() for file in files)
            with self._lock:
                self._tally[_BYTES] += counted - before

        # They close in reverse, so a data file never appears before its indexes.
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(self._store.create_whole(path)) for path in paths]
            content = Content(dataset, position, count)
            try:
                formats.WRITERS[dataset.format](
                    Draft(dataset, position, self._shape_at(position), content, files[0], files[1:])
                )
            except MemoryError as error:
                raise UnstallError(
                    f"There is too little memory to make {paths[0]}. Lower reader.write_threads, the size of a "
                    "sample, or dataset.parquet.row_group_size."
                ) from error
            except (ValueError, RuntimeError) as error:
                raise UnstallError(f"Cannot make {paths[0]}: {error}. Check the workload's dataset keys.") from error
            count()
        with self._lock:
            self._tally[_FILES] += 1
