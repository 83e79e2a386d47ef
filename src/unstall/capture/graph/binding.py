"""Time the methods of a library's objects as nodes, while the objects stay the library's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unstall.capture.graph import nodes
from unstall.capture.graph.beside import Beside
from unstall.capture.graph.nodes import Node
from unstall.capture.hooks.in_place import hook_function

_MAX_CONSUMERS = 16

_nodes: Beside[dict[Node | None, Node]] = Beside()


def bind(thing: object, node: Node, consumer: Node | None = None) -> None:
    """An object may serve several consumers. A call that comes from none of them goes to its latest node."""
    known = _nodes.get(id(thing))
    if known is None or len(known) > _MAX_CONSUMERS:
        known = _nodes.keep(thing, {})
    known[consumer] = known[None] = node


def node_of(thing: object) -> Node | None:
    """The node that the object is, for the calling thread."""
    known = _nodes.get(id(thing))
    return (known.get(nodes.current()) or known.get(None)) if known else None


def time_method(kind: type, name: str, *, many: bool = False) -> None:
    """Have a method that returns an element, or `many`, timed for the objects that are bound."""
    hook_function(getattr(kind, name, None), _call_many if many else _call)


def _call(original: Callable[..., Any], thing: object, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or (node := node_of(thing)) is None or (args and type(args[0]) is slice):
        return original(thing, *args, **kwargs)
    return node.call(original, thing, *args)


def _call_many(original: Callable[..., Any], thing: object, /, *args: Any, **kwargs: Any) -> Any:
    node = None if kwargs else node_of(thing)
    return original(thing, *args, **kwargs) if node is None else node.call_many(original, thing, *args)
