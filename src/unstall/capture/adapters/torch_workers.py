"""A DataLoader's worker processes."""

from __future__ import annotations

import functools
import os
import sys
from collections import deque
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from unstall.capture import session
from unstall.capture.adapters import torch_graph, torch_hand_off
from unstall.capture.graph.nodes import Node
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.recorder import workers
from unstall.capture.recorder.process import ProcessRecorder, current_recorder
from unstall.capture.recorder.workers import current_worker
from unstall.capture.sampler.loader_state import LoaderState
from unstall.capture.sampler.stacks import calls_collate
from unstall.capture.session import try_inspect
from unstall.capture.snapshots.generators import Generators
from unstall.capture.snapshots.inspector import CLOSELY_WATCHED_EPOCHS
from unstall.runfile.codes import UNKNOWN

# torch's and torchdata's `_worker_loop` take these at the same places.
_QUEUE_ARGUMENT, _WORKER_ID_ARGUMENT, _WORKER_COUNT_ARGUMENT = 3, 10, 11


def _create_fetcher(create_fetcher: Callable[..., Any], kind: Any, dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    create = functools.partial(create_fetcher, kind, dataset, *args, **kwargs)
    if not isinstance(worker := current_worker(), Worker) or worker.is_producing:
        return create()
    fetcher = tap.open(create) if (tap := worker.new_tap(dataset)) else create()
    worker.time_fetcher(fetcher)
    return fetcher


def _fetch(fetch: Callable[[Any, Any], Any], fetcher: Any, index: Any) -> Any:
    worker = current_worker()
    if not isinstance(worker, Worker) or worker.fetcher != id(fetcher):  # a dataset may read a loader of its own
        return fetch(fetcher, index)
    return worker.fetch(fetch, fetcher, index)


def plan(loader: Any, node: Node | None, process: Any) -> tuple[LoaderState, dict[str, Any]] | None:
    """A `workers.Plan`, once it has the loader whose `__iter__` this thread is in."""
    recorder = current_recorder()
    account = recorder.sampler.local.thread.loader if recorder is not None else None
    if account is None or process._target.__name__ != "_worker_loop" or len(process._args) <= _WORKER_COUNT_ARGUMENT:
        return None
    usual_items = torch_hand_off.usual_items(loader)
    return account, {
        "adapter": __name__,
        "worker": process._args[_WORKER_ID_ARGUMENT],
        "workers": process._args[_WORKER_COUNT_ARGUMENT],
        "path": node.path if node else (),
        "inbox": torch_hand_off.time_receiving(process._args[_QUEUE_ARGUMENT], usual_items),
        "usual_items": usual_items,
    }


class Worker(workers.Worker):
    """It also follows each batch to the trainer, and compares the random generators."""

    def __init__(self, recorder: ProcessRecorder, fields: dict[str, Any], process: Any, *, forked: bool) -> None:
        super().__init__(recorder, fields, process, forked=forked)
        self._tap: torch_graph.Tap | None = None
        self._generators: Generators | None = None
        self._parts: tuple[object, object] = (None, None)  # the dataset and the collate function
        self._usual_items = fields["usual_items"]
        self._collating = 0
        self.fetcher: int | None = None
        """The id of this epoch's. A reference would keep its open files past the epoch."""
        self._fetches: deque[torch_hand_off.Fetch | None] = deque()
        torch_hand_off.time_sending(process._args[_QUEUE_ARGUMENT], fields["inbox"], self._fetches, recorder)
        hook_function(sys.modules["torch.utils.data.dataloader"]._DatasetKind.create_fetcher, _create_fetcher)

    def new_tap(self, dataset: object) -> torch_graph.Tap | None:
        """For this epoch, unless the trainer has no node for the loader."""
        self._tap = (
            try_inspect(torch_graph.Tap, self.consumer_node, dataset, self.concurrency)
            if self.consumer_node.path
            else None
        )
        return self._tap

    @session.guarded
    def time_fetcher(self, fetcher: Any) -> None:
        """Time this epoch's fetcher."""
        self.begin_epoch()
        if self._tap is not None:
            self._tap.attach(fetcher)
        collate, counts_items, account = fetcher.collate_fn, fetcher.auto_collation, self.loader_state
        self._parts = (fetcher.dataset, collate)

        @calls_collate
        def timed_collate(items: Any) -> Any:
            self._collating = monotonic_ns()
            account.items = len(items) if counts_items and type(items) is list else UNKNOWN
            return collate(items)

        fetcher.collate_fn = timed_collate
        self.fetcher = id(fetcher)
        hook_function(type(fetcher).fetch, _fetch)

    def fetch(self, fetch: Callable[[Any, Any], Any], fetcher: Any, index: Any) -> Any:
        """Produce one batch."""
        if self._tap is None:
            return self.produce(fetch, fetcher, index)
        return self.produce(self._tap.in_worker, fetch, fetcher, index)

    def hand_off(self, start: int, done: int, notable: bool) -> None:
        items = self.loader_state.items
        timed = done and (notable or items != self._usual_items)
        self._fetches.append((items, start, self._collating, done) if timed else None)

    @session.guarded
    def look(self, batch: object) -> None:
        super().look(batch)
        if self.batches_made > 1 or self.epoch >= CLOSELY_WATCHED_EPOCHS:
            return
        drawn = try_inspect(self._generators.compare) if self._generators else None
        self._generators = None if self.batches_made else try_inspect(Generators, *self._parts)
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        self.recorder.writer.event("setup", cores=cores, generators=drawn or [])
