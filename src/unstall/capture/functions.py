"""Find the functions that `--source` names, as the program defines them, and have them timed.

This is loaded as Python starts, so it imports little until it has found one.
"""

from __future__ import annotations

import os
from types import FunctionType

from unstall.capture import definitions, imports, session
from unstall.capture.inspection.locations import file_origin

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType
    from typing import Any

_wanted: list[str] = []


def intercept(names: list[str]) -> None:
    """Time the functions with these names: `f`, `Class.f`, `module.f`, `module:f` or `file.py:f`."""
    _wanted.extend(names)
    imports.after_import(imports.EVERY_MODULE, _search_module)
    definitions.on_script(_watch_script)


@session.guarded
def _watch_script(code: CodeType, namespace: dict[str, Any]) -> None:
    parts = [part for name in _wanted for part in name.rpartition(":")[2].split(".")[-2:]]
    definitions.watch(code, namespace, parts, search, asked=True)


def _search_module(module: ModuleType) -> None:
    search(vars(module))


@session.guarded
def search(namespace: dict[str, Any]) -> None:
    """Hook those of the wanted functions that are in a module's namespace."""
    module, file = str(namespace.get("__name__")), str(namespace.get("__file__"))
    names = {module, os.path.basename(file), os.path.splitext(os.path.basename(file))[0], os.path.abspath(file)}
    names.add(getattr(namespace.get("__spec__"), "name", module))
    for wanted in _wanted:
        where, colon, path = wanted.rpartition(":")
        if colon:
            paths = [path] if where in names or os.path.abspath(where) in names else []
        else:
            paths = [path[len(name) + 1 :] for name in names if path.startswith(name + ".")]
            paths += [path] if file_origin(file) == "user" else []  # libraries are searched only by full name
        for path in paths:
            _hook(namespace, path, wanted)


def _hook(namespace: dict[str, Any], path: str, wanted: str) -> None:
    owner_name, _, name = path.rpartition(".")
    owner: Any = namespace.get(owner_name)
    if owner_name and not issubclass(type(owner), type):
        return
    scopes = [vars(base) for base in owner.__mro__] if owner_name else [namespace]
    found = next((scope[name] for scope in scopes if name in scope), None)
    function = getattr(found, "__func__", None) if type(found) in (staticmethod, classmethod) else found
    # Any other callable, such as a partial or a jitted function, has no code of its own to hook.
    if type(function) is not FunctionType:
        return
    from unstall.capture import calls
    from unstall.capture.adapters import generators

    inherits = bool(owner_name) and name not in scopes[0] and function is found
    calls.time_function(function, wanted, owner if inherits else None, lambda: search(namespace))
    generators.enable()
