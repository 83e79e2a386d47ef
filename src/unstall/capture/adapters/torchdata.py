"""`torchdata.nodes`, with the threads and processes of its `ParallelMapper`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from unstall.capture import versions
from unstall.capture.adapters import outermost
from unstall.capture.graph import binding, describing, nodes
from unstall.capture.graph.beside import Beside
from unstall.capture.graph.nodes import Node
from unstall.capture.hooks.hiding import hidden_partial
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection.objects import members
from unstall.capture.recorder import workers
from unstall.capture.recorder.process import ProcessRecorder
from unstall.capture.recorder.workers import expect_workers
from unstall.capture.sampler.loader_state import LoaderState
from unstall.capture.session import try_inspect
from unstall.capture.sources import iterators
from unstall.capture.sources.iterators import time_iterator

_FUNCTION_ARGUMENT = 3  # of `_apply_udf`
_MAX_INPUTS = 64
_SETTINGS = ("method", "num_workers", "batch_size", "prebatch", "prefetch_factor")
_THREADED = ("Prefetcher", "PinMemory")

_mappers: Beside[tuple[Node, Node, LoaderState | None]] = Beside()
"""By the inside of a ParallelMapper: its node, its function's, and its loader's account."""


def adapt(module: ModuleType) -> None:
    """Hook `torchdata.nodes`."""
    describing.note_sites(module.Loader)
    hook_function(module.Loader.__iter__, _iterate)
    if versions.is_known("torchdata"):
        workers.hook_processes()
        describing.note_sites(module.BaseNode)
        hook_function(module.map._ParallelMapperImpl._parallel_reset, _start_mapping)


def _iterate(original: Callable[[Any], Any], loader: Any) -> Any:
    epoch = outermost.new_epoch(loader, "torchdata", "Loader", functools.partial(_settings, loader))
    if epoch is None:
        return _open(original, loader, None)
    iterator = epoch.open(lambda _: _open(original, loader, epoch.loader.state), None)
    return time_iterator(iterator, epoch)


def _open(original: Callable[[Any], Any], loader: Any, account: LoaderState | None) -> Any:
    consumer = nodes.anchor() if versions.is_known("torchdata") else None
    slot = f"torchdata.{describing.site(loader)}"
    top = None if consumer is None else try_inspect(_describe, loader.root, consumer, slot, {}, account)
    return original(loader) if top is None else top.run(original, loader)


def _inputs(step: Any) -> list[Any]:
    base = next(kind for kind in type(step).__mro__ if kind.__name__ == "BaseNode")
    held = [value for name, value in vars(step).items() if name != "_it"]
    held += [
        inner for value in held if type(value) in (dict, list, tuple) for inner in members(value, _MAX_INPUTS).values()
    ]
    return list({id(value): value for value in held if issubclass(type(value), base)}.values())


def _settings(loader: Any) -> dict[str, Any]:
    steps = nodes.upstream(loader.root, _inputs) if versions.is_known("torchdata") else []
    counts = [step.num_workers for step in steps if vars(step).get("method") == "process"]
    return {"num_workers": sum(counts) or None, "outline": list(map(_outline, steps))}


def _outline(step: Any) -> tuple[object, ...]:
    function, fields = _function(step), vars(step)
    settings = [value for name in _SETTINGS if type(value := fields.get(name)) in (int, str)]
    return type(step).__name__, None if function is None else describing.name(function), *settings


def _function(step: Any) -> Any:
    function = vars(step).get("map_fn")
    return getattr(function, "map_fn", function) if vars(step).get("prebatch") else function


def _describe(step: Any, consumer: Node, slot: str, apart: dict[str, int], account: LoaderState | None) -> Node:
    fields, name, location = vars(step), type(step).__name__, describing.location(step)
    function = _function(step)
    subject = next((one for one in (function, fields.get("iterable"), fields.get("sampler")) if one is not None), None)
    is_parallel = function is not None and bool(fields.get("num_workers"))
    if function is not None and not is_parallel:
        name, parameters = "Mapper", describing.name(function)
    else:
        parameters = describing.listed(
            None if subject is None else describing.name(subject), describing.parameters(step)
        )
    waits = is_parallel or name in _THREADED
    node = fed = consumer.input(slot, name, parameters, location, waits=waits, **apart)
    binding.bind(step, node, consumer)
    iterators.hook_next(type(step))
    if is_parallel:
        concurrency = {"processes" if fields["method"] == "process" else "threads": fields["num_workers"]}
        fed = node.input(
            "function", describing.name(function), "", describing.location(function, location), **concurrency
        )
        _mappers.keep(step._it.source if fields.get("prebatch") else step._it, (node, fed, account))
    for at, one in enumerate(_inputs(step) if node is not consumer else ()):
        _describe(one, fed, str(at), {"threads": 1} if waits else {}, account)
    return node


def _start_mapping(original: Callable[..., Any], mapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (found := _mappers.get(id(mapper))) is None:
        return original(mapper, *args, **kwargs)
    node, function_node, account = found
    if mapper.method == "process":
        fields = {"adapter": __name__, "workers": mapper.num_workers, "path": node.path}
        with expect_workers(lambda process: (account, {**fields, "worker": process._args[0]}) if account else None):
            return original(mapper, *args, **kwargs)
    function, mapper.map_fn = mapper.map_fn, hidden_partial(function_node.call, mapper.map_fn)
    try:
        return original(mapper, *args, **kwargs)
    finally:
        mapper.map_fn = function


class Worker(workers.Worker):
    """It is given one item at a time."""

    def __init__(self, recorder: ProcessRecorder, fields: dict[str, Any], process: Any, *, forked: bool) -> None:
        super().__init__(recorder, fields, process, forked=forked)
        self.shows_batches = False
        arguments, node = list(process._args), self.consumer_node.input("function", "", **self.concurrency)
        arguments[_FUNCTION_ARGUMENT] = hidden_partial(self.produce, node.call, arguments[_FUNCTION_ARGUMENT])
        process._args = tuple(arguments)
        self.begin_epoch()
