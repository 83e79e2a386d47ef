"""Carry out one job in this process."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import time
from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from unstall.benchmarking import batches, data_files, factories, failures, knobs
from unstall.benchmarking.factories import Factory
from unstall.benchmarking.job import Job
from unstall.benchmarking.loop import Loop, Synced
from unstall.capture import session, watching
from unstall.capture.monitored import Line
from unstall.capture.recording import recorded_into
from unstall.common.errors import UsageError
from unstall.runfile.trial import Mark, Trial

_ENDLESS = 10**15  # as a repeated dataset says of itself


def drive(job: Job, folder: Path, beat: MutableSequence[int]) -> Trial:
    """Record into `folder`. What the user's code raises becomes the trial's `error`."""
    driver = _Driver(job, beat)
    try:
        with recorded_into(folder, os.getpid(), closely=True) as line:
            driver.run(line)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - one configuration's failure must not end the others
        return replace(driver.trial, error=failures.describe(error, driver.doing, driver.settings))
    return driver.trial


class _Driver:
    def __init__(self, job: Job, beat: MutableSequence[int]) -> None:
        self.trial = job.trial
        self.doing = "Importing the file"
        self.settings = factories.as_plain(job.arguments)
        self._job, self._beat = job, beat
        self._line = Line(None)

    def run(self, line: Line) -> None:
        job, self._line = self._job, line
        make = Factory(factories.resolve(job.factory), fed=job.dataset is not None)
        make_dataset = None if job.dataset is None else Factory(factories.resolve(job.dataset))
        count_fn, sync_fn = (
            None if named is None else factories.resolve(named) for named in (job.count_fn, job.sync_fn)
        )
        self._beat[0] = 0
        makers = [make, *filter(None, [make_dataset])]
        factories.share_out(job.arguments, makers)
        if job.knobs is not None:
            self._keep(knobs=knobs.pass_to(make, job.knobs))
            knobs.prepare()
        self.settings = factories.as_plain({k: v for one in makers[::-1] for k, v in one.settings().items()})
        self._keep(settings=factories.storable(self.settings))
        if self.trial.cold and self.trial.data:
            data_files.evict(self.trial.data)
        _release_free_memory()
        dataset = () if make_dataset is None else (self._build("dataset", make_dataset),)
        loader = self._build("loader", make, *dataset)
        if not hasattr(type(loader), "__iter__") and not hasattr(type(loader), "__getitem__"):
            what = "nothing" if loader is None else f"an object of type {type(loader).__name__}"
            raise UsageError(f"{make.name} returned {what}. It must return something to iterate over.")
        if job.knobs is not None:
            self._keep(knobs={**knobs.set_on(loader, job.knobs), **self.trial.knobs})
        remake = (lambda: make(*dataset)) if isinstance(loader, Iterator) and not job.live else None
        watched = watching.watch(Synced(loader, remake, sync_fn), self.trial.name, "train", count_fn)
        self._iterate(watched, _length(loader))

    def _build(self, what: str, factory: Factory, *dataset: object) -> Any:
        self.doing = f"The factory {factory.name}"
        with self._marked(lambda mark: self._keep(**{what: mark})):
            return factory(*dataset)

    def _iterate(self, loader: Any, length: int | None) -> None:
        self.doing, limits = "The loader", self.trial.limits
        loop = Loop(limits, length, self._beat, printing=self._job.knobs is not None)
        marks: list[Mark] = []
        notes = []
        while len(marks) < limits.epochs and not loop.is_over:
            done = loop.done
            with self._marked(marks.append):
                loop.epoch(loader)
            if not loop.done:
                raise UsageError("The loader gave no batch. Check its data, and whether drop_last leaves any.")
            if loop.done == done:
                marks.pop()
                notes.append(f"The loader gave nothing after epoch {len(marks)}. It cannot be iterated again.")
                break
        batch_bytes, narrowings = session.optional(batches.weigh, loop.batch) or (None, ())
        loop.batch = None
        _release_free_memory()
        self._line.take_reading()
        self._keep(
            notes=(*self.trial.notes, *notes, *filter(None, [loop.note])),
            epochs=tuple(marks),
            settled=time.monotonic_ns(),
            warmup_batches=loop.done if limits.asks_warmup and loop.warmup is None else loop.warmup,
            length=length,
            batch_bytes=batch_bytes,
            narrowings=narrowings,
            prints=loop.prints,
        )

    @contextlib.contextmanager
    def _marked(self, keep: Callable[[Mark], None]) -> Iterator[None]:
        cached = None if self.trial.data is None else data_files.cached_fraction(self.trial.data)
        self._line.take_reading()
        start = time.monotonic_ns()
        yield
        seconds = (time.monotonic_ns() - start) / 1e9
        self._line.take_reading()
        keep(Mark(start, time.monotonic_ns(), seconds, cached))

    def _keep(self, **fields: Any) -> None:
        self.trial = replace(self.trial, **fields)


def _length(loader: Any) -> int | None:
    try:
        length = len(loader)
    except Exception:  # noqa: BLE001 - streams refuse it in many ways
        return None
    return length if length < _ENDLESS else None


def _release_free_memory() -> None:
    """Memory that the allocator merely keeps would hide a later allocation, or pass for a leak."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
