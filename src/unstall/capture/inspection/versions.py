"""Read the versions of the imported libraries, and tell whether unstall knows them and the interpreter."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable

from unstall.capture.inspection.locations import file_origin
from unstall.libraries import find_library

_MAX_VERSION_LENGTH = 64  # a module's `__version__` may hold any text
_NEWEST_PYTHON = (3, 14)


def imported_versions() -> dict[str, str]:
    """Return the version of each imported library, by its top-level module."""
    list_installed = functools.cache(_list_installed)
    names = [name for name in sys.modules.copy() if "." not in name and not name.startswith("_")]
    return {name: version for name in names if (version := _read_version(name, list_installed))}


@functools.cache
def is_known_version(library: str) -> bool:
    """Return whether the imported library is within its record's `versions`, so that its private parts may be used."""
    if (known := find_library(library).versions) is None:
        return True
    first, last = known
    numbers = re.findall(r"\d+", _read_version(library, _list_installed) or "")
    return first <= tuple(map(int, numbers[: len(first)])) <= last


def unknown_version_note(library: str) -> str | None:
    """Return the report's note about a loader of this library, or None if the library's version is known."""
    if (known := find_library(library).versions) is None or is_known_version(library):
        return None
    first, last = (".".join(map(str, version)) for version in known)
    imported = _read_version(library, _list_installed) or "another version"
    return (
        f"This unstall knows {library} {first if first == last else f'{first} to {last}'}, and the program has "
        f"{imported}. So there are waits and stack samples, but no graph of it."
    )


@functools.cache
def is_known_interpreter() -> bool:
    """Return whether unstall may sample stacks and read bytecode: this is a checked version of CPython, with a GIL.

    Without a GIL, reading the frames of a running thread crashes the process.
    """
    return sys.implementation.name == "cpython" and sys.version_info[:2] <= _NEWEST_PYTHON and not _is_free_threaded()


def unknown_interpreter_note() -> str:
    """Return the report's note for an interpreter on which unstall samples no stacks."""
    name = "CPython" if sys.implementation.name == "cpython" else sys.implementation.name
    return (
        f"This unstall samples stacks on CPython 3.10 to {_NEWEST_PYTHON[0]}.{_NEWEST_PYTHON[1]} with a GIL, and the "
        f"program ran on {'free-threaded ' if _is_free_threaded() else ''}{name} "
        f"{sys.version_info[0]}.{sys.version_info[1]}. So there are waits and a verdict, but no stages."
    )


def _is_free_threaded() -> bool:
    return "t" in getattr(sys, "abiflags", "")


def _read_version(name: str, list_installed: Callable[[str], dict[str, str]]) -> str | None:
    """Return an imported library's version. None of its code runs, as it would for a lazy `__version__`."""
    module = sys.modules.get(name)
    namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}
    version, file = namespace.get("__version__"), namespace.get("__file__")
    if not isinstance(file, str) or file_origin(file) in ("stdlib", "own"):
        return None
    if not isinstance(version, str):
        module_path = os.path.dirname(file) if "__path__" in namespace else file
        version = list_installed(os.path.dirname(module_path)).get(name.lower())
    return str(version)[:_MAX_VERSION_LENGTH] if version else None


def _list_installed(folder: str) -> dict[str, str]:
    """Return the versions of the distributions in a folder, by their names in lower case."""
    try:
        entries = [entry.removesuffix(".dist-info") for entry in os.listdir(folder) if entry.endswith(".dist-info")]
    except OSError:
        return {}
    return {name.lower(): version for name, _, version in (entry.partition("-") for entry in entries)}
