"""Run a function right after the program imports a module, without importing it ourselves."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Hook = Callable[[ModuleType], object]

EVERY_MODULE = "*"


class _Finder:
    """Finds nothing itself: it lets the other finders work, and follows the loader that they choose."""

    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        hooks = self.hooks.get(name, []) + self.hooks.get(EVERY_MODULE, [])
        if not hooks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                    _follow(spec.loader, name, hooks)
                    return spec
        finally:
            self._finding.discard(name)
        return None


def _follow(loader: Any, name: str, hooks: list[Hook]) -> None:
    # Only a loader made for this one module can be changed without touching others.
    if getattr(loader, "name", None) != name or not hasattr(loader, "__dict__"):
        return
    execute = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        vars(loader).pop("exec_module", None)
        execute(module)
        for hook in hooks:
            hook(module)

    # As one of the import system's own frames, it is left out of tracebacks and is no warning's place.
    exec_module.__code__ = exec_module.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    loader.exec_module = exec_module


_finder = _Finder()


def after_import(name: str, hook: Hook) -> None:
    """Call `hook` with the module `name`: now if it is loaded, or else once it is."""
    if sys.modules.get(name) is not None:
        hook(sys.modules[name])
        return
    hooks = _finder.hooks.setdefault(name, [])
    if hook not in hooks:
        hooks.append(hook)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
