"""Find the user's functions, and share out the keyword arguments among them."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

from unstall.benchmarking.job import Named
from unstall.common import words
from unstall.common.errors import UsageError
from unstall.runfile import masked
from unstall.runfile.trial import Setting

_MAX_SETTING_LENGTH = 1000
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def split(spec: str) -> tuple[str, str]:
    """The file or module, and the name. Raises UsageError for what can be seen without importing anything."""
    place, _, name = spec.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{spec} does not name a function. Write FILE.py:NAME, as in loaders.py:make_loader.")
    is_module = not place.endswith(".py") and all(part.isidentifier() for part in place.split("."))
    if not is_module and not os.path.isfile(place):
        raise UsageError(f"The file {place} does not exist. Check the path in {spec}.")
    return place, name


def resolve(named: Named) -> Callable[..., Any]:
    """Import the function if need be."""
    if not isinstance(named, str):
        return named
    place, name = split(named)
    found: Any = _import_file(Path(place).absolute()) if os.path.isfile(place) else importlib.import_module(place)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key, value in vars(found).items() if callable(value)]
            raise UsageError(f"{place} has no {name}. {_nearest(part, known)}")
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"{named} is a {type(found).__name__}, not a function. Name a function that returns it.")
    return found  # type: ignore[no-any-return]


def _import_file(path: Path) -> ModuleType:
    """Under its own name where that is free, so that spawned workers can import it too."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    # The file's own folder comes first, as for a script.
    sys.path[:0] = dict.fromkeys([str(path.parent), str(root)])
    name = ".".join(parts)
    spec = importlib.util.find_spec(name) if "." not in path.stem and name != "__main__" else None
    if spec is not None and spec.origin and os.path.isfile(spec.origin) and os.path.samefile(spec.origin, path):
        return importlib.import_module(name)
    name = f"loader_{crc32(bytes(path)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise UsageError(f"{path} is not a Python file. Its name must end in .py.")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


class Factory:
    """A function with the arguments that it takes. `fed` says that its first one will be the dataset."""

    def __init__(self, function: Callable[..., Any], *, fed: bool = False) -> None:
        self.function = function
        self.name = name_of(function)
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # some native callables tell none
            parameters = [inspect.Parameter("more", inspect.Parameter.VAR_KEYWORD)]
        skipped = int(fed and bool(parameters) and parameters[0].kind in _BY_POSITION)
        self.defaults = {p.name: p.default for p in parameters[skipped:] if p.kind in _BY_NAME}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.arguments: dict[str, Any] = {}

    @property
    def missing(self) -> list[str]:
        """The arguments that it needs and has not got."""
        return [name for name, value in self.settings().items() if value is inspect.Parameter.empty]

    def settings(self) -> dict[str, Any]:
        """Its defaults and its arguments."""
        return {**self.defaults, **self.arguments}

    def __call__(self, *dataset: object) -> Any:
        if missing := self.missing:
            option = "--dataset FILE.py:FACTORY" if "data" in missing[0] and not dataset else ""
            advice = " or ".join(filter(None, [f"--set {missing[0]}=VALUE", option]))
            raise UsageError(f"{self.name} needs the argument {missing[0]}. Give it with {advice}.")
        return self.function(*dataset, **self.arguments)


def share_out(arguments: Mapping[str, Any], factories: list[Factory]) -> None:
    """Each goes to the factories that name it, or else to the first that takes any."""
    for key, value in arguments.items():
        takers = [f for f in factories if key in f.defaults] or [f for f in factories if f.takes_any][:1]
        if not takers:
            names = " or ".join(factory.name for factory in factories)
            known = [name for factory in factories for name in factory.defaults]
            raise UsageError(f"{key} is no argument of {names}. {_nearest(key, known)}")
        for factory in takers:
            factory.arguments[key] = value


def name_of(function: object) -> str:
    """A short name for a function, or for an object that stands in for one."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def storable(settings: Mapping[str, Any]) -> dict[str, Setting]:
    """The settings as plain values, masked and cut to a length that can be stored."""
    shown = masked.settings(as_plain(settings))
    return {name: value[:_MAX_SETTING_LENGTH] if isinstance(value, str) else value for name, value in shown.items()}


def as_plain(settings: Mapping[str, Any]) -> dict[str, Setting]:
    """Plain values as they are, and others by their text or their type. Nothing is masked."""
    return {name: _plain(value) for name, value in settings.items() if value is not inspect.Parameter.empty}


def _plain(value: Any) -> Setting:
    if value is None or type(value) is bool or (type(value) in (int, float) and abs(value) < 2**63):
        return value  # type: ignore[no-any-return]
    is_text = isinstance(value, (str, int, float, os.PathLike)) or type(value).__module__ in ("numpy", "torch")
    is_text |= (
        isinstance(value, (list, tuple, dict)) and len(value) < _MAX_SETTING_LENGTH and " at 0x" not in str(value)
    )
    text = str(value) if is_text else name_of(value)
    return text.encode(errors="replace").decode()


def _nearest(word: str, known: Iterable[str]) -> str:
    return words.did_you_mean(word, known) or "Check the name."
