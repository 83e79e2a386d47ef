"""Run one trial in this process. As a program, this module is the fresh process that `process.py` starts."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import mmap
import os
import pickle
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from unstall.benchmarking.trials import batches, failures
from unstall.benchmarking.trials.job import (
    Factory,
    TrialJob,
    distribute_arguments,
    plain_settings,
    resolve_function,
    set_on_torch_loader,
    storable_settings,
)
from unstall.benchmarking.trials.loop import SyncedLoader, TrialLoop
from unstall.capture.launcher.recording import record_into
from unstall.capture.launcher.resources.monitor_client import MonitorConnection
from unstall.capture.session import try_inspect
from unstall.capture.sources.watched import watch
from unstall.common import page_cache
from unstall.common.errors import UsageError
from unstall.runfile.folder import write_trial
from unstall.runfile.trial import Trial, TrialPhase

HEARTBEAT_BYTES = 8
_ENDLESS_LENGTH = 10**15  # a dataset that repeats forever gives a `len()` above this


def run_trial(job: TrialJob, folder: Path, heartbeat: MutableSequence[int]) -> Trial:
    """Run the job, recording into `folder`. What the user's code raises becomes the trial's `error`."""
    runner = _TrialRunner(job, heartbeat)
    try:
        with record_into(folder, os.getpid(), precise=True) as monitor:
            runner.run(monitor)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - one configuration's failure must not end the others
        return replace(runner.trial, error=failures.describe_exception(error, runner.activity, runner.settings))
    return runner.trial


class _TrialRunner:
    """Builds and iterates over the loader, and adds to `trial` as it goes, so that a failure loses nothing."""

    def __init__(self, job: TrialJob, heartbeat: MutableSequence[int]) -> None:
        self.trial = job.trial
        self.activity = "Importing the file"
        """What is running, as the subject of an error message."""
        self.settings = plain_settings(job.arguments)
        """The unmasked settings, so that they can be masked in an error message."""
        self._job, self._heartbeat = job, heartbeat
        self._monitor = MonitorConnection(None)

    def run(self, monitor: MonitorConnection) -> None:
        job, self._monitor = self._job, monitor
        make_loader = Factory(resolve_function(job.factory), takes_dataset=job.dataset is not None)
        make_dataset = None if job.dataset is None else Factory(resolve_function(job.dataset))
        count_fn = None if job.count_fn is None else resolve_function(job.count_fn)
        sync_fn = None if job.sync_fn is None else resolve_function(job.sync_fn)
        self._heartbeat[0] = 0  # the imports are done, so the timeout applies from here
        self._give_arguments(make_loader, make_dataset)
        if self.trial.cold and self.trial.data:
            page_cache.evict(self.trial.data)
        _release_free_memory()
        dataset = () if make_dataset is None else (self._call_factory("dataset", make_dataset),)
        loader = self._call_factory("loader", make_loader, *dataset)
        if not hasattr(type(loader), "__iter__") and not hasattr(type(loader), "__getitem__"):
            returned = "nothing" if loader is None else f"an object of type {type(loader).__name__}"
            raise UsageError(f"{make_loader.name} returned {returned}. It must return something to iterate over.")
        if job.loader_settings is not None:
            self._record(knobs={**set_on_torch_loader(loader, job.loader_settings), **self.trial.knobs})
        rebuild = (lambda: make_loader(*dataset)) if isinstance(loader, Iterator) and not job.is_prebuilt else None
        watched = watch(SyncedLoader(loader, rebuild, sync_fn), self.trial.name, "train", count_fn)
        self._run_epochs(watched, _finite_length(loader))

    def _give_arguments(self, make_loader: Factory, make_dataset: Factory | None) -> None:
        all_factories = [make_loader] if make_dataset is None else [make_loader, make_dataset]
        distribute_arguments(self._job.arguments, all_factories)
        if self._job.loader_settings is not None:
            self._record(knobs=make_loader.take_loader_settings(self._job.loader_settings))
            _prepare_for_tuning()
        dataset_settings = {} if make_dataset is None else make_dataset.settings()
        self.settings = plain_settings({**dataset_settings, **make_loader.settings()})
        self._record(settings=storable_settings(self.settings))

    def _call_factory(self, trial_field: str, factory: Factory, *dataset: object) -> Any:
        self.activity = f"The factory {factory.name}"
        with self._measure_phase(lambda phase: self._record(**{trial_field: phase})):
            return factory(*dataset)

    def _run_epochs(self, loader: Any, length: int | None) -> None:
        self.activity = "The loader"
        limits = self.trial.limits
        loop = TrialLoop(limits, length, self._heartbeat, fingerprint=self._job.loader_settings is not None)
        epochs: list[TrialPhase] = []
        notes = list(self.trial.notes)
        while len(epochs) < limits.epochs and not loop.is_out_of_time:
            earlier_batches = loop.batch_count
            with self._measure_phase(epochs.append):
                loop.run_epoch(loader)
            if not loop.batch_count:
                raise UsageError("The loader gave no batch. Check its data, and whether drop_last leaves any.")
            if loop.batch_count == earlier_batches:
                epochs.pop()
                notes.append(f"The loader gave nothing after epoch {len(epochs)}. It cannot be iterated again.")
                break
        size = try_inspect(batches.measure_batch, loop.last_batch) or batches.BatchSize()
        loop.last_batch = None
        _release_free_memory()
        self._monitor.take_reading()
        ended_in_warmup = limits.asks_warmup and loop.warmup_batches is None
        self._record(
            notes=(*notes, loop.cut_note) if loop.cut_note else tuple(notes),
            epochs=tuple(epochs),
            settled=time.monotonic_ns(),
            warmup_batches=loop.batch_count if ended_in_warmup else loop.warmup_batches,
            length=length,
            batch_bytes=size.total_bytes,
            narrowings=size.narrower_dtypes,
            prints=loop.fingerprints,
        )

    @contextlib.contextmanager
    def _measure_phase(self, on_success: Callable[[TrialPhase], None]) -> Iterator[None]:
        cached = None if self.trial.data is None else page_cache.cached_fraction(self.trial.data)
        self._monitor.take_reading()
        start = time.monotonic_ns()
        yield
        seconds = (time.monotonic_ns() - start) / 1e9
        self._monitor.take_reading()
        on_success(TrialPhase(start, time.monotonic_ns(), seconds, cached))

    def _record(self, **fields: Any) -> None:
        self.trial = replace(self.trial, **fields)


def _prepare_for_tuning() -> None:
    """Seed the generators so that the data of two trials can be compared, and silence torch's advice on workers."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    random.seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)


