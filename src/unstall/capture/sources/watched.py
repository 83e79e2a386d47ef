"""Treat any iterable as a loader: `unstall.watch`."""

from __future__ import annotations

import copy
import functools
import operator
import sys
from collections.abc import Callable
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple

from unstall.capture import session
from unstall.capture.hooks import hiding
from unstall.capture.inspection.objects import members
from unstall.capture.recorder import asyncio_waits
from unstall.capture.recorder.epoch import Epoch
from unstall.capture.recorder.loader import CreationSite, LoaderRecorder
from unstall.capture.recorder.process import ProcessRecorder, current_recorder
from unstall.capture.sources import awaited, iterators


def watch(iterable: Any, name: str | None, role: str | None, count_fn: Callable[[Any], int] | None) -> Any:
    """Return a `Watched` proxy that has `len()`, `next()` and their like exactly if `iterable` has them."""

    def has(method: str) -> bool:
        return hasattr(type(iterable), method)

    bases: list[type] = [_Sized] if has("__len__") else []
    if has("__iter__") or has("__getitem__"):
        bases.append(_Iterator if has("__next__") and has("__iter__") else _Iterable)
    if has("__aiter__"):
        asyncio_waits.hook_event_loop()
        bases.append(_AsyncIterator if has("__anext__") else _AsyncIterable)
    return _combine_classes(tuple(bases))(_WatchArguments(iterable, name, role, count_fn))


class _WatchArguments(NamedTuple):
    iterable: Any
    name: str | None
    role: str | None
    count_fn: Callable[[Any], int] | None

    def create_loader_recorder(self, recorder: ProcessRecorder, key: str, location: str | None) -> LoaderRecorder:
        """Make the recorder for this iterable. By default it is named after its dataset, or else after itself."""
        is_dict = issubclass(type(self.iterable), dict)
        dataset = self.iterable if is_dict else members(self.iterable).get("dataset", self.iterable)
        is_generator = type(dataset) in (GeneratorType, AsyncGeneratorType)
        name = self.name or (dataset.__name__ if is_generator else type(dataset).__name__)
        loader = LoaderRecorder(recorder, key=f"{key}.{name}.{self.role}", name=name, location=location, role=self.role)
        loader.count_fn = self.count_fn
        return loader


class Watched:
    """A proxy for an iterable, which is timed whenever this process records, and passed through when it does not.

    Its own attributes start with `_unstall`, since all other names belong to the iterable.
    """

    _unstall: _WatchArguments
    _unstall_site: CreationSite

    def __init__(self, arguments: _WatchArguments) -> None:
        vars(self).update(_unstall=arguments, _unstall_site=CreationSite())

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_unstall").iterable, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._unstall.iterable, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._unstall.iterable, name)

    def __copy__(self) -> Any:
        return watch(*self._unstall._replace(iterable=copy.copy(self._unstall.iterable)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return watch(*self._unstall._replace(iterable=copy.deepcopy(self._unstall.iterable, memo)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A process that is being spawned goes on watching. Any other pickle must load where unstall is absent.
        context = sys.modules.get("multiprocessing.context")
        if context is not None and context.get_spawning_popen() is not None:
            return watch, tuple(self._unstall)
        return operator.getitem, ([self._unstall.iterable], 0)

    @session.guarded
    def _unstall_new_epoch(self, *, as_node: bool = True) -> Epoch | None:
        if (recorder := current_recorder()) is None:
            return None
        epoch = Epoch(self._unstall_site.loader_recorder(recorder, self._unstall.create_loader_recorder), next)
        if as_node:
            epoch.as_node()
        return epoch


class _Sized(Watched):
    def __len__(self) -> int:
        return len(self._unstall.iterable)


class _Iterable(Watched):
    def __iter__(self) -> Any:
        iterable, epoch = self._unstall.iterable, self._unstall_new_epoch()
        try:
            return iter(iterable) if epoch is None else iterators.stand_in(epoch.open(iter, iterable), epoch.pull)
        except BaseException:
            hiding.hide_frames()
            raise


class _Iterator(_Iterable):
    """An iterator may be read with `next()` alone, from before a recording begins until after it ends."""

    _unstall_epoch: Epoch | None = None

    def __iter__(self) -> Any:
        # Some loaders are their own iterator, and start over here.
        if hasattr(type(self._unstall.iterable).__iter__, "__code__"):
            vars(self)["_unstall_epoch"] = None
            return super().__iter__()
        return self

    def __next__(self) -> Any:
        epoch = self._unstall_epoch
        if epoch is None or epoch.recorder.closed:
            epoch = vars(self)["_unstall_epoch"] = self._unstall_new_epoch()
        try:
            return next(self._unstall.iterable) if epoch is None else epoch.pull(self._unstall.iterable)
        except BaseException:
            hiding.hide_frames()
            raise


class _AsyncIterable(Watched):
    def __aiter__(self) -> Any:
        return awaited.async_stand_in(aiter(self._unstall.iterable), self._unstall_new_epoch(as_node=False))


class _AsyncIterator(_AsyncIterable):
    def __anext__(self) -> Any:
        if "_unstall_batches" not in vars(self):
            vars(self)["_unstall_batches"] = self.__aiter__()
        return anext(self._unstall_batches)


@functools.cache
def _combine_classes(bases: tuple[type, ...]) -> type:
    return type(Watched.__name__, bases, {})
