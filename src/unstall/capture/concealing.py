"""Keep unstall's frames from the two things that go by the frames they meet: `warnings` and `torch.compile`.

A warning is charged to a caller some frames up, and shown once for each such place. `torch.compile` compiles each
frame that runs under it, a signal handler's too, and under `fullgraph=True` it fails on the first that it cannot.
"""

from __future__ import annotations

import _imp
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from unstall.capture import session
from unstall.capture.inspection.locations import file_origin, is_capture_code

# `warnings` and `logging` do not count frames whose file has these two words in its name.
_UNSEEN = " (importlib._bootstrap)"
_PACKAGE = f"{__package__}."

_modules: set[str] = set()
_modules_seen = 0
_own: list[CodeType] = []
_hooks: weakref.WeakKeyDictionary[Any, CodeType] = weakref.WeakKeyDictionary()
_dynamo: ModuleType | None = None


def unseen_name(file: str) -> str:
    """The name to give a file whose frames are not to count as callers. Its module's loader still finds the source."""
    return file if file.endswith(_UNSEEN) else file + _UNSEEN


def conceal_modules() -> None:
    """Conceal the code of this package. Call it again after importing more of it."""
    global _modules_seen
    if _modules_seen == len(sys.modules):  # each new loader asks
        return
    _modules_seen = len(sys.modules)
    for name in [name for name in sys.modules.copy() if name.startswith(_PACKAGE) and name not in _modules]:
        module = sys.modules[name]
        if getattr(module.__spec__, "_initializing", False):
            _modules_seen = 0
            continue
        _modules.add(name)
        codes = [code for code in _codes_in(vars(module).values(), name) if is_capture_code(code)]
        for code in codes:
            # In place, since code is known by its id. Python does the same for a module that has been moved.
            _imp._fix_co_filename(code, unseen_name(code.co_filename))  # type: ignore[attr-defined]
        _own.extend(codes)
        _skip(codes)


def conceal_hook(hook: Any, routing: CodeType) -> None:
    """Have `torch.compile` go from the code that routes a function's calls straight to the function's own."""
    _hooks[hook] = routing
    if _dynamo is not None:
        torch = sys.modules["torch"]
        compiler = getattr(torch, "compiler", None)
        hook.is_compiling = getattr(compiler, "is_dynamo_compiling", None) or torch._dynamo.external_utils.is_compiling
        _skip([routing])


def hooks() -> list[Any]:
    """Those that `conceal_hook` was given, and whose functions are still there."""
    return list(_hooks)


def is_under_compiler() -> bool:
    """Whether `torch.compile` would trace the next frame, and with it any stand-in that the frame is given."""
    if _dynamo is None:
        return False
    switch = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame  # older versions have no other way to ask
    switch(callback := switch(None))
    return callback is not None


def adapt(dynamo: Any) -> None:
    """Call this once `torch._dynamo` is imported."""
    global _dynamo
    frames = getattr(dynamo, "eval_frame", None)
    _dynamo = frames if hasattr(frames, "skip_code") else None
    if hasattr(getattr(dynamo, "trace_rules", None), "add"):
        dynamo.trace_rules.add(__package__)  # where traced code calls a stand-in, its graph ends without a warning
    for hook, routing in list(_hooks.items()):
        conceal_hook(hook, routing)
    _skip(_own)


def _skip(codes: Iterable[CodeType]) -> None:
    if (dynamo := _dynamo) is None:
        return
    for code in codes:
        dynamo.skip_code(code)
    if hasattr(dynamo, "FrameExecStrategy"):  # what runs under these two is never the program's, so that is skipped too
        with_callees = dynamo.FrameExecStrategy(dynamo.FrameAction.SKIP, dynamo.FrameAction.SKIP)
        for probing in (session.guarded(bool), session.optional):
            dynamo.set_code_exec_strategy(probing.__code__, with_callees)


def _codes_in(values: Iterable[object], module: str) -> Iterator[CodeType]:
    """That of the functions and classes among `values`, of what they decorate, and of all that is defined in them."""
    for value in values:
        if isinstance(value, CodeType):
            yield value
            yield from _codes_in(value.co_consts, module)
        elif isinstance(value, FunctionType):
            inside = [cell.cell_contents for cell in value.__closure__ or ()]
            yield from _codes_in([value.__code__, *(one for one in inside if isinstance(one, FunctionType))], module)
        elif isinstance(value, type):
            yield from _codes_in(vars(value).values() if value.__module__ == module else (), module)
        elif isinstance(value, property):
            yield from _codes_in([value.fget], module)
        elif isinstance(value, _WRAPPERS):
            yield from _codes_in([value.__wrapped__], module)


_WRAPPERS: Any = (staticmethod, classmethod, type(file_origin))
