"""Find the functions that `--source` names, as the program defines them, and have them timed.

This module is loaded as Python starts, so it imports little until it has found one.
"""

from __future__ import annotations

import os
from types import FunctionType

from unstall.capture import session
from unstall.capture.hooks import events, imports
from unstall.capture.inspection.locations import file_origin

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType
    from typing import Any

_source_names: list[str] = []


def time_named_functions(names: list[str]) -> None:
    """Time the functions with these names: `f`, `Class.f`, `module.f`, `module:f` or `file.py:f`."""
    _source_names.extend(names)
    imports.after_import(imports.EVERY_MODULE, _hook_in_module)
    events.on_script_start(_watch_script)
    events.process_start_callbacks.append(hook_in_namespace)


@session.guarded
def hook_in_namespace(namespace: dict[str, Any]) -> None:
    """Hook those of the named functions that are in a module's namespace."""
    module, file = str(namespace.get("__name__")), str(namespace.get("__file__"))
    aliases = {module, os.path.basename(file), os.path.splitext(os.path.basename(file))[0], os.path.abspath(file)}
    aliases.add(getattr(namespace.get("__spec__"), "name", module))
    for source_name in _source_names:
        prefix, colon, path = source_name.rpartition(":")
        if colon:
            paths = [path] if prefix in aliases or os.path.abspath(prefix) in aliases else []
        else:
            paths = [path.removeprefix(f"{alias}.") for alias in aliases if path.startswith(f"{alias}.")]
            if file_origin(file) == "user":  # a library is searched only for a name that includes its module
                paths.append(path)
        for path in paths:
            _hook_if_defined(namespace, path, source_name)


@session.guarded
def _watch_script(code: CodeType, namespace: dict[str, Any]) -> None:
    names = [name for source_name in _source_names for name in source_name.rpartition(":")[2].split(".")[-2:]]
    events.on_definition(code, namespace, names, hook_in_namespace, asked=True)


def _hook_in_module(module: ModuleType) -> None:
    hook_in_namespace(vars(module))


def _hook_if_defined(namespace: dict[str, Any], path: str, source_name: str) -> None:
    """Hook the function at `path`, which is `f` or `Class.f`, if the namespace has one there."""
    class_name, _, name = path.rpartition(".")
    cls: Any = namespace.get(class_name)
    if class_name and not issubclass(type(cls), type):
        return
    scopes = [vars(base) for base in cls.__mro__] if class_name else [namespace]
    value = next((scope[name] for scope in scopes if name in scope), None)
    function = getattr(value, "__func__", None) if type(value) in (staticmethod, classmethod) else value
    # Any other callable, such as a partial or a jitted function, has no code of its own to hook.
    if type(function) is not FunctionType:
        return
    from unstall.capture.adapters.generators import hook_generators
    from unstall.capture.sources import function_calls

    is_inherited = bool(class_name) and name not in scopes[0] and function is value
    subclass = cls if is_inherited else None
    function_calls.time_function(function, source_name, subclass, lambda: hook_in_namespace(namespace))
    hook_generators()
