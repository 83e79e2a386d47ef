"""Hook dill so that it pickles the script's functions without unstall's hooks.

dill writes those functions by value, and Hugging Face datasets names its caches by the bytes. A hooked function would
load and run as the original, but would give other bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from unstall.capture.hooks.in_place import hook_function, unhooked_function


def adapt(module: ModuleType) -> None:
    """Hook `dill._dill`."""
    hook_function(module.save_function, _save_function)


def _save_function(save: Callable[[Any, Any], None], pickler: Any, function: Any) -> None:
    is_by_value = type(function) is FunctionType and function.__module__ == "__main__"
    if is_by_value and (original := unhooked_function(function)) is not function:
        pickler.save(original)
    else:
        save(pickler, function)
