"""Hide unstall's frames from the things that go by the frames they meet: tracebacks, `warnings` and `torch.compile`.

A warning is charged to a caller some frames up, and shown once for each such place. `torch.compile` compiles each
frame that runs under it, a signal handler's too, and under `fullgraph=True` it fails on the first that it cannot.
"""

from __future__ import annotations

import _imp
import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType, TracebackType
from typing import Any

from unstall.capture import session
from unstall.capture.inspection import locations

# `warnings` and `logging` do not count a frame whose file has these two words in its name.
_UNCOUNTED_SUFFIX = " (importlib._bootstrap)"
_CAPTURE_PACKAGE = session.__name__.rpartition(".")[0]
_WRAPPER_TYPES: Any = (staticmethod, classmethod, type(locations.file_origin))  # the last is that of `lru_cache`

_hidden_modules: set[str] = set()
_hidden_codes: list[CodeType] = []
_module_count = 0  # the length of `sys.modules` when it was last searched
_eval_frame: ModuleType | None = None  # `torch._dynamo.eval_frame`, once the program has imported it


def c_api_function(name: str, *parameter_types: Any) -> Any:
    """Return a function of Python's C API. `ctypes.pythonapi.name` is shared with the program, so it is left alone."""
    return ctypes.PYFUNCTYPE(None, *parameter_types)((name, ctypes.pythonapi))


def hide_frames() -> None:
    """Take unstall's frames out of the traceback of the exception that is being handled. Follow it with `raise`."""
    _, error, entry = sys.exc_info()
    kept: list[TracebackType] = []
    while entry is not None:
        if not locations.is_capture_code(entry.tb_frame.f_code):
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        outer.tb_next, entry = entry, outer
    if error is not None:
        BaseException.with_traceback(error, entry)
        if sys.version_info < (3, 11):  # there, `raise` takes the traceback from the thread and not from the exception
            state = (type(error), error, entry)
            for part in state:  # the next call takes these references over
                c_api_function("Py_IncRef", ctypes.py_object)(ctypes.py_object(part))
            c_api_function("PyErr_SetExcInfo", *[ctypes.py_object] * 3)(*map(ctypes.py_object, state))


def hidden_partial(function: Callable[..., Any], *first_args: Any) -> Callable[..., Any]:
    """Return a `functools.partial` to hand to a library, which leaves unstall's frames out of what it raises."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*first_args, *args, **kwargs)
        except BaseException:
            hide_frames()
            raise

    return call


def uncounted_file_name(file: str) -> str:
    """Return a name for a file whose frames `warnings` is to pass over. Its module's loader still finds the source."""
    return file if file.endswith(_UNCOUNTED_SUFFIX) else file + _UNCOUNTED_SUFFIX


def hide_own_modules() -> None:
    """Hide the loaded modules of `capture` from `warnings` and `torch.compile`. Call it again after loading more."""
    global _module_count
    if _module_count == len(sys.modules):  # each new loader asks, so this has to be quick
        return
    _module_count = len(sys.modules)
    for name in sys.modules.copy():
        if not name.startswith(f"{_CAPTURE_PACKAGE}.") or name in _hidden_modules:
            continue
        module = sys.modules[name]
        if getattr(module.__spec__, "_initializing", False):
            _module_count = 0
            continue
        _hidden_modules.add(name)
        codes = [code for code in _find_codes(vars(module).values(), name) if locations.is_capture_code(code)]
        for code in codes:
            # The code is changed in place, since it is known by its id. Python does this to a module that has moved.
            _imp._fix_co_filename(code, uncounted_file_name(code.co_filename))  # type: ignore[attr-defined]
        _hidden_codes.extend(codes)
        skip_in_compiler(codes)


def attach_to_compiler(dynamo: Any) -> None:
    """Make `torch.compile` pass over unstall's modules. Call this once `torch._dynamo` is imported."""
    global _eval_frame
    eval_frame = getattr(dynamo, "eval_frame", None)
    _eval_frame = eval_frame if hasattr(eval_frame, "skip_code") else None
    if hasattr(getattr(dynamo, "trace_rules", None), "add"):
        dynamo.trace_rules.add(_CAPTURE_PACKAGE)  # where traced code calls a stand-in, its graph ends without a warning
    skip_in_compiler(_hidden_codes)


def skip_in_compiler(codes: Iterable[CodeType]) -> None:
    """Have `torch.compile`, if it is loaded, run these code objects as they are."""
    if (eval_frame := _eval_frame) is None:
        return
    for code in codes:
        eval_frame.skip_code(code)
    if hasattr(eval_frame, "FrameExecStrategy"):
        # What runs under the two guards is never the program's code, so their callees are skipped too.
        with_callees = eval_frame.FrameExecStrategy(eval_frame.FrameAction.SKIP, eval_frame.FrameAction.SKIP)
        for guard in (session.guarded(bool), session.try_inspect):
            eval_frame.set_code_exec_strategy(guard.__code__, with_callees)


def compiling_test() -> Callable[[], bool]:
    """Return a function that is true only while `torch.compile` reads the code that calls it."""
    if _eval_frame is None:
        return bool
    torch = sys.modules["torch"]
    test: Callable[[], bool] | None = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
    return test or torch._dynamo.external_utils.is_compiling


def is_under_compiler() -> bool:
    """Return whether `torch.compile` would trace the next frame, and with it any stand-in that the frame is given."""
    if _eval_frame is None:
        return False
    set_callback = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame  # older versions have no way to just ask
    set_callback(callback := set_callback(None))
    return callback is not None


def _find_codes(values: Iterable[object], module: str) -> Iterator[CodeType]:
    """Yield the code of the functions and classes among `values`, of what they decorate, and of all inside them."""
    for value in values:
        if isinstance(value, CodeType):
            yield value
            yield from _find_codes(value.co_consts, module)
        elif isinstance(value, FunctionType):
            enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
            decorated = [function for function in enclosed if isinstance(function, FunctionType)]
            yield from _find_codes([value.__code__, *decorated], module)
        elif isinstance(value, type):
            yield from _find_codes(vars(value).values() if value.__module__ == module else (), module)
        elif isinstance(value, property):
            yield from _find_codes([value.fget], module)
        elif isinstance(value, _WRAPPER_TYPES):
            yield from _find_codes([value.__wrapped__], module)
