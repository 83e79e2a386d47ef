"""Hook Hugging Face datasets, as loaders and inside other loaders. Each step of an `IterableDataset` is a node.

The library copies its steps for each epoch, worker and shard, so a step is described only as it begins to run.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from unstall.capture.adapters import generic
from unstall.capture.graph import descriptions, nodes
from unstall.capture.graph.nodes import MAX_SEPARATE_INPUTS, Concurrency, Node
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection import versions
from unstall.capture.inspection.locations import user_call_line
from unstall.capture.session import try_inspect
from unstall.capture.sources.iterators import time_as_node
from unstall.capture.weak_id_map import WeakIdMap

# The method that users call, for each class of step without its ending "ExamplesIterable".
_METHOD_NAMES = {
    "": "examples",
    "Arrow": "read_arrow",
    "RebatchedArrow": "rebatch",
    "Mapped": "map",
    "Filtered": "filter",
    "BufferShuffled": "shuffle",
    "Formatted": "format",
    "CyclingMultiSources": "interleave",
    "RandomlyCyclingMultiSources": "interleave",
    "VerticallyConcatenatedMultiSources": "concatenate",
    "HorizontallyConcatenatedMultiSources": "concatenate_columns",
}
_SETTING_FIELDS = ("batch_size", "buffer_size", "probabilities", "n", "num_times", "step")
_MAX_CREATION_LINES = 4096  # a program may skip or take another number in every epoch


class _StepLabel(NamedTuple):
    name: str
    parameters: str
    location: str | None
    """Where the step's function is written, or else its class."""


class _MixInput(NamedTuple):
    """Where a step stands among the inputs of a mix or a concatenation that has begun to run."""

    position: int = 0
    threads: int | None = None
    consumer: Node | None = None


_mix_inputs: WeakIdMap[_MixInput] = WeakIdMap()
# Steps are copied, so the line that first made one is kept by its label.
_creation_lines: dict[_StepLabel, str | None] = {}


def adapt(module: ModuleType) -> None:
    """Hook `datasets`, unless that is a module of the program's own."""
    if not hasattr(module, "load_dataset") or "datasets.iterable_dataset" not in sys.modules:
        return
    for cls in (module.Dataset, module.IterableDataset):
        descriptions.track_creation_lines(cls)
        generic.time_as_loader(cls.__iter__, "datasets", _summarise)
        generic.time_as_loader(cls.iter, "datasets", _summarise)
    for name in ("with_format", "with_transform"):  # these copy a dataset without `__init__`
        hook_function(getattr(module.Dataset, name, None), _copy_and_remember_line)
    if versions.is_known_version("datasets"):
        hook_function(module.IterableDataset.__init__, _init_and_remember_step)
        for cls in generic.list_class_tree(sys.modules["datasets.iterable_dataset"]._BaseExamplesIterable):
            hook_function(vars(cls).get("__iter__"), _iterate_step)
            hook_function(vars(cls).get("_iter_arrow"), _iterate_step)


def _summarise(dataset: Any) -> generic.PipelineSummary:
    last_step = vars(dataset).get("_ex_iterable") if versions.is_known_version("datasets") else None
    steps = [] if last_step is None else nodes.list_steps(last_step, _list_inputs)
    # `skip` and `take`, which have an `n`, often move on with the epoch.
    return generic.PipelineSummary([_label_step(step) for step in steps if "n" not in vars(step)])


def _list_inputs(step: Any) -> list[Any]:
    inputs = [vars(step).get("ex_iterable"), *vars(step).get("ex_iterables", ())[:MAX_SEPARATE_INPUTS]]
    return [source for source in inputs if source is not None]


def _copy_and_remember_line(original: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    copy = original(dataset, *args, **kwargs)
    descriptions.remember_creation_line(copy)
    return copy


def _init_and_remember_step(init: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> None:
    init(dataset, *args, **kwargs)
    try_inspect(_remember_step_line, dataset._ex_iterable)


def _remember_step_line(step: Any) -> None:
    label = _label_step(step)
    # Sources and mixes have no parameters, so a copy of one could not be told from another.
    if label.parameters and label not in _creation_lines and len(_creation_lines) < _MAX_CREATION_LINES:
        _creation_lines[label] = user_call_line()


def _iterate_step(original: Callable[..., Any], step: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Create a step's iterator, and have it timed as a node if the step runs inside a loader."""
    iterator, consumer = original(step, *args, **kwargs), nodes.current_consumer()
    if consumer is None and (mix_input := _mix_inputs.get(id(step))) is not None and mix_input.threads:
        consumer = mix_input.consumer  # it begins on the thread that reads ahead for a mix
    if consumer is None or nodes.bound_node(step) is consumer:  # its `__iter__` may call its own `_iter_arrow`
        return iterator
    node = try_inspect(_add_step_node, step, consumer)
    return iterator if node is None or not isinstance(iterator, Iterator) else time_as_node(iterator, node)


def _add_step_node(step: Any, consumer: Node) -> Node:
    label, place = _label_step(step), _mix_inputs.get(id(step)) or _MixInput()
    # The versions that import `concurrent` read the inputs of an interleave ahead, each on a thread.
    reads_ahead = label.name == "interleave" and hasattr(sys.modules[type(step).__module__], "concurrent")
    node = consumer.add_input(
        f"{place.position}.{label.name}.{label.location}",
        label.name,
        label.parameters,
        _creation_lines.get(label) or label.location,
        Concurrency(threads=place.threads),
        waits_for=1 if reads_ahead else 0,
    )
    node.unwrap = _drop_key
    nodes.bind_node(step, node)
    inputs = vars(step).get("ex_iterables", ())
    drawn_as_one = len(inputs) > MAX_SEPARATE_INPUTS or consumer.name == "interleaved_shards"
    threads = (len(inputs) if drawn_as_one else 1) if reads_ahead else None
    for position, source in enumerate(inputs):
        _mix_inputs.put(source, _MixInput(0 if drawn_as_one else position, threads, node))
    return node


def _drop_key(keyed_example: tuple[object, object]) -> object:
    _, example = keyed_example
    return example


def _label_step(step: Any) -> _StepLabel:
    fields, class_name = vars(step), type(step).__name__.removesuffix("Iterable").removesuffix("Examples")
    function = fields.get("mask_function") or fields.get("function")
    settings = {name: fields.get(name) for name in _SETTING_FIELDS}
    if not fields.get("batched", True):
        del settings["batch_size"]
    return _StepLabel(
        _METHOD_NAMES.get(class_name) or descriptions.to_snake_case(class_name),
        descriptions.join_parameters(
            function and descriptions.find_name(function), descriptions.format_settings(settings)
        ),
        descriptions.find_location(function or step),
    )
