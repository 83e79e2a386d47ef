"""Treat any iterable as a loader: `unstall.watch`."""

from __future__ import annotations

import copy
import functools
import operator
import sys
from collections.abc import Callable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from unstall.capture import awaiting, hooks, iterators, session, tasks
from unstall.capture.epochs import Epoch
from unstall.capture.feeds import Feed, Origin
from unstall.capture.inspection import objects
from unstall.capture.recorder import Recorder


class Watched:
    """An iterable that is timed whenever this process records, and is passed through when it does not."""

    _unstall: tuple[Any, str | None, str | None, Callable[[Any], int] | None]
    _unstall_origin: Origin

    def __init__(self, iterable: Any, name: str | None, role: str | None, count_fn: Callable[[Any], int] | None):
        vars(self).update(_unstall=(iterable, name, role, count_fn), _unstall_origin=Origin())

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_unstall")[0], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._unstall[0], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._unstall[0], name)

    def __copy__(self) -> Any:
        return watch(copy.copy(self._unstall[0]), *self._unstall[1:])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return watch(copy.deepcopy(self._unstall[0], memo), *self._unstall[1:])

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A process that is being spawned goes on watching. Any other pickle must load where unstall is absent."""
        processes = sys.modules.get("multiprocessing.context")
        if processes is not None and processes.get_spawning_popen() is not None:
            return watch, self._unstall
        return operator.getitem, ([self._unstall[0]], 0)

    @session.guarded
    def _unstall_epoch(self, *, as_node: bool = True) -> Epoch | None:
        if (recorder := session.recorder()) is None:
            return None
        epoch = Epoch(self._unstall_origin.feed(recorder, self._unstall_feed), next)
        if as_node:
            epoch.as_node()
        return epoch

    def _unstall_feed(self, recorder: Recorder, key: str, location: str | None) -> Feed:
        iterable, name, role, count_fn = self._unstall
        inside = iterable if issubclass(type(iterable), dict) else objects.members(iterable).get("dataset", iterable)
        is_generator = type(inside) in (GeneratorType, AsyncGeneratorType)
        name = name or (inside.__name__ if is_generator else type(inside).__name__)
        feed = Feed(recorder, key=f"{key}.{name}.{role}", name=name, location=location, role=role)
        feed.count_fn = count_fn
        return feed


class _Iterable(Watched):
    def __iter__(self) -> Any:
        iterable, epoch = self._unstall[0], self._unstall_epoch()
        try:
            return iter(iterable) if epoch is None else iterators.stand_in(epoch.open(iter, iterable), epoch.pull)
        except BaseException:
            hooks.hide_frames()
            raise


class _Iterator(_Iterable):
    """An iterator may be read with `next()` alone, from before a recording begins until after it ends."""

    _unstall_current: Epoch | None = None

    def __iter__(self) -> Any:
        # Some loaders are their own iterator, and start over here.
        if hasattr(type(self._unstall[0]).__iter__, "__code__"):
            vars(self)["_unstall_current"] = None
            return super().__iter__()
        return self

    def __next__(self) -> Any:
        epoch = self._unstall_current
        if epoch is None or epoch.feed.recorder.closed:
            epoch = vars(self)["_unstall_current"] = self._unstall_epoch()
        try:
            return next(self._unstall[0]) if epoch is None else epoch.pull(self._unstall[0])
        except BaseException:
            hooks.hide_frames()
            raise


class _AsynchronousIterable(Watched):
    def __aiter__(self) -> Any:
        return awaiting.Batches(aiter(self._unstall[0]), self._unstall_epoch(as_node=False))


class _AsynchronousIterator(_AsynchronousIterable):
    def __anext__(self) -> Any:
        if "_unstall_batches" not in vars(self):
            vars(self)["_unstall_batches"] = self.__aiter__()
        return anext(self._unstall_batches)


class _Sized(Watched):
    def __len__(self) -> int:
        return len(self._unstall[0])


@functools.cache
def _combined(bases: tuple[type, ...]) -> type:
    return type(Watched.__name__, bases, {})


def watch(iterable: Any, name: str | None, role: str | None, count_fn: Callable[[Any], int] | None) -> Any:
    """The stand-in that has `len()`, `next()` and their like exactly if `iterable` has them."""

    def has(*methods: str) -> bool:
        return any(hasattr(type(iterable), method) for method in methods)

    bases: list[type] = [_Sized] * has("__len__")
    if has("__iter__", "__getitem__"):
        bases.append(_Iterator if has("__next__") and has("__iter__") else _Iterable)
    if has("__aiter__"):
        tasks.follow()
        bases.append(_AsynchronousIterator if has("__anext__") else _AsynchronousIterable)
    return _combined(tuple(bases))(iterable, name, role, count_fn)
