"""Each transform of a `Compose`, of either of torchvision's versions, as a node after whatever calls it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from unstall.capture import versions
from unstall.capture.graph import describing, nodes
from unstall.capture.graph.nodes import Node
from unstall.capture.hooks import hiding
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection.objects import members
from unstall.capture.session import try_inspect

_MAX_CHAINS = 1024
_chains: dict[tuple[object, ...], list[Node]] = {}


def adapt(module: ModuleType) -> None:
    """Hook the module's `Compose`."""
    compose = module.Compose
    hook_function(compose.__call__ if "__call__" in vars(compose) else compose.forward, _call)
    describing.note_sites(compose)


def _call(original: Callable[..., Any], compose: Any, /, *args: Any, **kwargs: Any) -> Any:
    host = nodes.timed_now()
    if host is None or not args or not versions.is_known("torchvision") or hiding.is_under_compiler():
        return original(compose, *args, **kwargs)
    return original(try_inspect(_view, compose, host, args) or compose, *args, **kwargs)


def _view(compose: Any, host: Node, inputs: tuple[Any, ...]) -> SimpleNamespace | None:
    """What `Compose` needs of itself. A dataset may make a new one for each item, so a chain is known by its kinds."""
    transforms: list[Callable[..., Any]] = members(compose).get("transforms", ())
    if type(transforms) not in (list, tuple) or not transforms:
        return None
    key = (host, *(id(t.__code__) if type(t) is FunctionType else type(t) for t in transforms))
    if (chain := _chains.get(key)) is None:
        if len(_chains) > _MAX_CHAINS:
            _chains.clear()
        chain = _chains[key] = _chain(transforms, host, describing.site(compose))
    if chain and chain[0] is host.first_follower:
        host.size(inputs[0] if len(inputs) == 1 else inputs)
    return SimpleNamespace(transforms=[functools.partial(n.call, t) for n, t in zip(chain, transforms, strict=True)])


def _chain(transforms: list[Callable[..., Any]], host: Node, site: str | None) -> list[Node]:
    names = [describing.name(transform) for transform in transforms]
    slot, chain = describing.fingerprint(names), []
    for at, (name, transform) in enumerate(zip(names, transforms, strict=True)):
        words = (name, describing.parameters(transform), describing.location(transform, site))
        chain.append(host.input(f"{slot}.{at}", *words, counted=False, follows=True))
    if chain and host.first_follower is None:  # the edge from the host now shows what the first transform is given
        host.first_follower = chain[0]
    return chain
