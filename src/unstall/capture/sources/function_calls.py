"""Treat a function, such as `get_batch(split)`, as a loader: each call, or each element that it yields, is a batch."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from unstall.capture import session
from unstall.capture.hooks import in_place
from unstall.capture.hooks.events import OnRelease
from unstall.capture.inspection.locations import short_path
from unstall.capture.recorder import asyncio_waits
from unstall.capture.recorder.epoch import Epoch
from unstall.capture.recorder.loader import LoaderRecorder
from unstall.capture.recorder.process import ProcessRecorder, current_recorder
from unstall.capture.sources import awaited, iterators

_EVAL_SPLITS = frozenset({"val", "valid", "validation", "eval", "evaluation", "test", "dev"})

_timed_subclass_ids: weakref.WeakKeyDictionary[FunctionType, set[int]] = weakref.WeakKeyDictionary()


def time_function(
    function: FunctionType, name: str, subclass: type | None, on_redefinition: Callable[[], object]
) -> None:
    """Time each call as a batch. For a generator function, `__iter__` or `__aiter__`, time each element instead.

    If the function is a method that `subclass` only inherits, just the calls on that class's objects count.
    `on_redefinition` is called once the function is gone, as when the script defines its name again.
    """
    if id(subclass) in (subclass_ids := _timed_subclass_ids.setdefault(function, set())):
        return
    subclass_ids.add(id(subclass))
    inner = inspect.unwrap(function)
    is_async = inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)
    if is_async and inspect.isfunction(inner) and not function.__code__.co_flags & in_place.SUSPENDING_FLAGS:
        function = inner  # a plain decorator may hand the coroutine on, and then takes no time itself
    source = _FunctionSource(inner if inspect.isfunction(inner) else function, name, on_redefinition)
    wrapper: Callable[..., Any]
    if inspect.isasyncgenfunction(function) or function.__name__ == "__aiter__":
        wrapper = source.iterate_async
    elif inspect.iscoroutinefunction(function):
        wrapper = source.call_async
    elif inspect.isgeneratorfunction(function) or inspect.isgeneratorfunction(inner) or function.__name__ == "__iter__":
        wrapper = source.iterate
    else:
        wrapper = source.call
    if wrapper in (source.iterate_async, source.call_async):
        asyncio_waits.hook_event_loop()
    in_place.hook_function(function, wrapper if subclass is None else functools.partial(_only_for, subclass, wrapper))


def _only_for(
    cls: type, wrapper: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a method through `wrapper` for objects of this class, and directly for all others."""
    is_instance = args and issubclass(type(args[0]), cls)
    return wrapper(original, *args, **kwargs) if is_instance else original(*args, **kwargs)


class _FunctionSource:
    """Times one function. It may serve both training and evaluation, so its calls are sorted into two loaders."""

    def __init__(self, function: FunctionType, name: str, on_release: Callable[[], object]) -> None:
        code = in_place.unhooked_function(function).__code__
        self._name = name
        self._location = f"{short_path(code.co_filename)}:{code.co_firstlineno}"
        self._loaders: dict[bool, LoaderRecorder] = {}  # this and `_epochs` are keyed by whether they evaluate
        self._epochs: dict[bool, Epoch] = {}
        self._last_call_evaluated = False
        self._returns_iterators = True  # a decorator may instead make one batch of all a generator's elements
        self._on_release = OnRelease(on_release)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Time a call that returns a batch."""
        if _is_under_jit_trace():
            return function(*args, **kwargs)
        evaluates = _is_evaluation((*args, *kwargs.values()) if kwargs else args)
        epoch = self._epochs.get(evaluates) if evaluates is self._last_call_evaluated else None
        if epoch is None or session.current is None or epoch.recorder is not session.current.recorder:
            epoch = self._epoch_for_call(evaluates)
        return function(*args, **kwargs) if epoch is None else epoch.pull((function, args, kwargs))

    def call_async(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Time a call whose result gives a batch when it is awaited."""
        epoch = self._epoch_for_call(_is_evaluation((*args, *kwargs.values())), as_node=False)
        return function(*args, **kwargs) if epoch is None else awaited.await_batch(epoch, function(*args, **kwargs))

    def iterate(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Time a call that returns an iterator over batches."""
        if not self._returns_iterators:
            return self.call(function, *args, **kwargs)
        if (epoch := self._epoch_for_iterator((*args, *kwargs.values()))) is None:
            return function(*args, **kwargs)
        epoch.as_node()
        iterator = epoch.open(_make_call, (function, args, kwargs))
        self._returns_iterators = type(iterator) not in (list, tuple, dict)
        return iterators.time_iterator(iterator, epoch)

    def iterate_async(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Time a call that returns an asynchronous iterator over batches."""
        epoch, is_private = self._epoch_for_iterator((*args, *kwargs.values())), inspect.isasyncgenfunction(function)
        return awaited.time_async_iterator(function(*args, **kwargs), epoch, is_private=is_private)

    @session.guarded
    def _epoch_for_call(self, evaluates: bool, *, as_node: bool = True) -> Epoch | None:
        """Return the epoch of a call. Training is one long epoch, and each evaluation is one until training goes on."""
        if (recorder := current_recorder()) is None:
            return None
        self._last_call_evaluated = evaluates
        if not evaluates and True in self._epochs:
            self._epochs.pop(True).release()
        epoch = self._epochs.get(evaluates)
        if epoch is None or epoch.recorder is not recorder:
            epoch = self._epochs[evaluates] = Epoch(self._loader(recorder, evaluates), _make_call)
            if as_node:
                epoch.as_node()
        return epoch

    @session.guarded
    def _epoch_for_iterator(self, arguments: tuple[Any, ...]) -> Epoch | None:
        if (recorder := current_recorder()) is None:
            return None
        return Epoch(self._loader(recorder, _is_evaluation(arguments)), next)

    def _loader(self, recorder: ProcessRecorder, evaluates: bool) -> LoaderRecorder:
        if evaluates not in self._loaders or self._loaders[evaluates].recorder is not recorder:
            role, location = "eval" if evaluates else None, self._location
            loader = LoaderRecorder(recorder, key=f"{location}.{role}", name=self._name, location=location, role=role)
            self._loaders[evaluates] = loader
        return self._loaders[evaluates]


def _is_evaluation(arguments: tuple[Any, ...]) -> bool:
    """Return whether a call is for evaluation: an argument names such a split, or torch's gradients are off."""
    for argument in arguments:
        if type(argument) is str and argument in _EVAL_SPLITS:
            return True
        if type(argument) is str and argument == "train":  # what follows may be a parameter's default
            break
    is_grad_enabled = getattr(sys.modules.get("torch._C"), "is_grad_enabled", None)
    return is_grad_enabled is not None and not is_grad_enabled()


def _is_under_jit_trace() -> bool:
    """Return whether `torch.jit.trace` runs. A batch's sizes are tensors then, and reading them would be traced."""
    is_tracing = getattr(sys.modules.get("torch._C"), "_is_tracing", None)
    return is_tracing is not None and bool(is_tracing())


def _make_call(call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]) -> Any:
    function, args, kwargs = call
    return function(*args, **kwargs)
