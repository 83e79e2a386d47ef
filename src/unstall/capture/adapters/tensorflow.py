"""Hook tf.data: time a loop that reads it from Python, and describe its graph. Its operations run in native code."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from unstall.capture.adapters import generic
from unstall.capture.graph import descriptions, nodes
from unstall.capture.graph.nodes import MAX_SEPARATE_INPUTS, Node
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection import versions
from unstall.capture.session import try_inspect
from unstall.capture.sources.iterators import time_iterator

_SETTING_FIELDS = ("_batch_size", "_buffer_size", "_num_parallel_calls", "_cycle_length")
_FUNCTION_FIELDS = ("_map_func", "_predicate", "_scan_func")
# These datasets only carry options or change types, and get no node.
_HIDDEN_CLASSES = ("_OptionsDataset", "_NormalizedDataset", "_RestructuredDataset", "DatasetV1Adapter")
_AUTOTUNE = _ENDLESS_COUNT = -1
_NATIVE_CODE_NOTE = (
    "tf.data runs in native code, so its operations have no times of their own. Batches are seen where Python calls "
    "next() for them, and not inside a tf.function, as in Keras's fit."
)


def adapt(module: ModuleType) -> None:
    """Hook `tensorflow`."""
    descriptions.track_creation_lines(module.data.Dataset)
    hook_function(module.data.Dataset.__iter__, _iterate)


def _iterate(make_iterator: Callable[[Any], Any], dataset: Any) -> Any:
    is_being_traced = not sys.modules["tensorflow"].executing_eagerly()
    if is_being_traced or (epoch := generic.start_epoch(dataset, "tensorflow", "tf.data", _summarise)) is None:
        return make_iterator(dataset)
    node = epoch.as_node("iterator")
    if versions.is_known_version("tensorflow"):
        try_inspect(_add_nodes, dataset, node, "0")
        epoch.loader.recorder.note(_NATIVE_CODE_NOTE)
    iterator = epoch.open(make_iterator, dataset)
    nodes.bind_node(iterator, node)
    return time_iterator(iterator, epoch)


def _summarise(dataset: Any) -> generic.PipelineSummary:
    steps = nodes.list_steps(dataset, _list_inputs) if versions.is_known_version("tensorflow") else []
    # The count of a `take` or a `skip` is left out, since it often moves on with the epoch.
    return generic.PipelineSummary([(type(step).__name__, _describe_parameters(step)) for step in steps])


def _list_inputs(dataset: Any) -> list[Any]:
    return list(dataset._inputs()[:MAX_SEPARATE_INPUTS])


def _add_nodes(dataset: Any, consumer: Node, slot: str) -> None:
    """Add the nodes of a dataset and of all its inputs."""
    while type(dataset).__name__ in _HIDDEN_CLASSES and dataset._inputs():
        dataset = dataset._inputs()[0]
    name = descriptions.to_snake_case(re.sub(r"Dataset(V\d)?$", "", type(dataset).__name__))
    parameters = _describe_parameters(dataset, (*_SETTING_FIELDS, "_count"))
    node = consumer.add_input(slot, name, parameters, descriptions.find_location(dataset), counted=False)
    if node is consumer:  # the graph is full
        return
    node.declared_structure = node.declared_structure or _describe_spec(dataset.element_spec)
    for position, source in enumerate(_list_inputs(dataset)):
        _add_nodes(source, node, str(position))


def _describe_parameters(dataset: Any, setting_fields: tuple[str, ...] = _SETTING_FIELDS) -> str:
    """Return the names of an operation's functions, and its settings."""
    fields = vars(dataset)
    functions = [fields[name]._func for name in _FUNCTION_FIELDS if hasattr(fields.get(name), "_func")]
    settings = {name.removeprefix("_"): _to_number(fields[name]) for name in setting_fields if name in fields}
    if settings.get("count") == _ENDLESS_COUNT:
        del settings["count"]
    settings_text = descriptions.format_settings(settings).replace(f"={_AUTOTUNE}", "=auto")
    return descriptions.join_parameters(*map(descriptions.find_name, functions), settings_text)


def _to_number(value: Any) -> Any:
    return value.numpy() if hasattr(value, "numpy") else value


def _describe_spec(spec: Any) -> str:
    """Return an `element_spec` as text, such as `{"image": uint8[?,8,8]}`."""
    if isinstance(spec, dict):
        return "{" + ", ".join(f'"{key}": {_describe_spec(value)}' for key, value in spec.items()) + "}"
    if isinstance(spec, tuple):
        return descriptions.format_tuple([_describe_spec(item) for item in spec])
    if not hasattr(spec, "dtype"):
        return type(spec).__name__.removesuffix("Spec")
    sizes = ["..."] if spec.shape.rank is None else ["?" if size is None else str(size) for size in spec.shape]
    return f"{spec.dtype.name}[{','.join(sizes)}]" if sizes else str(spec.dtype.name)
