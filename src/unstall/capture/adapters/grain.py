"""Hook Grain's datasets and its DataLoader, with their threads and worker processes. Each operation is a node."""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from unstall.capture import session
from unstall.capture.adapters import generic
from unstall.capture.graph import descriptions, nodes
from unstall.capture.graph.nodes import MAX_SEPARATE_INPUTS, SAME_THREAD, Concurrency, Node
from unstall.capture.hooks.in_place import bind_arguments, hook_function
from unstall.capture.inspection import versions
from unstall.capture.recorder import workers
from unstall.capture.recorder.process import ProcessRecorder, current_recorder
from unstall.capture.recorder.workers import current_worker, expect_workers
from unstall.capture.sampler.loader_state import LoaderState
from unstall.capture.session import try_inspect
from unstall.capture.sources import iterators
from unstall.capture.sources.iterators import time_iterator
from unstall.capture.weak_id_map import WeakIdMap

# These datasets only carry options or state, and get no node.
_HIDDEN_CLASSES = re.compile(
    r"_?(WithOptions|WithSeed|Output|MpContext|LazyWorkerSlice|DataLoader\w+)(Iter|Map)Dataset"
)
# The methods that users call, where they differ from the class's name.
_METHOD_NAMES = {"mixed": "mix", "prefetch": "to_iter_dataset", "process_prefetch": "mp_prefetch"}
_FUNCTION_FIELDS = ("_transform", "_filter_fn", "_map_fn", "_source", "operation", "_sampler")
_SETTING_FIELDS = ("_batch_size", "_cycle_length", "_window_size", "_num_epochs", "_prefetch_buffer_size")
_DEFAULT_THREADS = 16  # of the `to_iter_dataset` that `iter()` adds to a MapDataset


class _IterCalls(threading.local):
    depth = 0
    """How many calls of a dataset's `__iter__` this thread is in."""


_iter_calls = _IterCalls()
# For each dataset that is iterated, the node that its iterator is.
_iterator_nodes: WeakIdMap[Node] = WeakIdMap()
# For each dataset, and then iterator, that stands for one worker process: what that worker needs to know.
_worker_plans: WeakIdMap[tuple[LoaderState, dict[str, Any]]] = WeakIdMap()


def adapt(module: ModuleType) -> None:
    """Hook `grain`, unless that is a module of the program's own."""
    if not hasattr(module, "IterDataset"):
        return

    init_subclass = module.IterDataset.__init_subclass__.__func__

    def __init_subclass__(cls: type, /, **kwargs: Any) -> None:
        init_subclass(cls, **kwargs)
        _hook_dataset_classes(cls)

    for cls in (module.MapDataset, module.IterDataset, module.DataLoader):
        descriptions.track_creation_lines(cls)
        _hook_dataset_classes(cls)
    module.IterDataset.__init_subclass__ = classmethod(__init_subclass__)
    if versions.is_known_version("grain"):
        workers.hook_processes()
        prefetch = sys.modules["grain._src.python.dataset.transformations.process_prefetch"]
        hook_function(prefetch.ProcessPrefetchDatasetIterator.start_prefetch, _start_worker)


class Worker(workers.Worker):
    """Records one of Grain's worker processes, whose main thread reads the pipeline as a training loop would."""

    def __init__(self, recorder: ProcessRecorder, fields: dict[str, Any], process: Any, *, forked: bool) -> None:
        super().__init__(recorder, fields, process, forked=forked)
        self.shows_batches = fields["batched"]
        self._concurrency = Concurrency(processes=fields["workers"])

    def open(self, make_iterator: Callable[[Any], Any], dataset: Any) -> Any:
        """Create the iterator over the worker's pipeline, and have it timed."""
        _hook_dataset_classes(sys.modules["grain"].IterDataset)  # a class that was unpickled got its methods only later
        iterator = _open_pipeline(make_iterator, dataset, None, self._concurrency)
        session.guarded(self.begin_epoch)()
        return time_iterator(iterator, self)


# The hooks.


@session.guarded
def _hook_dataset_classes(base: Any) -> None:
    for cls in generic.list_class_tree(base):
        hook_function(vars(cls).get("__iter__"), _iterate)


