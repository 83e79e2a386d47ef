"""WebDataset's pipelines, as loaders and inside them. Each stage is a node."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from unstall.capture import session, versions
from unstall.capture.adapters import wrappers
from unstall.capture.graph import describing, nodes
from unstall.capture.graph.nodes import Node
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.session import try_inspect
from unstall.capture.sources.iterators import time_as_node


def adapt(module: ModuleType) -> None:
    """Hook `webdataset`."""
    pipeline = module.DataPipeline
    # It regroups the samples outside its inner loader.
    wrappers.time_iter(pipeline.__iter__, "webdataset", keeps_batches=False, as_node=False, outline=_outline)
    if versions.is_known("webdataset"):
        hook_function(pipeline.iterator1, _connect_stages)
        hook_function(pipeline.__init__, _noting_stages)
        hook_function(pipeline.append, _noting_stages)


def _connect_stages(plain: Callable[[Any], Any], pipeline: Any) -> Any:
    consumer = nodes.anchor()
    chain = None if consumer is None else try_inspect(_chain, pipeline.pipeline, consumer)
    if consumer is None or not chain:
        return plain(pipeline)
    # The library's own method connects them, and meets stand-ins for its stages' iterators on the way.
    places = iter(range(len(chain)))

    def invoke(stage: Any, *source: Any) -> Any:
        at = next(places)
        # A stage without a node is opened as the one that it feeds, and so a DataLoader's node comes under that.
        made = next(filter(None, chain[at:]), consumer).run(pipeline.invoke, stage, *source)
        return time_as_node(made, node) if (node := chain[at]) and hasattr(type(made), "__next__") else made

    return plain(SimpleNamespace(pipeline=pipeline.pipeline, invoke=invoke))


def _noting_stages(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(pipeline, *args, **kwargs)
    _note_stages(pipeline)
    return result


@session.guarded
def _note_stages(pipeline: Any) -> None:
    for made in (pipeline, *pipeline.pipeline):
        describing.note_site(made)


def _outline(pipeline: Any) -> list[tuple[str, str]]:
    return list(map(_words, pipeline.pipeline)) if versions.is_known("webdataset") else []


def _chain(stages: list[Any], consumer: Node) -> list[Node | None]:
    """The node of each stage that is to have one."""
    chain: list[Node | None] = []
    # Several pipelines may feed one consumer, as in a mix.
    mark = f".{describing.site(stages[0])}.{describing.fingerprint(map(_words, stages))}"
    for at, stage in reversed(list(enumerate(stages))):
        if _has_own_node(stage) or _is_switched_off(stage):
            chain.append(None)
            continue
        name, parameters = _words(stage)
        consumer, mark = consumer.input(f"{at}.{name}{mark}", name, parameters, describing.location(stage)), ""
        chain.append(consumer)
    return chain[::-1]


def _has_own_node(stage: object) -> bool:
    loader = getattr(sys.modules.get("torch.utils.data.dataloader"), "DataLoader", None)
    return loader is not None and issubclass(type(stage), loader) and versions.is_known("torch")


def _is_switched_off(stage: Any) -> bool:
    """`shardshuffle=False` adds a shuffle without a buffer."""
    return _is_filter(stage) and stage.f is sys.modules["webdataset.filters"]._shuffle and stage.args == (False,)


def _is_filter(stage: object) -> bool:
    return type(stage) is sys.modules["webdataset.filters"].FilterFunction


def _words(stage: Any) -> tuple[str, str]:
    """Its name and its parameters."""
    if not _is_filter(stage):
        return describing.name(stage), describing.parameters(stage)
    code = getattr(stage.f, "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()  # the first is the stream
    given = dict(zip(names, stage.args, strict=False)) | stage.kw
    handler = given.get("handler")
    words = [describing.name(one) for one in (*stage.args, *stage.kw.values()) if callable(one) and one is not handler]
    return describing.name(stage.f).lstrip("_"), describing.listed(*words, describing.settings(given))
