"""The instructions for one trial, and how the user's factories are imported and given their arguments."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from zlib import crc32

from unstall import libraries
from unstall.common import words
from unstall.common.errors import UsageError
from unstall.runfile.masked import mask_settings
from unstall.runfile.trial import Setting, Trial

FunctionOrName = Callable[..., Any] | str
"""A function, or where to find one: `FILE.py:NAME` or `module:NAME`."""

# The loader settings that `tune` can change go by torch's names.
WORKERS = "num_workers"
PREFETCH = "prefetch_factor"
PERSISTENT = "persistent_workers"


_MAX_SETTING_LENGTH = 1000
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_TORCH_DEFAULTS = {WORKERS: 0, PREFETCH: None, PERSISTENT: False}
_SHORT_NAMES = {WORKERS: ("workers", "n_workers"), PREFETCH: ("prefetch",), PERSISTENT: ("persistent",)}


@dataclass(frozen=True, kw_only=True)
class TrialJob:
    """All that the process of one trial is told."""

    trial: Trial
    """The record that will be stored, as far as it is known beforehand."""
    factory: FunctionOrName
    dataset: FunctionOrName | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    count_fn: FunctionOrName | None = None
    sync_fn: FunctionOrName | None = None
    timeout: float | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    """Further environment variables for the process."""
    loader_settings: Mapping[str, Any] | None = None
    """The settings that a tuning trial tries. None in a plain benchmark, which neither seeds nor fingerprints."""
    is_prebuilt: bool = False
    """Whether the factory returns the same object each time, so that an iterator cannot be made again."""


class FunctionName(NamedTuple):
    """The two halves of `FILE.py:NAME` or `module:NAME`."""

    place: str
    name: str


class Factory:
    """One of the user's functions, with the keyword arguments that it will be called with."""

    def __init__(self, function: Callable[..., Any], *, takes_dataset: bool = False) -> None:
        self.function = function
        self.name = short_name(function)
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # some native callables have no signature
            parameters = [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]
        if takes_dataset and parameters and parameters[0].kind in _BY_POSITION:
            del parameters[0]
        self.defaults = {parameter.name: parameter.default for parameter in parameters if parameter.kind in _BY_KEYWORD}
        self.takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.arguments: dict[str, Any] = {}

    def __call__(self, *dataset: object) -> Any:
        if missing := self.missing_arguments():
            advice = f"--set {missing[0]}=VALUE"
            if "data" in missing[0] and not dataset:
                advice += " or --dataset FILE.py:FACTORY"
            raise UsageError(f"{self.name} needs the argument {missing[0]}. Give it with {advice}.")
        return self.function(*dataset, **self.arguments)

    def settings(self) -> dict[str, Any]:
        """Return the defaults, overridden by the arguments."""
        return {**self.defaults, **self.arguments}

    def missing_arguments(self) -> list[str]:
        """List the required arguments that have no value yet."""
        return [name for name, value in self.settings().items() if value is inspect.Parameter.empty]

    def take_loader_settings(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """Accept the loader settings that the function has a parameter for, and map torch's names to its own."""
        names = {}
        for setting, default in _TORCH_DEFAULTS.items():
            library_names = (library.setting_names.get(setting, setting) for library in libraries.LIBRARIES)
            aliases = (setting, *_SHORT_NAMES[setting], *library_names)
            if name := next((alias for alias in aliases if alias in self.defaults), None):
                names[setting] = name
                if setting in settings or name in self.missing_arguments():
                    self.arguments[name] = settings.get(setting, default)
        return names


def set_on_torch_loader(loader: object, settings: Mapping[str, Any]) -> dict[str, str]:
    """Change the settings of a torch DataLoader, and return the names of all that it has. Leave other loaders alone.

    A DataLoader reads its settings only as an epoch begins, so it can take them whatever its factory offers.
    """
    if not isinstance(loader, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())):
        return {}
    vars(loader).update(settings)
    return {setting: setting for setting in _TORCH_DEFAULTS}


def distribute_arguments(arguments: Mapping[str, Any], factories: list[Factory]) -> None:
    """Give each argument to the factories that name it, or else to the first one that takes any keyword."""
    for name, value in arguments.items():
        takers = [factory for factory in factories if name in factory.defaults]
        takers = takers or [factory for factory in factories if factory.takes_any_keyword][:1]
        if not takers:
            factory_names = " or ".join(factory.name for factory in factories)
            known = [parameter for factory in factories for parameter in factory.defaults]
            raise UsageError(f"{name} is no argument of {factory_names}. {_suggest_name(name, known)}")
        for factory in takers:
            factory.arguments[name] = value


def parse_function_name(text: str) -> FunctionName:
    """Split `FILE.py:NAME`. Raise UsageError for any mistake that shows without importing the file."""
    place, _, name = text.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{text} does not name a function. Write FILE.py:NAME, as in loaders.py:make_loader.")
    is_module = not place.endswith(".py") and all(part.isidentifier() for part in place.split("."))
    if not is_module and not os.path.isfile(place):
        raise UsageError(f"The file {place} does not exist. Check the path in {text}.")
    return FunctionName(place, name)


def resolve_function(function: FunctionOrName) -> Callable[..., Any]:
    """Return the function itself, importing it if it was given by name."""
    if not isinstance(function, str):
        return function
    place, name = parse_function_name(function)
    target: Any = _import_file(Path(place).absolute()) if os.path.isfile(place) else importlib.import_module(place)
    for attribute in name.split("."):
        if not hasattr(target, attribute):
            known = [key for key, value in vars(target).items() if callable(value)]
            raise UsageError(f"{place} has no {name}. {_suggest_name(attribute, known)}")
        target = getattr(target, attribute)
    if not callable(target):
        raise UsageError(f"{function} is a {type(target).__name__}, not a function. Name a function that returns it.")
    return target  # type: ignore[no-any-return]


def short_name(function: object) -> str:
    """Return a short name for a function, or for an object that stands in for one."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def storable_settings(settings: Mapping[str, Any]) -> dict[str, Setting]:
    """Return the settings as plain values, masked and cut to a length that can be stored."""
    masked = mask_settings(plain_settings(settings))
    return {name: value[:_MAX_SETTING_LENGTH] if isinstance(value, str) else value for name, value in masked.items()}


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Setting]:
    """Return the settings with each object replaced by its text or the name of its type. Nothing is masked."""
    return {name: _plain_value(value) for name, value in settings.items() if value is not inspect.Parameter.empty}


def _plain_value(value: Any) -> Setting:
    if value is None or type(value) is bool or (type(value) in (int, float) and abs(value) < 2**63):
        return value  # type: ignore[no-any-return]
    has_useful_text = isinstance(value, (str, int, float, os.PathLike)) or type(value).__module__ in ("numpy", "torch")
    if isinstance(value, (list, tuple, dict)) and len(value) < _MAX_SETTING_LENGTH:
        has_useful_text |= " at 0x" not in str(value)  # an address would differ in every process
    text = str(value) if has_useful_text else short_name(value)
    return text.encode(errors="replace").decode()


def _import_file(path: Path) -> ModuleType:
    """Import a file under its own name where that is free, so that spawned workers can import it too."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    sys.path[:0] = dict.fromkeys([str(path.parent), str(root)])  # the file's own folder comes first, as for a script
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


def _suggest_name(name: str, known: Iterable[str]) -> str:
    return words.did_you_mean(name, known) or "Check the name."
