"""Chains of the program's own generators, where JAX or `--source` suggests that no library does the loading.

Each generator function at the top level of one of the user's modules or classes is a node. The outermost is a
loader if what it yields holds arrays.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic_ns
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from unstall.capture import session
from unstall.capture.graph import describing, nodes
from unstall.capture.graph.beside import Beside
from unstall.capture.graph.nodes import Node
from unstall.capture.graph.structure import holds_arrays
from unstall.capture.hooks import imports
from unstall.capture.hooks.events import on_definition
from unstall.capture.hooks.in_place import hook_function
from unstall.capture.inspection.locations import code_origin, file_origin, user_call_line
from unstall.capture.recorder.epoch import Epoch
from unstall.capture.recorder.loader import LoaderRecorder
from unstall.capture.recorder.process import ProcessRecorder, current_recorder
from unstall.capture.session import try_inspect
from unstall.capture.sources import iterators
from unstall.capture.sources.iterators import time_as_node

# Some of these hash or pickle the user's functions, and all of them are seen without this.
_LOADING_LIBRARIES = ("torch", "grain", "datasets", "tensorflow")

_no_loaders: set[CodeType] = set()
_locations: dict[CodeType, str | None] = {}
_feeds: dict[str, LoaderRecorder] = {}
_starters: Beside[Node] = Beside()
"""By thread, the node that started it."""


def adapt(module: ModuleType) -> None:
    """Call this once `jax` is imported."""
    enable()


@functools.cache
def enable() -> None:
    """Hook the generator functions that there are, and those to come."""
    if session.ENVIRONMENT_TRIAL in os.environ:  # a benchmark measures them as they are
        return
    for module in list(sys.modules.values()):
        _search_module(module)
    imports.after_import(imports.EVERY_MODULE, _search_module)
    frame: FrameType | None = sys._getframe()
    while frame is not None:  # modules that are still being run, such as the script, have more to define
        if frame.f_code.co_name == "<module>" and file_origin(frame.f_code.co_filename) == "user":
            names = [code.co_name for code in frame.f_code.co_consts if _has_generator(code)]
            on_definition(frame.f_code, frame.f_globals, names, _search, asked=False)
        frame = frame.f_back
    hook_function(threading.Thread.start, _noting_starter)


def _noting_starter(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    if (node := nodes.current()) is not None:
        _starters.keep(thread, node)
    start(thread)


def _has_generator(code: object) -> bool:
    if not isinstance(code, CodeType) or not code.co_name.isidentifier():
        return False
    is_class = not code.co_flags & inspect.CO_OPTIMIZED
    return any(map(_has_generator, code.co_consts)) if is_class else bool(code.co_flags & inspect.CO_GENERATOR)


def _search_module(module: object) -> None:
    if type(module) is ModuleType:
        _search(vars(module))


@session.guarded
def _search(namespace: dict[str, Any]) -> None:
    file = namespace.get("__file__")
    if not isinstance(file, str) or file_origin(file) != "user" or _has_library():
        return
    for value in list(namespace.values()):
        is_class = issubclass(type(value), type) and vars(value).get("__module__") == namespace.get("__name__")
        for function in list(vars(value).values()) if is_class else [value]:
            if _is_plain_generator(function):
                hook_function(function, _begin)


def _has_library() -> bool:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LOADING_LIBRARIES)
    return any(file and file_origin(file) == "library" for file in files)


def _is_plain_generator(value: Any) -> bool:
    is_generator = type(value) is FunctionType and bool(value.__code__.co_flags & inspect.CO_GENERATOR)
    # One that calls itself would reach the recursion limit at half its depth.
    return is_generator and code_origin(value.__code__) == "user" and not _calls_itself(value)


def _calls_itself(function: FunctionType) -> bool:
    return function.__name__ in function.__code__.co_names and not function.__name__.startswith("__")


def _begin(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    generator = function(*args, **kwargs)
    placed = _placed(generator, function, dict(zip(function.__code__.co_varnames, args, strict=False)) | kwargs)
    return generator if placed is None else placed


@session.guarded
def _placed(generator: Any, function: FunctionType, given: dict[str, Any]) -> Any:
    if (recorder := current_recorder()) is None or _has_library():
        return None
    code, name = function.__code__, function.__qualname__.removesuffix(".__iter__")
    location = _locations.get(code) or _locations.setdefault(code, describing.location(function))
    slot = f"{name}.{location}"

    def node_under(consumer: Node, **more: int) -> Node:
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        settings = {key: value for key, value in given.items() if key in named}
        return consumer.inputs.get(slot) or consumer.input(slot, name, describing.settings(settings), location, **more)

    if (consumer := nodes.anchor()) is not None:
        # A function that calls itself, or that `watch` has made a node already, is one node.
        is_again = slot in consumer.path or consumer.description.get("name") == name
        return None if is_again else time_as_node(generator, node_under(consumer))
    if (starter := _starters.get(id(threading.current_thread()))) is not None:
        starter.waits = 1
        return time_as_node(generator, node_under(starter, threads=1))
    if code in _no_loaders or os.environ.get(session.ENVIRONMENT_SOURCES):
        return None
    key = f"{slot}.{user_call_line()}"  # one function often serves training and evaluation, from different lines
    outermost = _Outermost(code, recorder, key, node_under(recorder.forest.tree(key, None).root))
    return iterators.stand_in(generator, outermost.advance)


class _Outermost:
    """Reads a generator that no other one reads. Its first element tells whether it is a loader."""

    def __init__(self, code: CodeType, recorder: ProcessRecorder, key: str, node: Node) -> None:
        self._code, self._recorder, self._key, self._node = code, recorder, key, node
        self._advance: Callable[[Any], Any] | None = self._epoch().pull if key in _feeds else None

    def advance(self, generator: Iterator[Any]) -> Any:
        """`next(generator)`."""
        if self._advance is not None:
            return self._advance(generator)
        start = monotonic_ns()
        first = self._node.pull(generator)
        self._advance = self._decide(first, start, monotonic_ns()) or next
        return first

    @session.guarded
    def _decide(self, first: object, start: int, end: int) -> Callable[[Any], Any] | None:
        if not try_inspect(holds_arrays, first):
            _no_loaders.add(self._code)
            return None
        epoch = self._epoch()
        epoch.add_batch(first, start, end)
        return epoch.pull

    def _epoch(self) -> Epoch:
        key, recorder, described = self._key, self._recorder, self._node.description
        if key not in _feeds or _feeds[key].recorder is not recorder:
            _feeds[key] = LoaderRecorder(recorder, key=key, name=described["name"], location=described["location"])
        return Epoch(_feeds[key], self._node.pull)
