"""Treat each call of a function, such as `get_batch(split)`, as one batch."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from unstall.capture import awaiting, definitions, hooks, iterators, session, tasks
from unstall.capture.epochs import Epoch
from unstall.capture.feeds import Feed
from unstall.capture.inspection.locations import short_path
from unstall.capture.recorder import Recorder

_EVAL_SPLITS = frozenset({"val", "valid", "validation", "eval", "evaluation", "test", "dev"})

_timed: weakref.WeakKeyDictionary[FunctionType, set[int]] = weakref.WeakKeyDictionary()


class _Function:
    """One function serves training and evaluation, so its calls are sorted into two feeds."""

    def __init__(self, function: FunctionType, name: str) -> None:
        code = hooks.unhooked(function).__code__
        self._name = name
        self._location = f"{short_path(code.co_filename)}:{code.co_firstlineno}"
        self._feeds: dict[bool, Feed] = {}
        self._epochs: dict[bool, Epoch] = {}
        self._evaluates = False  # in the latest call
        self._iterates = True  # unless a decorator makes one batch of a generator's elements
        self.on_release: object = None

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What it returns is a batch."""
        if _is_traced():
            return function(*args, **kwargs)
        evaluates = _evaluates((*args, *kwargs.values()) if kwargs else args)
        epoch = self._epochs.get(evaluates) if evaluates is self._evaluates else None
        if epoch is None or session.current is None or epoch.feed.recorder is not session.current.recorder:
            epoch = self._epoch_of_call(evaluates)
        return function(*args, **kwargs) if epoch is None else epoch.pull((function, args, kwargs))

    def call_asynchronously(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Awaiting what it returns gives a batch."""
        epoch = self._epoch_of_call(_evaluates((*args, *kwargs.values())), as_node=False)
        return function(*args, **kwargs) if epoch is None else awaiting.batch(epoch, function(*args, **kwargs))

    def iterate(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What it returns is an iterator over batches."""
        if not self._iterates:
            return self.call(function, *args, **kwargs)
        if (epoch := self._epoch_of_iterator((*args, *kwargs.values()))) is None:
            return function(*args, **kwargs)
        epoch.as_node()
        made = epoch.open(_call, (function, args, kwargs))
        self._iterates = type(made) not in (list, tuple, dict)
        return iterators.timed(made, epoch)

    def iterate_asynchronously(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What it returns is an asynchronous iterator over batches."""
        epoch = self._epoch_of_iterator((*args, *kwargs.values()))
        return awaiting.timed(function(*args, **kwargs), epoch, is_private=inspect.isasyncgenfunction(function))

    @session.guarded
    def _epoch_of_call(self, evaluates: bool, *, as_node: bool = True) -> Epoch | None:
        """Training is one long epoch; each evaluation is one that ends when training goes on."""
        if (recorder := session.recorder()) is None:
            return None
        self._evaluates = evaluates
        if not evaluates and True in self._epochs:
            self._epochs.pop(True).release()
        epoch = self._epochs.get(evaluates)
        if epoch is None or epoch.feed.recorder is not recorder:
            epoch = self._epochs[evaluates] = Epoch(self._feed(recorder, evaluates), _call)
            if as_node:
                epoch.as_node()
        return epoch

    @session.guarded
    def _epoch_of_iterator(self, arguments: tuple[Any, ...]) -> Epoch | None:
        """Each iterator that the function returns is an epoch."""
        if (recorder := session.recorder()) is None:
            return None
        return Epoch(self._feed(recorder, _evaluates(arguments)), next)

    def _feed(self, recorder: Recorder, evaluates: bool) -> Feed:
        if evaluates not in self._feeds or self._feeds[evaluates].recorder is not recorder:
            role = "eval" if evaluates else None
            key = f"{self._location}.{role}"
            self._feeds[evaluates] = Feed(recorder, key=key, name=self._name, location=self._location, role=role)
        return self._feeds[evaluates]


def _evaluates(arguments: tuple[Any, ...]) -> bool:
    for argument in arguments:
        if type(argument) is str and argument in _EVAL_SPLITS:
            return True
        if type(argument) is str and argument == "train":  # what follows may be a parameter's default
            break
    is_grad_enabled = getattr(sys.modules.get("torch._C"), "is_grad_enabled", None)
    return is_grad_enabled is not None and not is_grad_enabled()


def _is_traced() -> bool:
    """Under `torch.jit.trace` a batch's sizes are tensors, and reading them would go into the trace."""
    is_tracing = getattr(sys.modules.get("torch._C"), "_is_tracing", None)
    return is_tracing is not None and bool(is_tracing())


def _call(call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]) -> Any:
    return call[0](*call[1], **call[2])


def time_function(function: FunctionType, name: str, heir: type | None, on_redefinition: Callable[[], object]) -> None:
    """Have each call timed as a batch, or for a generator function, `__iter__` or `__aiter__`, each element.

    Of a method that the class `heir` only inherits, the calls on that class's objects count.
    """
    if id(heir) in (heirs := _timed.setdefault(function, set())):
        return
    heirs.add(id(heir))
    inner = inspect.unwrap(function)
    is_asynchronous = inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)
    if is_asynchronous and inspect.isfunction(inner) and not function.__code__.co_flags & hooks.KINDS:
        function = inner  # a plain decorator may hand the coroutine on, and then takes no time itself
    source = _Function(inner if inspect.isfunction(inner) else function, name)
    source.on_release = definitions.OnRelease(on_redefinition)
    through: Callable[..., Any]
    if inspect.isasyncgenfunction(function) or function.__name__ == "__aiter__":
        through = source.iterate_asynchronously
    elif inspect.iscoroutinefunction(function):
        through = source.call_asynchronously
    elif inspect.isgeneratorfunction(function) or inspect.isgeneratorfunction(inner) or function.__name__ == "__iter__":
        through = source.iterate
    else:
        through = source.call
    if through in (source.iterate_asynchronously, source.call_asynchronously):
        tasks.follow()
    hooks.hook(function, through if heir is None else functools.partial(_only_for, heir, through))


def _only_for(
    kind: type, through: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    is_meant = args and issubclass(type(args[0]), kind)
    return through(original, *args, **kwargs) if is_meant else original(*args, **kwargs)
