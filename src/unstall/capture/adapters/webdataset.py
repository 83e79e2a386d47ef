"""Hook WebDataset's pipelines, as loaders and inside other loaders. Each stage is a node."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from unstall.capture import session
from unstall.capture.adapters import generic
from unstall.capture.graph import descriptions, nodes
from unstall.capture.graph.nodes import Node
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection import versions
from unstall.capture.session import try_inspect
from unstall.capture.sources.iterators import time_as_node


def adapt(module: ModuleType) -> None:
    """Hook `webdataset`."""
    pipeline = module.DataPipeline
    # A pipeline may regroup the samples outside its inner loader.
    generic.time_as_loader(pipeline.__iter__, "webdataset", _summarise, keeps_batches=False, as_node=False)
    if versions.is_known_version("webdataset"):
        hook_function(pipeline.iterator1, _connect_stages)
        hook_function(pipeline.__init__, _extend_and_remember_lines)
        hook_function(pipeline.append, _extend_and_remember_lines)


def _connect_stages(connect: Callable[[Any], Any], pipeline: Any) -> Any:
    """Let the library's own method connect the stages, while each stage's iterator is timed as a node."""
    consumer = nodes.current_consumer()
    chain = None if consumer is None else try_inspect(_add_stage_nodes, pipeline.pipeline, consumer)
    if consumer is None or not chain:
        return connect(pipeline)
    positions = iter(range(len(chain)))

    def invoke(stage: Any, *source: Any) -> Any:
        position = next(positions)
        # A stage without a node is opened as the one that it feeds, so that a DataLoader's node comes under that.
        opener = next(filter(None, chain[position:]), consumer)
        iterator, node = opener.run_timed(pipeline.invoke, stage, *source), chain[position]
        return time_as_node(iterator, node) if node and hasattr(type(iterator), "__next__") else iterator

    return connect(SimpleNamespace(pipeline=pipeline.pipeline, invoke=invoke))


def _extend_and_remember_lines(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(pipeline, *args, **kwargs)
    _remember_stage_lines(pipeline)
    return result


@session.guarded
def _remember_stage_lines(pipeline: Any) -> None:
    for step in (pipeline, *pipeline.pipeline):
        descriptions.remember_creation_line(step)


def _summarise(pipeline: Any) -> generic.PipelineSummary:
    stages = pipeline.pipeline if versions.is_known_version("webdataset") else []
    return generic.PipelineSummary([_label_stage(stage) for stage in stages])


def _add_stage_nodes(stages: list[Any], consumer: Node) -> list[Node | None]:
    """Return a node for each stage, or None for one that gets its node elsewhere or does nothing."""
    chain: list[Node | None] = [None] * len(stages)
    # Several pipelines may feed one consumer, as in a mix, so the slot of the last stage tells them apart.
    slot_suffix = f".{descriptions.creation_line(stages[0])}.{descriptions.short_hash(map(_label_stage, stages))}"
    for position, stage in reversed(list(enumerate(stages))):
        if (generic.is_torch_loader(stage) and versions.is_known_version("torch")) or _is_switched_off(stage):
            continue
        name, parameters = _label_stage(stage)
        location = descriptions.find_location(stage)
        chain[position] = consumer = consumer.add_input(f"{position}.{name}{slot_suffix}", name, parameters, location)
        slot_suffix = ""
    return chain


def _is_switched_off(stage: Any) -> bool:
    """Return whether the stage is the shuffle without a buffer that `shardshuffle=False` adds."""
    return _is_filter(stage) and stage.f is sys.modules["webdataset.filters"]._shuffle and stage.args == (False,)


def _is_filter(stage: object) -> bool:
    """Return whether the stage is a function with its arguments, as `map`, `decode` and most others are."""
    return type(stage) is sys.modules["webdataset.filters"].FilterFunction


def _label_stage(stage: Any) -> tuple[str, str]:
    """Return a stage's name and its parameters."""
    if not _is_filter(stage):
        return descriptions.find_name(stage), descriptions.find_settings(stage)
    code = getattr(stage.f, "__code__", None)
    parameter_names = code.co_varnames[1 : code.co_argcount] if code else ()  # the first parameter is the stream
    arguments = dict(zip(parameter_names, stage.args, strict=False)) | stage.kw
    functions = [
        descriptions.find_name(argument)
        for argument in (*stage.args, *stage.kw.values())
        if callable(argument) and argument is not arguments.get("handler")
    ]
    parameters = descriptions.join_parameters(*functions, descriptions.format_settings(arguments))
    return descriptions.find_name(stage.f).lstrip("_"), parameters
