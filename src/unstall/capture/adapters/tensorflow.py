"""tf.data: the wait of a loop that reads it from Python, and its graph. Its operations run in native code."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from unstall.capture import versions
from unstall.capture.adapters import outermost
from unstall.capture.graph import binding, describing, nodes
from unstall.capture.graph.nodes import MAX_APART, Node
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.session import try_inspect
from unstall.capture.sources.iterators import time_iterator

_SETTINGS = ("_batch_size", "_buffer_size", "_num_parallel_calls", "_cycle_length")
_FUNCTIONS = ("_map_func", "_predicate", "_scan_func")
_PASSING = ("_OptionsDataset", "_NormalizedDataset", "_RestructuredDataset", "DatasetV1Adapter")
_AUTOTUNE = _ENDLESS = -1
_NOTE = (
    "tf.data runs in native code, so its operations have no times of their own. Batches are seen where Python calls "
    "next() for them, and not inside a tf.function, as in Keras's fit."
)


def adapt(module: ModuleType) -> None:
    """Hook `tensorflow`."""
    dataset = module.data.Dataset
    describing.note_sites(dataset)
    hook_function(dataset.__iter__, _iterate)


def _iterate(original: Callable[[Any], Any], dataset: Any) -> Any:
    epoch = None
    if sys.modules["tensorflow"].executing_eagerly():  # or else a function is being traced
        epoch = outermost.new_epoch(dataset, "tensorflow", "tf.data", lambda: {"outline": _outline(dataset)})
    if epoch is None:
        return original(dataset)
    node = epoch.as_node("iterator")
    if versions.is_known("tensorflow"):
        try_inspect(_describe, dataset, node, "0")
        epoch.loader.recorder.note(_NOTE)
    iterator = epoch.open(original, dataset)
    binding.bind(iterator, node)
    return time_iterator(iterator, epoch)


def _describe(dataset: Any, consumer: Node, slot: str) -> None:
    while type(dataset).__name__ in _PASSING and dataset._inputs():
        dataset = dataset._inputs()[0]
    name = describing.snake_case(re.sub(r"Dataset(V\d)?$", "", type(dataset).__name__))
    parameters = _parameters(dataset, (*_SETTINGS, "_count"))
    structure = _structure(dataset.element_spec)
    node = consumer.input(slot, name, parameters, describing.location(dataset), structure=structure, counted=False)
    for at, one in enumerate(dataset._inputs()[:MAX_APART] if node is not consumer else ()):
        _describe(one, node, str(at))


def _outline(dataset: Any) -> list[tuple[str, str]]:
    steps = nodes.upstream(dataset, lambda step: step._inputs()[:MAX_APART]) if versions.is_known("tensorflow") else []
    return [(type(step).__name__, _parameters(step, _SETTINGS)) for step in steps]


def _parameters(dataset: Any, settings: tuple[str, ...]) -> str:
    fields = vars(dataset)
    functions = [describing.name(fields[key]._func) for key in _FUNCTIONS if hasattr(fields.get(key), "_func")]
    numbers = {key[1:]: _number(fields[key]) for key in settings if key in fields}
    if numbers.get("count") == _ENDLESS:
        del numbers["count"]
    return describing.listed(*functions, describing.settings(numbers).replace(f"={_AUTOTUNE}", "=auto"))


def _number(value: Any) -> Any:
    return value.numpy() if hasattr(value, "numpy") else value


def _structure(spec: Any) -> str:
    if isinstance(spec, dict):
        return "{" + ", ".join(f'"{key}": {_structure(value)}' for key, value in spec.items()) + "}"
    if isinstance(spec, tuple):
        return describing.as_tuple([_structure(one) for one in spec])
    if not hasattr(spec, "dtype"):
        return type(spec).__name__.removesuffix("Spec")
    sizes = ["..."] if spec.shape.rank is None else ["?" if size is None else str(size) for size in spec.shape]
    return f"{spec.dtype.name}[{','.join(sizes)}]" if sizes else str(spec.dtype.name)
