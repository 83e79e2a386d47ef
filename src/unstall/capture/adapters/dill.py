"""dill writes the script's functions by value, and Hugging Face datasets names its caches by the result.

A hooked function would load and run as the original, but in other bytes, so the original is written in its place.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from unstall.capture import hooks


def adapt(module: ModuleType) -> None:
    """Hook `dill._dill`."""
    hooks.hook(module.Pickler.save, _save)


def _save(save: Callable[..., None], pickler: Any, value: object, /, *args: Any, **kwargs: Any) -> None:
    if type(value) is FunctionType and value.__module__ == "__main__":
        value = hooks.unhooked(value)
    save(pickler, value, *args, **kwargs)
