"""Time `next()` of the program's iterators. Those written in Python stay its own; a stand-in serves for the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any, Protocol

from unstall.capture import hooks
from unstall.capture.graph.beside import Beside
from unstall.capture.graph.binding import node_of
from unstall.capture.graph.nodes import Node
from unstall.capture.inspection.objects import cache_by_class

if TYPE_CHECKING:
    from unstall.capture.epochs import Epoch


class Puller(Protocol):
    """An epoch, or a worker."""

    advance: Callable[[Any], Any]

    def pull(self, iterator: object) -> Any:
        """Call `advance(iterator)`."""


_pulls: Beside[tuple[Callable[[Any], Any], object]] = Beside()
"""By iterator: what times it, and the `__next__` which that stands for, since a subclass's may call its base's."""
_pull_of = _pulls.get


def _next(original: Callable[[Any], Any], iterator: object) -> Any:
    found = _pull_of(id(iterator))
    if found is not None and found[1] is original:
        return found[0](iterator)
    return original(iterator) if (node := node_of(iterator)) is None else node.call(original, iterator)


def _next_with_more(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a `__next__` that takes any arguments, as a decorator's wrapper does."""
    return _next(original, *args) if len(args) == 1 and not kwargs else original(*args, **kwargs)


def hook_next(kind: Any) -> Any:
    """Have `next()` timed for the objects of this class that are bound to a node or `keep_timed`. Returns it plain."""
    code = getattr(method := kind.__next__, "__code__", None)
    return hooks.hook(method, _next if code and hooks.takes_only_self(code) else _next_with_more)


def keep_timed(iterator: object, puller: Puller) -> None:
    """Make `next(iterator)` call `puller.pull`. Its `advance` must be built on what `hook_next` returns."""
    kind: Any = type(iterator)
    _pulls.keep(iterator, (puller.pull, plain := hook_next(kind)))
    hooks.shorten(kind.__next__, plain, iterator, puller.pull)


def timed_as_bound(iterator: Any, puller: Puller) -> Any:
    """What to give the program for a library's iterator, which may be bound to a node, so that `puller` times it."""
    stays, node = can_stay(type(iterator)), node_of(iterator)
    plain = hook_next(type(iterator)) if stays else next
    puller.advance = functools.partial(node.call, plain) if node else plain
    if not stays:
        return stand_in(iterator, puller.pull)
    keep_timed(iterator, puller)
    return iterator


def timed(iterator: Any, epoch: Epoch) -> Any:
    """What to give the program for any `iterator`, so that its elements are the batches of `epoch`."""
    kind = type(iterator)
    if not hasattr(kind, "__next__"):  # Python is about to say so
        return iterator
    earlier = getattr(found[0], "__self__", None) if (found := _pull_of(id(iterator))) else epoch
    if not can_stay(kind) or getattr(earlier, "feed", None) is not epoch.feed:  # or another source times it already
        epoch.advance_by(next)
        return stand_in(iterator, epoch.pull)
    epoch.advance_by(hook_next(kind))
    keep_timed(iterator, epoch)
    return iterator


def passing(iterator: Iterator[Any], node: Node) -> Any:
    """A stand-in for the iterator whose elements `node` produces."""
    return stand_in(iterator, functools.partial(node.call, next))


def can_stay(kind: Any, name: str = "__next__") -> bool:
    """Whether such an iterator can be timed through its own method of that name."""
    method = getattr(kind, name, None)
    if type(method) is not FunctionType or not kind.__weakrefoffset__ or issubclass(kind, _StandIn):
        return False
    return method.__code__.co_argcount + method.__code__.co_kwonlyargcount <= 1


class _StandIn:
    """All but `next()` goes to the iterator: its attributes, its class as `isinstance` sees it, copies and pickles."""

    __slots__ = ("__weakref__", "_unstall_advance", "_unstall_iterator")
    _unstall_advance: Callable[[Any], Any]
    _unstall_iterator: Any

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        try:
            return self._unstall_advance(self._unstall_iterator)
        except BaseException:
            hooks.hide_frames()
            raise

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._unstall_iterator, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._unstall_iterator, name)


def stand_in(iterator: Iterator[Any], advance: Callable[[Any], Any]) -> Any:
    """An iterator that passes for `iterator`, and whose elements are `advance(iterator)`."""
    made: Any = object.__new__(_stand_in_class(type(iterator)))
    object.__setattr__(made, "_unstall_advance", advance)
    object.__setattr__(made, "_unstall_iterator", iterator)
    return made


@cache_by_class
def _stand_in_class(kind: type) -> type:
    """It has the name of `kind`, and each attribute of it: Python looks for `__len__` on the class."""
    kept = {*vars(_StandIn), "__new__", "__init__", "__del__", "__getattribute__", "__getattr__", "__hash__", "__eq__"}
    kept |= {"__ne__", "__init_subclass__", "__class_getitem__", "__name__", "__qualname__"}
    fields: dict[str, object] = {name: _Forwarding(name) for name in dir(kind) if name not in kept}
    fields |= {"__module__": kind.__module__, "__slots__": (), "__getattr__": _attribute}
    return type(kind.__name__, (_StandIn,), fields)


class _Forwarding:
    """One of the iterator's attributes. `copy`, for one, takes a method from the class and calls it there."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, stand_in: _StandIn | None, kind: type | None = None) -> Any:
        return self if stand_in is None else getattr(stand_in._unstall_iterator, self._name)

    def __call__(self, stand_in: _StandIn, *arguments: Any) -> Any:
        return self.__get__(stand_in)(*arguments)


def _attribute(self: _StandIn, name: str) -> Any:
    return getattr(self._unstall_iterator, name)