def _iterate(method: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a dataset's `__iter__`. The outermost call begins an epoch, or a worker's reading."""
    make_iterator = bind_arguments(method, args, kwargs)
    if _iter_calls.depth:
        return _make_bound_iterator(make_iterator, dataset)
    if generic.is_called_by("grain"):
        if isinstance(worker := current_worker(), Worker) and worker.is_starting:
            return worker.open(make_iterator, dataset)
        return _make_bound_iterator(make_iterator, dataset)
    if generic.is_inside_loader() and current_recorder() is None:  # this is another library's worker
        return _open_pipeline(make_iterator, dataset, None)
    if (epoch := generic.start_epoch(dataset, "grain", _name_pipeline(dataset), _summarise)) is None:
        return _make_bound_iterator(make_iterator, dataset)
    iterator = epoch.open(lambda _: _open_pipeline(make_iterator, dataset, epoch.loader.state), None)
    return time_iterator(iterator, epoch)


def _open_pipeline(
    make_iterator: Callable[[Any], Any],
    dataset: Any,
    loader_state: LoaderState | None,
    concurrency: Concurrency = SAME_THREAD,
) -> Any:
    """Add the nodes of the whole pipeline, and then create its iterator. Its workers count for `loader_state`."""
    consumer, node = nodes.current_consumer(), None
    if consumer is not None and versions.is_known_version("grain"):
        slot = "0" if concurrency.processes else f"grain.{descriptions.creation_line(dataset)}"
        node = try_inspect(_add_nodes, dataset, consumer, slot, concurrency, loader_state, is_iterated=True)
    if node is None:
        return _make_bound_iterator(make_iterator, dataset)
    iterator = node.run_timed(_make_bound_iterator, make_iterator, dataset)
    if nodes.bound_node(iterator) is None:
        _bind_iterator(iterator, node)
    return iterator


def _make_bound_iterator(make_iterator: Callable[[Any], Any], dataset: Any) -> Any:
    """Create a dataset's iterator, and pass the dataset's node or worker plan on to it."""
    _iter_calls.depth += 1
    try:
        iterator = make_iterator(dataset)
    finally:
        _iter_calls.depth -= 1
    if (plan := _worker_plans.get(id(dataset))) is not None:
        _worker_plans.put(iterator, plan)
    elif (node := _iterator_nodes.get(id(dataset))) is not None and nodes.bound_node(iterator) is None:
        _bind_iterator(iterator, node)
    return iterator


@session.guarded
def _bind_iterator(iterator: object, node: Node) -> None:
    nodes.bind_node(iterator, node)
    iterators.hook_next(type(iterator))


def _start_worker(original: Callable[[Any], Any], iterator: Any) -> Any:
    if (plan := _worker_plans.get(id(iterator))) is None:
        return original(iterator)
    with expect_workers(lambda _: plan):
        return original(iterator)


def _get_item(original: Callable[..., Any], dataset: object, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or (node := nodes.bound_node(dataset)) is None or (args and type(args[0]) is slice):
        return original(dataset, *args, **kwargs)
    return node.call(original, dataset, *args)


def _get_items(original: Callable[..., Any], dataset: object, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or (node := nodes.bound_node(dataset)) is None:
        return original(dataset, *args, **kwargs)
    return node.call_many(original, dataset, *args)


# The description of a pipeline.


def _name_pipeline(dataset: Any) -> str:
    """Return the name of the pipeline's first data source, or else of its last step."""
    sources = (vars(step).get("_source") for step in _list_steps(dataset))
    return descriptions.find_name(next((source for source in sources if source is not None), dataset))


def _summarise(dataset: Any) -> generic.PipelineSummary:
    steps = _list_steps(dataset)
    worker_count = next((len(shards) for step in steps if (shards := _list_worker_shards(step))), None)
    batch_sizes = [size for step in steps if type(size := vars(step).get("_batch_size")) is int]
    return generic.PipelineSummary(
        outline=[worker_count, *((type(step).__name__, _describe_parameters(step)) for step in steps)],
        num_workers=worker_count,
        batch_size=batch_sizes[0] if len(batch_sizes) == 1 else None,
        shuffled=any("Shuffle" in type(step).__name__ for step in steps) or None,
    )


def _add_nodes(
    dataset: Any,
    consumer: Node,
    slot: str,
    concurrency: Concurrency,
    loader_state: LoaderState | None,
    *,
    is_iterated: bool,
) -> Node:
    """Add the nodes of a dataset and of all its inputs, and return the dataset's own."""
    dataset = _skip_hidden_steps(dataset)
    is_indexed, location = isinstance(dataset, sys.modules["grain"].MapDataset), descriptions.find_location(dataset)
    if is_indexed and is_iterated:
        node = consumer.add_input(slot, "iter", f"num_threads={_DEFAULT_THREADS}", location, concurrency, waits_for=1)
        _add_nodes(dataset, node, "0", Concurrency(threads=_DEFAULT_THREADS), loader_state, is_iterated=False)
        return _iterator_nodes.put(dataset, node)
    if shards := _list_worker_shards(dataset):
        name, parameters = _name_operation(type(shards[0])), f"num_workers={len(shards)}"
        inputs, input_concurrency, waits_for = list(shards[0].parents), Concurrency(processes=len(shards)), len(shards)
    else:
        name, parameters, threads = (
            _name_operation(type(dataset)),
            _describe_parameters(dataset),
            _count_threads(dataset),
        )
        inputs, input_concurrency, waits_for = _list_inputs(dataset), Concurrency(threads=threads), min(threads, 1)
    node = consumer.add_input(slot, name, parameters, location, concurrency, waits_for=waits_for)
    node.unwrap = _unwrap_record
    if is_indexed:
        nodes.bind_node(dataset, node, consumer)
        hook_function(getattr(type(dataset), "__getitem__", None), _get_item)
        hook_function(getattr(type(dataset), "_getitems", None), _get_items)
    else:
        _iterator_nodes.put(dataset, node)
    if shards and loader_state is not None:
        _plan_workers(shards, node, loader_state)
    iterates_inputs = not is_indexed and type(dataset).__name__ != "PrefetchIterDataset"
    for position, step in enumerate(inputs if node is not consumer else ()):
        input_slot = str(position) if len(inputs) <= MAX_SEPARATE_INPUTS else "0"
        _add_nodes(step, node, input_slot, input_concurrency, loader_state, is_iterated=iterates_inputs)
    return node


def _plan_workers(shards: list[Any], node: Node, loader_state: LoaderState) -> None:
    batched = any("_batch_size" in vars(step) for step in _list_steps(shards[0]))
    for number, shard in enumerate(shards):
        fields = {"adapter": __name__, "worker": number, "workers": len(shards), "path": node.path, "batched": batched}
        _worker_plans.put(shard, (loader_state, fields))


def _list_steps(dataset: Any) -> list[Any]:
    """Return the datasets of a pipeline, with one worker standing for all. In an unknown version, return none."""

    def visible_inputs(step: Any) -> Iterator[Any]:
        return map(_skip_hidden_steps, _list_inputs(step)[: 1 if _list_worker_shards(step) else MAX_SEPARATE_INPUTS])

    return nodes.list_steps(_skip_hidden_steps(dataset), visible_inputs) if versions.is_known_version("grain") else []


def _skip_hidden_steps(dataset: Any) -> Any:
    """Return the first dataset, from this one back, that a user would recognise."""
    if type(dataset).__name__ == "DataLoader":
        dataset = vars(dataset).get("_dataset", dataset)
    while _HIDDEN_CLASSES.fullmatch(type(dataset).__name__) or _is_data_loader_plumbing(dataset):
        dataset = dataset.parents[0]
    return dataset


def _is_data_loader_plumbing(dataset: Any) -> bool:
    return "DataLoader._create_dataset" in getattr(vars(dataset).get("_transform"), "__qualname__", "")


def _list_inputs(dataset: Any) -> list[Any]:
    listed = vars(dataset).get("_datasets")
    return list(listed if type(listed) in (list, tuple) else vars(dataset).get("_parents", ()))


def _list_worker_shards(dataset: Any) -> list[Any]:
    """Return the datasets, one for each worker, that an `mp_prefetch` interleaves. Other datasets have none."""
    candidates = _list_inputs(dataset) if type(dataset).__name__ == "InterleaveIterDataset" else [dataset]
    return candidates if all(type(shard).__name__ == "ProcessPrefetchIterDataset" for shard in candidates) else []


def _count_threads(dataset: Any) -> int:
    """Return the number of threads that each input of a dataset runs in, or 0 if it reads them on its own thread."""
    fields = vars(dataset)
    if (options := fields.get("_read_options")) is not None:
        return int(options.num_threads) if options.prefetch_buffer_size else 0
    if "_cycle_length" in fields:  # many inputs are drawn as one, which then has all the threads
        return int(fields["_cycle_length"]) if len(_list_inputs(dataset)) > MAX_SEPARATE_INPUTS else 1
    return 1 if fields.get("_prefetch_buffer_size") else 0


def _name_operation(cls: type) -> str:
    if not cls.__module__.startswith("grain."):
        return cls.__name__
    name = descriptions.to_snake_case(re.sub(r"(Map|Iter)Dataset$", "", cls.__name__))
    return _METHOD_NAMES.get(name, name)


def _describe_parameters(dataset: Any) -> str:
    """Return the name of an operation's function, if it has one, and its settings."""
    fields = vars(dataset)
    function = next((fields[name] for name in _FUNCTION_FIELDS if name in fields), None)
    if type(function) is FunctionType and function.__module__.startswith("grain.") and function.__closure__:
        function = function.__closure__[0].cell_contents  # this was the DataLoader's wrapper around an operation
    if "_filter_fn" in fields:
        function = getattr(function, "__self__", function)
    settings = {name.removeprefix("_"): fields.get(name) for name in _SETTING_FIELDS}
    # Grain scales a mix's weights to whole numbers.
    weights = fields.get("_proportions") or getattr(fields.get("_selection_map"), "_proportions", ())
    settings["weights"] = [round(weight / sum(weights), 3) for weight in weights] if any(weights) else None
    settings["num_threads"] = _count_threads(dataset) if fields.get("_read_options") else None
    function_name = None if function is None else descriptions.find_name(function)
    return descriptions.join_parameters(function_name, descriptions.format_settings(settings))


def _unwrap_record(element: Any) -> Any:
    return element.data if type(element).__module__ == "grain._src.python.record" else element
