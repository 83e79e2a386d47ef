"""Join this process to a run, and adapt each library once the program has imported it."""

from __future__ import annotations

import os
from importlib import import_module

from unstall.capture import session
from unstall.capture.hooks import imports
from unstall.libraries.catalog import LIBRARIES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_ADAPTERS = {module: adapter for library in LIBRARIES for module, adapter in library.adapters.items()}
_ADAPTERS.update({loader.module: "wrappers" for library in LIBRARIES for loader in library.loaders})
_adapted: set[str] = set()


def join(folder: str, lease: str) -> session.Session:
    """Record this process's loaders into `folder` from now on."""
    session.current = joined = session.Session(folder, lease)
    if os.environ.get(session.ENVIRONMENT_IO):
        from unstall.capture.native.control import start_io_log

        session.guarded(start_io_log)(folder)
    for name in _ADAPTERS:
        imports.after_import(name, _adapt)
    imports.after_import("torch._dynamo", _conceal_from_compiler)
    return joined


def from_environment() -> None:
    """Join the run that `unstall run` named in the environment, if it did."""
    folder = os.environ.get(session.ENVIRONMENT_FOLDER)
    if not folder or session.current is not None:
        return
    join(folder, os.environ.get(session.ENVIRONMENT_LEASE, ""))
    mark_attached(folder)
    if names := os.environ.get(session.ENVIRONMENT_SOURCES):
        from unstall.capture.sources.named_functions import time_named_functions

        time_named_functions(names.splitlines())


def as_spawned_worker(assignment: dict[str, object]) -> None:
    """Prepare a fresh interpreter that is about to run a loader worker."""
    from unstall.capture.recorder import workers

    workers.prepare_spawned(assignment)
    if session.current is None:
        join(str(assignment["folder"]), str(assignment["lease"]))


@session.guarded
def mark_attached(folder: str) -> None:
    """Leave a sign that some process got this far, which tells "no loader" from "never got in"."""
    from unstall.runfile import layout

    os.close(os.open(os.path.join(folder, layout.ATTACHED), os.O_WRONLY | os.O_CREAT, 0o666))


@session.guarded
def _adapt(module: ModuleType) -> None:
    if module.__name__ not in _adapted:
        from unstall.capture.hooks.hiding import hide_own_modules

        _adapted.add(module.__name__)
        import_module(f"unstall.capture.adapters.{_ADAPTERS[module.__name__]}").adapt(module)
        hide_own_modules()


@session.guarded
def _conceal_from_compiler(dynamo: ModuleType) -> None:
    from unstall.capture.hooks.in_place import hide_from_compiler

    hide_from_compiler(dynamo)
