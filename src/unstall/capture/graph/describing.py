"""Names, parameters and places for the program's objects. Of their attributes only numbers are kept, never text."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from types import CodeType, FunctionType, MethodType
from typing import Any
from zlib import crc32

from unstall.capture import session
from unstall.capture.graph.beside import Beside
from unstall.capture.hooks.in_place import hook_function, unhooked_function
from unstall.capture.inspection.locations import file_origin, short_path, source_file, user_call_line
from unstall.capture.inspection.objects import members
from unstall.common.masking import allow_list

_MAX_PARAMETERS, _MAX_NUMBERS, _MAX_ATTRIBUTES, _MAX_WRAPPINGS = 6, 4, 64, 8
_METHODS = ("forward", "map", "random_map", "filter", "flat_map", "__call__", "__getitem__", "__iter__", "next", "run")
_STATE = re.compile(r"training|call_super_init|dump_patches|epoch|_.*")

_sites: Beside[str] = Beside()


@session.guarded
def note_site(made: object) -> None:
    """Remember the line of the user's code that is making this object, unless one is known."""
    if _sites.get(id(made)) is None and (line := user_call_line()) is not None:
        _sites.keep(made, line)


def note_sites(kind: Any) -> None:
    """Do so for each object of a class."""
    hook_function(kind.__init__, _noting_site)


def _noting_site(original: Callable[..., None], made: object, /, *args: Any, **kwargs: Any) -> None:
    original(made, *args, **kwargs)
    note_site(made)


def site(made: object) -> str | None:
    """The line that `note_site` saw."""
    return _sites.get(id(made))


def location(thing: object, fallback: str | None = None) -> str | None:
    """Where the user made it, or else wrote it, or else `fallback`, or else where a library has it."""
    if (function := _main_function(_unwrapped(thing))) is None:
        return site(thing) or fallback
    file = source_file(function.__code__, function.__globals__)
    written = f"{short_path(file)}:{function.__code__.co_firstlineno}"
    return site(thing) or (written if file_origin(file) == "user" else fallback or written)


def name(thing: object) -> str:
    """Of a function, or of another object's class."""
    thing = _unwrapped(thing)
    if type(thing) is MethodType:
        method = getattr(thing.__func__, "__name__", "__call__")
        return name(thing.__self__) + ("" if method in _METHODS else f".{method}")
    is_named = issubclass(type(thing), (FunctionType, type, type(len)))
    wrapped = members(thing, _MAX_ATTRIBUTES).get("__name__")  # as NumPy's and JAX's functions have
    return str(thing.__name__ if is_named else wrapped if type(wrapped) is str else type(thing).__name__).strip("<>")


def snake_case(class_name: str) -> str:
    """`flat_map` for `_FlatMap`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", class_name.lstrip("_")).lower()


def parameters(thing: object) -> str:
    """The settings of a transform or a dataset, as far as they are numbers."""
    if type(thing) is functools.partial:
        return settings(thing.keywords)
    fields = members(thing, _MAX_ATTRIBUTES)
    names = [key for key in fields if type(key) is str and not _STATE.fullmatch(key)]
    makers = [code for base in type(thing).__mro__ if (code := _function_code(vars(base).get("__init__")))]
    if makers and file_origin(makers[0].co_filename) == "library":
        # What the user could not have passed is the library's own bookkeeping.
        taken = {key for code in makers for key in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
        names = [key for key in names if key in taken]
    return settings({key: fields[key] for key in names})


def settings(values: Mapping[str, object]) -> str:
    """`size=224, p=0.5`. Left out are None, text, secrets, and a seed, which often changes by the epoch."""
    words = {key: word for key, value in values.items() if key != "seed" and (word := _word(value)) is not None}
    return ", ".join(
        [f"{key}={word}" for key, word in words.items() if not allow_list.is_secret(key)][:_MAX_PARAMETERS]
    )


def listed(*parts: str | None) -> str:
    """Those that are not empty, as one node's parameters."""
    return ", ".join(filter(None, parts))


def fingerprint(words: Iterable[object]) -> str:
    """A short stand-in for some texts and numbers, the same in every process."""
    return f"{crc32(repr(list(words)).encode(errors='replace')):08x}"


def as_tuple(words: list[str]) -> str:
    """`(1, 2)`, or `(1,)`."""
    return f"({', '.join(words)}{',' * (len(words) == 1)})"


def _word(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, Enum):
        return str(value.name).lower()
    if kind is bool or (kind is int and abs(value) < 2**64):
        return str(value)
    if kind is float or (kind.__module__ == "numpy" and kind.__name__.startswith(("int", "float"))):
        return f"{value:.6g}"
    if kind in (tuple, list) and 0 < len(value) <= _MAX_NUMBERS and {*map(type, value)} <= {int, float}:
        return as_tuple([str(_word(item)) for item in value])
    return None


def _unwrapped(thing: Any) -> Any:
    for _ in range(_MAX_WRAPPINGS):
        if type(thing) is functools.partial:
            thing = thing.func
        elif type(thing) is FunctionType and hasattr(thing, "__wrapped__"):
            thing = thing.__wrapped__
    return unhooked_function(thing) if type(thing) is FunctionType else thing


def _function_code(thing: Any) -> CodeType | None:
    return function.__code__ if type(function := _unwrapped(thing)) is FunctionType else None


def _main_function(thing: Any) -> FunctionType | None:
    if type(thing) is MethodType:
        thing = _unwrapped(thing.__func__)
    if type(thing) is FunctionType:
        return thing
    scopes = [vars(base) for base in type(thing).__mro__]
    methods = (_unwrapped(scope[method]) for scope in scopes for method in (*_METHODS, "__init__") if method in scope)
    return next((method for method in methods if type(method) is FunctionType), None)