def _finite_length(loader: Any) -> int | None:
    try:
        length = len(loader)
    except Exception:  # noqa: BLE001 - streams refuse it in many ways
        return None
    return length if length < _ENDLESS_LENGTH else None


def _release_free_memory() -> None:
    """Return free memory to the system. What the allocator keeps would hide a later allocation, or pass for a leak."""
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _main(folder: Path, job_file: int, heartbeat_file: int, stacks_file: int, lifeline: int) -> None:
    # When the benchmark dies, its end of this pipe closes, and SIGIO ends this process and its workers.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, the rest of the sweep survives
    failures.enable_stack_dumps(stacks_file)
    heartbeat = memoryview(mmap.mmap(heartbeat_file, HEARTBEAT_BYTES)).cast("q")
    del sys.argv[1:]  # the user's file may parse them as it is imported
    with open(job_file, "rb") as file:
        trial = pickle.load(file)
        try:
            job = pickle.load(file)
        except Exception as error:  # noqa: BLE001 - this imports the user's modules
            message = failures.describe_exception(error, "Passing the factory to its process", {})
            write_trial(folder, replace(trial, error=message))
            return
    write_trial(folder, run_trial(job, folder, heartbeat))  # type: ignore[arg-type]


if __name__ == "__main__":
    _main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
