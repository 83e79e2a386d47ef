"""Time each transform in a `Compose` of torchvision, of either version, as a node after the dataset that calls it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from unstall.capture.graph import descriptions, nodes
from unstall.capture.graph.nodes import Node
from unstall.capture.hooks import hiding
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection import versions
from unstall.capture.inspection.objects import members
from unstall.capture.session import try_inspect

_MAX_CACHED_CHAINS = 1024  # a dataset may compose other transforms for every item
_chains: dict[tuple[object, ...], list[Node]] = {}


def adapt(module: ModuleType) -> None:
    """Hook the module's `Compose`."""
    compose = module.Compose
    hook_function(compose.__call__ if "__call__" in vars(compose) else compose.forward, _call_compose)
    descriptions.track_creation_lines(compose)


def _call_compose(original: Callable[..., Any], compose: Any, /, *args: Any, **kwargs: Any) -> Any:
    caller = nodes.timed_node()
    if caller is None or not args or not versions.is_known_version("torchvision") or hiding.is_under_compiler():
        return original(compose, *args, **kwargs)
    return original(try_inspect(_make_timed_copy, compose, caller, args) or compose, *args, **kwargs)


def _make_timed_copy(compose: Any, caller: Node, inputs: tuple[Any, ...]) -> SimpleNamespace | None:
    """Return an object that serves as `self` for `Compose`, and whose transforms are timed."""
    transforms: list[Callable[..., Any]] = members(compose).get("transforms", ())
    if type(transforms) not in (list, tuple) or not transforms:
        return None
    # A dataset may make a new `Compose` for each item, so a chain is known by the kinds of its transforms.
    key = (caller, *(id(step.__code__) if type(step) is FunctionType else type(step) for step in transforms))
    if (chain := _chains.get(key)) is None:
        if len(_chains) > _MAX_CACHED_CHAINS:
            _chains.clear()
        chain = _chains[key] = _add_transform_nodes(transforms, caller, descriptions.creation_line(compose))
    if chain[0] is caller.first_follower:
        caller.examine(inputs[0] if len(inputs) == 1 else inputs)
    timed = [functools.partial(node.call, transform) for node, transform in zip(chain, transforms, strict=True)]
    return SimpleNamespace(transforms=timed)


def _add_transform_nodes(transforms: list[Callable[..., Any]], caller: Node, compose_line: str | None) -> list[Node]:
    names = [descriptions.find_name(transform) for transform in transforms]
    chain_hash = descriptions.short_hash(names)
    chain = [
        caller.add_input(
            f"{chain_hash}.{position}",
            names[position],
            descriptions.find_settings(transform),
            descriptions.find_location(transform, compose_line),
            counted=False,
            follows=True,
        )
        for position, transform in enumerate(transforms)
    ]
    if caller.first_follower is None:  # the edge from the caller shows what the first transform is given
        caller.first_follower = chain[0]
    return chain
