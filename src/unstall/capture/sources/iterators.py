"""Time `next()` of the program's iterators.

An iterator that is written in Python stays the program's own, and its `__next__` is hooked. Any other gets a stand-in.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from unstall.capture.graph.nodes import Node, bound_node
from unstall.capture.hooks import hiding, in_place
from unstall.capture.inspection.objects import cache_by_class
from unstall.capture.weak_id_map import WeakIdMap

if TYPE_CHECKING:
    from unstall.capture.recorder.epoch import Epoch
    from unstall.capture.recorder.workers import Worker

# A stand-in has its own of these, since Python uses them to make, find and destroy the stand-in itself.
_NEVER_FORWARDED = frozenset({
    "__new__", "__init__", "__del__", "__getattribute__", "__hash__", "__eq__", "__ne__", "__init_subclass__",
    "__class_getitem__", "__name__", "__qualname__",
})  # fmt: skip


class _Timing(NamedTuple):
    timer: Epoch | Worker
    original_next: object
    """The `__next__` that is timed. That of a subclass may call its base's, which is hooked too."""


_timings: WeakIdMap[_Timing] = WeakIdMap()


def time_iterator(iterator: Any, timer: Epoch | Worker) -> Any:
    """Have the iterator's elements timed as batches, and return what to give the program: it, or a stand-in."""
    cls = type(iterator)
    if not hasattr(cls, "__next__"):  # Python is about to say so
        return iterator
    if not can_hook(cls, "__next__") or _is_timed_for_another_loader(iterator, timer):
        timer.advance_by(next, bound_node(iterator))
        return stand_in(iterator, timer.pull)
    timer.advance_by(hook_next(cls), bound_node(iterator))
    route_next(iterator, timer)
    return iterator


def hook_next(cls: Any) -> Any:
    """Hook `__next__` of a class, for its objects that are bound to a node or routed. Return the original method."""
    code = getattr(method := cls.__next__, "__code__", None)
    return in_place.hook_function(method, _next if code and in_place.takes_only_self(code) else _next_with_arguments)


def route_next(iterator: object, timer: Epoch | Worker) -> None:
    """Make `next(iterator)` call `timer.pull`. The timer's `advance` must be built on what `hook_next` returns."""
    cls: Any = type(iterator)
    _timings.put(iterator, _Timing(timer, original_next := hook_next(cls)))
    in_place.add_shortcut(cls.__next__, original_next, iterator, timer.pull)


def can_hook(cls: Any, method_name: str) -> bool:
    """Return whether iterators of this class can be timed through their own method, and so need no stand-in."""
    method = getattr(cls, method_name, None)
    if type(method) is not FunctionType or not cls.__weakrefoffset__ or issubclass(cls, StandIn):
        return False
    return method.__code__.co_argcount + method.__code__.co_kwonlyargcount <= 1


def _is_timed_for_another_loader(iterator: object, timer: Epoch | Worker) -> bool:
    if (earlier := _timings.get(id(iterator))) is None:
        return False
    return earlier.timer.loader_state is not timer.loader_state and not earlier.timer.recorder.closed


def _next(original: Callable[[Any], Any], iterator: object) -> Any:
    timing = _timings.get(id(iterator))
    if timing is not None and timing.original_next is original:
        return timing.timer.pull(iterator)
    return original(iterator) if (node := bound_node(iterator)) is None else node.call(original, iterator)


def _next_with_arguments(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Serve a `__next__` that takes any arguments, as a decorator's wrapper does."""
    return _next(original, *args) if len(args) == 1 and not kwargs else original(*args, **kwargs)


class StandIn:
    """Passes for an iterator: it has its attributes, its class as `isinstance` sees it, its copies and its pickles.

    A subclass defines the methods that give elements, and uses `_unstall_advance` for them.
    """

    __slots__ = ("__weakref__", "_unstall_advance", "_unstall_iterator")
    _unstall_advance: Callable[..., Any]
    _unstall_iterator: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unstall_iterator, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._unstall_iterator, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._unstall_iterator, name)


class _IteratorStandIn(StandIn):
    __slots__ = ()

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        try:
            return self._unstall_advance(self._unstall_iterator)
        except BaseException:
            hiding.hide_frames()
            raise


def stand_in(iterator: object, advance: Callable[..., Any], base: type[StandIn] = _IteratorStandIn) -> Any:
    """Return an iterator that passes for `iterator`, and whose elements are `advance(iterator)`."""
    substitute: Any = object.__new__(_make_stand_in_class(type(iterator), base))
    object.__setattr__(substitute, "_unstall_advance", advance)
    object.__setattr__(substitute, "_unstall_iterator", iterator)
    return substitute


def time_as_node(iterator: Iterator[Any], node: Node) -> Any:
    """Return a stand-in for the iterator, whose elements are timed as the work of a node of the graph."""
    return stand_in(iterator, functools.partial(node.call, next))


@cache_by_class
def _make_stand_in_class(cls: type, base: type) -> type:
    """Return a subclass of `base` with the name and attributes of `cls`. Python looks for `__len__` on the class."""
    own = {*_NEVER_FORWARDED, *vars(StandIn), *vars(base)}
    attributes: dict[str, object] = {name: _ForwardedAttribute(name) for name in dir(cls) if name not in own}
    return type(cls.__name__, (base,), attributes | {"__module__": cls.__module__, "__slots__": ()})


class _ForwardedAttribute:
    """One of the iterator's attributes. It is callable because `copy`, for one, takes a method from the class."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, stand_in: StandIn | None, cls: type | None = None) -> Any:
        return self if stand_in is None else getattr(stand_in._unstall_iterator, self._name)

    def __call__(self, stand_in: StandIn, *arguments: Any) -> Any:
        return self.__get__(stand_in)(*arguments)
