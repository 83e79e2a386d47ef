"""Grain's datasets and its DataLoader, with their threads and worker processes."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from unstall.capture import session, versions
from unstall.capture.adapters import grain_graph, outermost
from unstall.capture.graph import binding, describing, nodes
from unstall.capture.graph.beside import Beside
from unstall.capture.graph.nodes import Node
from unstall.capture.hooks.in_place import bind_arguments, hook_function
from unstall.capture.recorder import workers
from unstall.capture.recorder.process import ProcessRecorder, current_recorder
from unstall.capture.recorder.workers import current_worker, expect_workers
from unstall.capture.sampler.loader_state import LoaderState
from unstall.capture.session import try_inspect
from unstall.capture.sources import iterators
from unstall.capture.sources.iterators import time_iterator


class _Opening(threading.local):
    depth = 0


_opening = _Opening()
_plans: Beside[tuple[LoaderState, dict[str, Any]]] = Beside()
"""For each dataset, and then iterator, that stands for one worker process."""


def adapt(module: ModuleType) -> None:
    """Hook `grain`, unless that is a module of the program's own."""
    if not hasattr(module, "IterDataset"):
        return

    init_subclass = module.IterDataset.__init_subclass__.__func__

    def __init_subclass__(cls: type, /, **kwargs: Any) -> None:
        init_subclass(cls, **kwargs)
        _hook_datasets(cls)

    for kind in (module.MapDataset, module.IterDataset, module.DataLoader):
        describing.note_sites(kind)
        _hook_datasets(kind)
    module.IterDataset.__init_subclass__ = classmethod(__init_subclass__)
    if versions.is_known("grain"):
        workers.hook_processes()
        prefetch = sys.modules["grain._src.python.dataset.transformations.process_prefetch"]
        hook_function(prefetch.ProcessPrefetchDatasetIterator.start_prefetch, _start_worker)


@session.guarded
def _hook_datasets(kind: Any) -> None:
    hook_function(vars(kind).get("__iter__"), _iterate)
    for subclass in kind.__subclasses__():
        _hook_datasets(subclass)


def _iterate(method: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    original, worker = bind_arguments(method, args, kwargs), current_worker()
    is_worker_s = isinstance(worker, Worker) and worker.is_starting and not _opening.depth
    if is_worker_s and outermost.is_called_by("grain"):
        return worker.open(original, dataset)  # type: ignore[union-attr]
    if _opening.depth or outermost.is_called_by("grain"):
        return _bound(original, dataset)
    name, settings = grain_graph.name_of(dataset), functools.partial(grain_graph.settings, dataset)
    if outermost.is_inside() and current_recorder() is None:  # in another library's worker
        return _open(original, dataset, None)
    if (epoch := outermost.new_epoch(dataset, "grain", name, settings)) is None:
        return _bound(original, dataset)
    iterator = epoch.open(lambda _: _open(original, dataset, epoch.loader.state), None)
    return time_iterator(iterator, epoch)


def _open(original: Callable[[Any], Any], dataset: Any, account: LoaderState | None, **apart: int) -> Any:
    """Describe the whole pipeline, and then have its iterators made."""
    consumer = nodes.anchor()
    known = consumer is not None and versions.is_known("grain")
    found = try_inspect(grain_graph.describe, dataset, consumer, apart) if consumer and known else None
    if found is None:
        return _bound(original, dataset)
    top, shards = found
    for shard, fields in shards if account is not None else ():
        _plans.keep(shard, (account, {"adapter": __name__, **fields}))  # type: ignore[arg-type]
    iterator = top.run(_bound, original, dataset)
    if binding.node_of(iterator) is None:
        _bind(iterator, top)
    return iterator


def _bound(original: Callable[[Any], Any], dataset: Any) -> Any:
    _opening.depth += 1
    try:
        iterator = original(dataset)
    finally:
        _opening.depth -= 1
    if (plan := _plans.get(id(dataset))) is not None:
        _plans.keep(iterator, plan)
    elif (node := grain_graph.iterating(dataset)) is not None and binding.node_of(iterator) is None:
        _bind(iterator, node)
    return iterator


@session.guarded
def _bind(iterator: object, node: Node) -> None:
    binding.bind(iterator, node)
    iterators.hook_next(type(iterator))


def _start_worker(original: Callable[[Any], Any], iterator: Any) -> Any:
    if (plan := _plans.get(id(iterator))) is None:
        return original(iterator)
    with expect_workers(lambda _: plan):
        return original(iterator)


class Worker(workers.Worker):
    """Its main thread reads the pipeline as a training loop would."""

    def __init__(self, recorder: ProcessRecorder, fields: dict[str, Any], process: Any, *, forked: bool) -> None:
        super().__init__(recorder, fields, process, forked=forked)
        self.shows_batches = fields["batched"]
        self.advance: Callable[[Any], Any] = next

    def open(self, original: Callable[[Any], Any], dataset: Any) -> Any:
        """`iter(dataset)`."""
        _hook_datasets(sys.modules["grain"].IterDataset)  # a class that was unpickled got its methods only later
        iterator = _open(original, dataset, None, **self.concurrency)
        session.guarded(self.begin_epoch)()
        return time_iterator(iterator, self)

    def pull(self, iterator: object) -> Any:
        """`next(iterator)`."""
        return self.produce(self.advance, iterator)
