"""Hook `torchdata.nodes`, with the threads and processes of its `ParallelMapper`. Each of its steps is a node."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from unstall.capture.adapters import generic
from unstall.capture.graph import descriptions, nodes
from unstall.capture.graph.nodes import SAME_THREAD, Concurrency, Node
from unstall.capture.hooks.hiding import hidden_partial
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection import versions
from unstall.capture.inspection.objects import members
from unstall.capture.recorder import workers
from unstall.capture.recorder.process import ProcessRecorder
from unstall.capture.recorder.workers import expect_workers
from unstall.capture.sampler.loader_state import LoaderState
from unstall.capture.session import try_inspect
from unstall.capture.sources import iterators
from unstall.capture.sources.iterators import time_iterator
from unstall.capture.weak_id_map import WeakIdMap

_WORKER_ID_ARGUMENT, _FUNCTION_ARGUMENT = 0, 3  # of `_apply_udf`
_MAX_LISTED_INPUTS = 64  # a step's list may hold data, and not inputs
_SETTING_FIELDS = ("method", "num_workers", "batch_size", "prebatch", "prefetch_factor")
_THREADED_STEPS = ("Prefetcher", "PinMemory")


class _MapperNodes(NamedTuple):
    mapper: Node
    function: Node
    loader_state: LoaderState | None
    """The state of the loader, into which the mapper's worker processes are recorded."""


# The key is the object inside a ParallelMapper that starts its workers.
_parallel_mappers: WeakIdMap[_MapperNodes] = WeakIdMap()


def adapt(module: ModuleType) -> None:
    """Hook `torchdata.nodes`."""
    descriptions.track_creation_lines(module.Loader)
    hook_function(module.Loader.__iter__, _iterate)
    if versions.is_known_version("torchdata"):
        workers.hook_processes()
        descriptions.track_creation_lines(module.BaseNode)
        hook_function(module.map._ParallelMapperImpl._parallel_reset, _start_mapper_workers)


class Worker(workers.Worker):
    """Records a worker process of a ParallelMapper, which is given one item at a time."""

    def __init__(self, recorder: ProcessRecorder, fields: dict[str, Any], process: Any, *, forked: bool) -> None:
        super().__init__(recorder, fields, process, forked=forked)
        self.shows_batches = False
        node = self.consumer_node.add_input("function", "", concurrency=Concurrency(processes=fields["workers"]))
        arguments = list(process._args)
        arguments[_FUNCTION_ARGUMENT] = hidden_partial(self.produce, node.call, arguments[_FUNCTION_ARGUMENT])
        process._args = tuple(arguments)
        self.begin_epoch()


def _iterate(make_iterator: Callable[[Any], Any], loader: Any) -> Any:
    if (epoch := generic.start_epoch(loader, "torchdata", "Loader", _summarise)) is None:
        return _open_pipeline(make_iterator, loader, None)
    iterator = epoch.open(lambda _: _open_pipeline(make_iterator, loader, epoch.loader.state), None)
    return time_iterator(iterator, epoch)


def _open_pipeline(make_iterator: Callable[[Any], Any], loader: Any, loader_state: LoaderState | None) -> Any:
    """Add the nodes of the whole pipeline, and then create its iterator."""
    consumer, node = nodes.current_consumer(), None
    if consumer is not None and versions.is_known_version("torchdata"):
        slot = f"torchdata.{descriptions.creation_line(loader)}"
        node = try_inspect(_add_nodes, loader.root, consumer, slot, SAME_THREAD, loader_state)
    return make_iterator(loader) if node is None else node.run_timed(make_iterator, loader)


def _start_mapper_workers(original: Callable[..., Any], mapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Start a ParallelMapper's threads or processes so that their calls of its function are timed."""
    if (known := _parallel_mappers.get(id(mapper))) is None:
        return original(mapper, *args, **kwargs)
    if mapper.method == "process":

        def plan_worker(process: Any) -> tuple[LoaderState, dict[str, Any]] | None:
            number, path = process._args[_WORKER_ID_ARGUMENT], known.mapper.path
            fields = {"adapter": __name__, "worker": number, "workers": mapper.num_workers, "path": path}
            return None if known.loader_state is None else (known.loader_state, fields)

        with expect_workers(plan_worker):
            return original(mapper, *args, **kwargs)
    function, mapper.map_fn = mapper.map_fn, hidden_partial(known.function.call, mapper.map_fn)
    try:
        return original(mapper, *args, **kwargs)
    finally:
        mapper.map_fn = function


def _summarise(loader: Any) -> generic.PipelineSummary:
    steps = nodes.list_steps(loader.root, _list_inputs) if versions.is_known_version("torchdata") else []
    processes = sum(step.num_workers for step in steps if vars(step).get("method") == "process")
    return generic.PipelineSummary([_outline_step(step) for step in steps], num_workers=processes or None)


def _outline_step(step: Any) -> tuple[object, ...]:
    function = _find_map_function(step)
    settings = [value for name in _SETTING_FIELDS if type(value := vars(step).get(name)) in (int, str)]
    return type(step).__name__, None if function is None else descriptions.find_name(function), *settings


def _list_inputs(step: Any) -> list[Any]:
    """Return the steps that a step holds in its fields, or in a list or dictionary there."""
    base = next(cls for cls in type(step).__mro__ if cls.__name__ == "BaseNode")
    fields = [value for name, value in vars(step).items() if name != "_it"]
    collections = [value for value in fields if type(value) in (dict, list, tuple)]
    listed = [item for collection in collections for item in members(collection, _MAX_LISTED_INPUTS).values()]
    return list({id(value): value for value in fields + listed if issubclass(type(value), base)}.values())


def _find_map_function(step: Any) -> Any:
    """Return the user's function if the step is a mapper, and otherwise None."""
    function = vars(step).get("map_fn")
    return getattr(function, "map_fn", function) if vars(step).get("prebatch") else function


def _add_nodes(
    step: Any, consumer: Node, slot: str, concurrency: Concurrency, loader_state: LoaderState | None
) -> Node:
    """Add the nodes of a step and of all its inputs, and return the step's own."""
    fields, name, location = vars(step), type(step).__name__, descriptions.find_location(step)
    function = _find_map_function(step)
    is_parallel = function is not None and bool(fields.get("num_workers"))
    if function is not None and not is_parallel:
        name, parameters = "Mapper", descriptions.find_name(function)
    else:
        subjects = (function, fields.get("iterable"), fields.get("sampler"))
        subject_name = next((descriptions.find_name(subject) for subject in subjects if subject is not None), None)
        parameters = descriptions.join_parameters(subject_name, descriptions.find_settings(step))
    reads_ahead = is_parallel or name in _THREADED_STEPS
    node = reader = consumer.add_input(slot, name, parameters, location, concurrency, waits_for=1 if reads_ahead else 0)
    nodes.bind_node(step, node, consumer)
    iterators.hook_next(type(step))
    if is_parallel:
        count = fields["num_workers"]
        pool = Concurrency(processes=count) if fields["method"] == "process" else Concurrency(threads=count)
        function_location = descriptions.find_location(function, location)
        reader = node.add_input("function", descriptions.find_name(function), "", function_location, pool)
        starter = step._it.source if fields.get("prebatch") else step._it
        _parallel_mappers.put(starter, _MapperNodes(node, reader, loader_state))
    for position, source in enumerate(_list_inputs(step) if node is not consumer else ()):
        _add_nodes(source, reader, str(position), Concurrency(threads=1) if reads_ahead else SAME_THREAD, loader_state)
    return node
