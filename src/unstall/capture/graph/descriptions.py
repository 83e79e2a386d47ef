"""Find the name, settings and source line of the program's objects. Of their attributes only numbers are kept."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any
from zlib import crc32

from unstall.capture import session
from unstall.capture.hooks.in_place import hook_function, unhooked_function
from unstall.capture.inspection.locations import file_origin, short_path, source_file, user_call_line
from unstall.capture.inspection.objects import members
from unstall.capture.weak_id_map import WeakIdMap
from unstall.common.masking import allow_list

# A node's label has room for this many settings, and a setting for this many numbers.
_MAX_SETTINGS, _MAX_NUMBERS = 6, 4
# These bound the work on an odd object, such as one with thousands of fields or one that wraps itself.
_MAX_ATTRIBUTES, _MAX_WRAPPERS = 64, 8
# The methods by which a transform or a dataset does its work, the most telling first.
_WORK_METHODS = (
    "forward", "map", "random_map", "filter", "flat_map", "__call__", "__getitem__", "__iter__", "next", "run",
)  # fmt: skip
# Attributes that hold an object's state, or torch.nn.Module's, and are no settings.
_STATE_ATTRIBUTES = re.compile(r"training|call_super_init|dump_patches|epoch|_.*")

_creation_lines: WeakIdMap[str] = WeakIdMap()


@session.guarded
def remember_creation_line(step: object) -> None:
    """Remember the line of the user's code that is creating this object, unless one is known already."""
    if _creation_lines.get(id(step)) is None and (line := user_call_line()) is not None:
        _creation_lines.put(step, line)


def track_creation_lines(cls: Any) -> None:
    """Remember the creation line of each new object of a class."""
    hook_function(cls.__init__, _init_and_remember_line)


def _init_and_remember_line(init: Callable[..., None], step: object, /, *args: Any, **kwargs: Any) -> None:
    init(step, *args, **kwargs)
    remember_creation_line(step)


def creation_line(step: object) -> str | None:
    """Return the line of the user's code that created the object, such as `train.py:7`, if that was seen."""
    return _creation_lines.get(id(step))


def find_location(step: object, fallback: str | None = None) -> str | None:
    """Return where the user created the object, or else wrote its code, or else `fallback`, or a library's line."""
    if line := creation_line(step):
        return line
    if (function := _find_work_function(_unwrap(step))) is None:
        return fallback
    file = source_file(function.__code__, function.__globals__)
    definition = f"{short_path(file)}:{function.__code__.co_firstlineno}"
    return definition if file_origin(file) == "user" else fallback or definition


def find_name(step: object) -> str:
    """Return the name of a function or a class, or for another object the name of its class."""
    step = _unwrap(step)
    if type(step) is MethodType:
        method = getattr(step.__func__, "__name__", "__call__")
        return find_name(step.__self__) + ("" if method in _WORK_METHODS else f".{method}")
    if issubclass(type(step), (FunctionType, type, BuiltinFunctionType)):
        return str(step.__name__).strip("<>")
    own_name = members(step, _MAX_ATTRIBUTES).get("__name__")  # NumPy's and JAX's functions are objects with a name
    return own_name.strip("<>") if type(own_name) is str else type(step).__name__.strip("<>")


def find_settings(step: object) -> str:
    """Return the numeric settings of a transform or a dataset as text, such as `size=224, p=0.5`."""
    if type(step) is functools.partial:
        return format_settings(step.keywords)
    attributes = members(step, _MAX_ATTRIBUTES)
    names = [name for name in attributes if type(name) is str and not _STATE_ATTRIBUTES.fullmatch(name)]
    inits = [_unwrap(vars(base).get("__init__")) for base in type(step).__mro__]
    codes = [init.__code__ for init in inits if type(init) is FunctionType]
    if codes and file_origin(codes[0].co_filename) == "library":
        # What the user could not have passed is the library's own bookkeeping.
        parameters = {name for code in codes for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
        names = [name for name in names if name in parameters]
    return format_settings({name: attributes[name] for name in names})


def format_settings(values: Mapping[str, object]) -> str:
    """Return text such as `size=224, p=0.5`. It leaves out None, text, secrets, and a seed, which changes by epoch."""
    texts = {name: _format_number(value) for name, value in values.items() if name != "seed"}
    settings = [f"{name}={text}" for name, text in texts.items() if text is not None and not allow_list.is_secret(name)]
    return ", ".join(settings[:_MAX_SETTINGS])


def join_parameters(*parts: str | None) -> str:
    """Join the parts that are not empty into the text between a node's brackets."""
    return ", ".join(filter(None, parts))


def format_tuple(texts: list[str]) -> str:
    """Return `(1, 2)` for two texts, and `(1,)` for one."""
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def to_snake_case(class_name: str) -> str:
    """Return `flat_map` for `_FlatMap`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", class_name.lstrip("_")).lower()


def short_hash(values: Iterable[object]) -> str:
    """Return a hash of some texts and numbers that is the same in every process."""
    return f"{crc32(repr(list(values)).encode(errors='replace')):08x}"


def _format_number(value: Any) -> str | None:
    """Return the text for a number, a few numbers, a bool or an enum's member, and None for anything else."""
    cls = type(value)
    if issubclass(cls, Enum):
        return str(value.name).lower()
    if cls is bool or (cls is int and abs(value) < 2**64):
        return str(value)
    if cls is float or (cls.__module__ == "numpy" and cls.__name__.startswith(("int", "float"))):
        return f"{value:.6g}"
    if cls in (tuple, list) and 0 < len(value) <= _MAX_NUMBERS and {*map(type, value)} <= {int, float}:
        return format_tuple([str(_format_number(number)) for number in value])
    return None


def _unwrap(step: Any) -> Any:
    """Return what is inside any partials, decorators and unstall's own hooks."""
    for _ in range(_MAX_WRAPPERS):
        if type(step) is functools.partial:
            step = step.func
        elif type(step) is FunctionType and hasattr(step, "__wrapped__"):
            step = step.__wrapped__
    return unhooked_function(step) if type(step) is FunctionType else step


def _find_work_function(step: Any) -> FunctionType | None:
    """Return the function itself, or the method that does an object's work, or else its `__init__`."""
    if type(step) is MethodType:
        step = _unwrap(step.__func__)
    if type(step) is FunctionType:
        return step
    scopes = [vars(base) for base in type(step).__mro__]
    methods = (_unwrap(scope[name]) for scope in scopes for name in (*_WORK_METHODS, "__init__") if name in scope)
    return next((method for method in methods if type(method) is FunctionType), None)
