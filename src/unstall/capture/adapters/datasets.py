"""Hugging Face datasets, as loaders and inside them. Each step of an `IterableDataset` is a node.

The library copies its steps for each epoch, worker and shard, so a step is described only as it begins to run.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from operator import itemgetter
from types import ModuleType
from typing import Any

from unstall.capture import versions
from unstall.capture.adapters import wrappers
from unstall.capture.graph import binding, describing, nodes
from unstall.capture.graph.beside import Beside
from unstall.capture.graph.nodes import MAX_APART, Node
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection.locations import user_call_line
from unstall.capture.session import try_inspect
from unstall.capture.sources.iterators import time_as_node

_NAMES = {
    "": "examples", "Arrow": "read_arrow", "RebatchedArrow": "rebatch", "Mapped": "map", "Filtered": "filter",
    "BufferShuffled": "shuffle", "Formatted": "format", "CyclingMultiSources": "interleave",
    "RandomlyCyclingMultiSources": "interleave", "VerticallyConcatenatedMultiSources": "concatenate",
    "HorizontallyConcatenatedMultiSources": "concatenate_columns",
}  # fmt: skip
_SETTINGS = ("batch_size", "buffer_size", "probabilities", "n", "num_times", "step")
_MAX_SITES = 4096

_example = itemgetter(1)  # each element of a step comes with a key
_slots: Beside[tuple[int, int | None, Node]] = Beside()
"""For the inputs of a step that has begun: the place of each, its threads, and the step's node."""
_sites: dict[tuple[str, str, str | None], str | None] = {}
"""By `_words`: the line that first made such a step."""


def adapt(module: ModuleType) -> None:
    """Hook `datasets`, unless that is a module of the program's own."""
    if not hasattr(module, "load_dataset") or "datasets.iterable_dataset" not in sys.modules:
        return
    for kind in (module.Dataset, module.IterableDataset):
        describing.note_sites(kind)
        for name in ("__iter__", "iter"):
            wrappers.time_iter(getattr(kind, name), "datasets", keeps_batches=True, as_node=True, outline=_outline)
    for name in ("with_format", "with_transform"):  # these copy a dataset without `__init__`
        hook_function(getattr(module.Dataset, name, None), _noting_copy)
    if versions.is_known("datasets"):
        hook_function(module.IterableDataset.__init__, _noting_steps)
        _time_steps(sys.modules["datasets.iterable_dataset"]._BaseExamplesIterable)


def _outline(dataset: Any) -> list[tuple[str, str, str | None]]:
    last = vars(dataset).get("_ex_iterable") if versions.is_known("datasets") else None
    steps = [] if last is None else nodes.upstream(last, _inputs)
    # `skip` and `take` often move on with the epoch.
    return [_words(step) for step in steps if "n" not in vars(step)]


def _inputs(step: Any) -> list[Any]:
    inputs = [vars(step).get("ex_iterable"), *vars(step).get("ex_iterables", ())[:MAX_APART]]
    return [one for one in inputs if one is not None]


def _noting_copy(original: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    describing.note_site(copy := original(dataset, *args, **kwargs))
    return copy


def _noting_steps(original: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> None:
    original(dataset, *args, **kwargs)
    try_inspect(_note_site, dataset._ex_iterable)


def _note_site(step: Any) -> None:
    # Of sources and mixes, which have no parameters, a copy could not be told from another.
    if (words := _words(step))[1] and words not in _sites and len(_sites) < _MAX_SITES:
        _sites[words] = user_call_line()


def _time_steps(kind: Any) -> None:
    for name in ("__iter__", "_iter_arrow"):
        if name in vars(kind):
            hook_function(vars(kind)[name], _iterate)
    for subclass in kind.__subclasses__():
        _time_steps(subclass)


def _iterate(original: Callable[..., Any], step: Any, /, *args: Any, **kwargs: Any) -> Any:
    iterator, consumer = original(step, *args, **kwargs), nodes.anchor()
    if consumer is None and (slot := _slots.get(id(step))) is not None and slot[1]:
        consumer = slot[2]  # it begins in the thread that reads ahead for a mix
    if consumer is None or binding.node_of(step) is consumer:  # its `__iter__` may call its own `_iter_arrow`
        return iterator
    node = try_inspect(_describe, step, consumer)
    return iterator if node is None or not isinstance(iterator, Iterator) else time_as_node(iterator, node)


def _describe(step: Any, consumer: Node) -> Node:
    words = name, parameters, location = _words(step)
    place, threads, _ = _slots.get(id(step)) or (0, None, None)
    inputs = vars(step).get("ex_iterables", ())
    reads_ahead = name == "interleave" and hasattr(sys.modules[type(step).__module__], "concurrent")
    site = _sites.get(words) or location
    node = consumer.input(f"{place}.{name}.{location}", name, parameters, site, waits=reads_ahead, threads=threads)
    node.shown = _example
    binding.bind(step, node)
    alike = len(inputs) > MAX_APART or consumer.description.get("name") == "interleaved_shards"
    for at, one in enumerate(inputs):
        _slots.keep(one, (0 if alike else at, (len(inputs) if alike else 1) if reads_ahead else None, node))
    return node


def _words(step: Any) -> tuple[str, str, str | None]:
    """Its name, its parameters, and where its function is written, or else its class."""
    fields, kind = vars(step), type(step).__name__.removesuffix("Iterable").removesuffix("Examples")
    function = fields.get("mask_function") or fields.get("function")
    settings = {key: fields.get(key) for key in _SETTINGS if key != "batch_size" or fields.get("batched", True)}
    parameters = describing.listed(function and describing.name(function), describing.settings(settings))
    return _NAMES.get(kind) or describing.snake_case(kind), parameters, describing.location(function or step)
