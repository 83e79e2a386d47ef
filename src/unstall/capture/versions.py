"""The versions of the imported libraries, and whether unstall knows them and the interpreter."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable

from unstall.capture.inspection.locations import file_origin

_MAX_LENGTH = 64
_NEWEST_PYTHON = (3, 14)
# The first and the last minor version whose insides the adapters know.
_KNOWN = {
    "anndata": ((0, 11), (0, 12)),
    "datasets": ((4, 0), (5, 2)),
    "grain": ((0, 2, 18), (0, 2, 19)),
    "tensorflow": ((2, 16), (2, 22)),
    "torch": ((2, 0), (2, 14)),
    "torchdata": ((0, 11), (0, 11)),
    "torchvision": ((0, 15), (0, 29)),
    "webdataset": ((1, 0), (1, 0)),
}


def imported() -> dict[str, str]:
    """By top-level module. No code of theirs runs, as it would for a lazy `__version__`."""
    installed = functools.cache(_installed)
    names = [name for name in sys.modules.copy() if "." not in name and not name.startswith("_")]
    return {name: version for name in names if (version := _of(name, installed))}


@functools.cache
def is_known(library: str) -> bool:
    """Whether an adapter may rely on more than the library's public classes."""
    first, last = _KNOWN[library]
    return first <= tuple(map(int, re.findall(r"\d+", _of(library, _installed) or "")[: len(first)])) <= last


@functools.cache
def is_known_interpreter() -> bool:
    """Whether unstall may sample stacks and read bytecode: this is CPython with a GIL, in a version that was checked.

    Without a GIL, a look at the frames of a running thread crashes the process.
    """
    return sys.implementation.name == "cpython" and sys.version_info[:2] <= _NEWEST_PYTHON and not _is_free_threaded()


def note_on_unknown_interpreter() -> str:
    """What the report is to say where `is_known_interpreter` is false."""
    name = "CPython" if sys.implementation.name == "cpython" else sys.implementation.name
    return (
        f"This unstall samples stacks on CPython 3.10 to {_NEWEST_PYTHON[0]}.{_NEWEST_PYTHON[1]} with a GIL, and the "
        f"program ran on {'free-threaded ' if _is_free_threaded() else ''}{name} "
        f"{sys.version_info[0]}.{sys.version_info[1]}. So there are waits and a verdict, but no stages."
    )


def _is_free_threaded() -> bool:
    return "t" in getattr(sys, "abiflags", "")


def note_if_unknown(library: str) -> str | None:
    """What the report is to say about a loader of this library."""
    if library not in _KNOWN or is_known(library):
        return None
    first, last = (".".join(map(str, version)) for version in _KNOWN[library])
    return (
        f"This unstall knows {library} {first if first == last else f'{first} to {last}'}, and the program has "
        f"{_of(library, _installed) or 'another version'}. So there are waits and stack samples, but no graph of it."
    )


def _of(name: str, installed: Callable[[str], dict[str, str]]) -> str | None:
    module = sys.modules.get(name)
    fields = object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}
    version, file = fields.get("__version__"), fields.get("__file__")
    if not isinstance(file, str) or file_origin(file) in ("stdlib", "own"):
        return None
    if not isinstance(version, str):
        version = installed(os.path.dirname(os.path.dirname(file) if "__path__" in fields else file)).get(name.lower())
    return str(version)[:_MAX_LENGTH] if version else None


def _installed(folder: str) -> dict[str, str]:
    try:
        names = [name.removesuffix(".dist-info") for name in os.listdir(folder) if name.endswith(".dist-info")]
    except OSError:
        return {}
    return {name.partition("-")[0].lower(): name.partition("-")[2] for name in names}
