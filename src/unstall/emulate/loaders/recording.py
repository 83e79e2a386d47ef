"""Record an emulation's loaders into the run, in the same way as the loaders of a profiled program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from unstall.capture import session
from unstall.capture.recorder import workers
from unstall.capture.recorder.epoch import Epoch
from unstall.capture.recorder.loader import LoaderRecorder
from unstall.capture.recorder.process import current_recorder
from unstall.capture.recorder.workers import expect_workers
from unstall.capture.sampler.loader_state import LoaderState
from unstall.emulate.loaders.shard import Loader, Shard
from unstall.runfile.events import EMULATED


class RecordedLoader:
    """Wraps a loader so that its epochs are timed, if this process is recording."""

    def __init__(self, loader: Loader, shard: Shard) -> None:
        self._loader = loader
        self._loader_recorder = _create_loader_recorder(shard)

    def epoch(self, number: int) -> Iterator[int]:
        if self._loader_recorder is None or self._loader_recorder.recorder.closed:
            return self._loader.epoch(number)
        epoch = Epoch(self._loader_recorder, next)
        return map(epoch.pull, repeat(epoch.open(self._loader.epoch, number)))

    def close(self) -> None:
        self._loader.close()


def record_as_worker(index: int, worker_count: int) -> contextlib.AbstractContextManager[None]:
    """Record the process that is started in the block as a worker of the loader that this thread is in."""

    def plan(_: object) -> tuple[LoaderState, dict[str, Any]] | None:
        loader = recorder.sampler.local.thread.loader if (recorder := current_recorder()) else None
        fields = {"adapter": workers.__name__, "worker": index, "workers": worker_count, "path": ()}
        return None if loader is None else (loader, fields)

    workers.hook_processes()
    return expect_workers(plan)


@session.guarded
def _create_loader_recorder(shard: Shard) -> LoaderRecorder | None:
    if (recorder := current_recorder()) is None:
        return None
    data_loader, batch_size = shard.workload.reader.data_loader, shard.batch_size
    loader_recorder = LoaderRecorder(
        recorder,
        rank=shard.rank,
        key=f"{EMULATED}{shard.split}",
        name=f"{shard.workload.model.name} {shard.split}",
        role="train" if shard.split == "train" else "eval",
        library={"pytorch": "torch", "tensorflow": "tensorflow"}.get(data_loader),
        shuffled=shard.is_shuffled,
        batch_size=batch_size,
        num_workers=shard.worker_count if data_loader != "tensorflow" else None,
        prefetch_factor=shard.prefetch_factor if shard.worker_count else None,
        persistent_workers=True,
        iterable=False,
    )
    loader_recorder.count_fn = lambda _: batch_size
    loader_recorder.state.has_workers = bool(shard.worker_count)
    return loader_recorder
