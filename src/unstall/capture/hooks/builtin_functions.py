"""Replace a builtin function with Python code that introspection and pickling still take for that builtin."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_METH_VARARGS_KEYWORDS = 3

_exit_callbacks: list[Callable[[], object]] = []


class _MethodDef(ctypes.Structure):
    """`PyMethodDef`, which is part of CPython's stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def replace_builtin(original: Callable[..., Any], hook: Callable[..., Any]) -> None:
    """Send the calls of `original` to `hook`: in each module that has it by its name, and by any name in the script."""
    name, replacement = original.__name__, _disguise_as_builtin(original, hook)
    for module_name, module in sys.modules.copy().items():
        # A lazy module would load itself for `vars`.
        namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        for key in list(namespace) if module_name in ("__main__", "__mp_main__") else [name]:
            if namespace.get(key) is original:
                namespace[key] = replacement


def before_os_exit(callback: Callable[[], object]) -> None:
    """Have `os._exit` call `callback` first. Forked processes leave that way, and it runs no `atexit` function."""
    if callback in _exit_callbacks:
        return
    _exit_callbacks.append(callback)
    exit_process = os._exit

    def call_and_exit(*args: Any, **kwargs: Any) -> None:
        try:
            callback()
        finally:
            exit_process(*args, **kwargs)

    replace_builtin(exit_process, call_and_exit)


def _disguise_as_builtin(original: Any, hook: Callable[..., Any]) -> Callable[..., Any]:
    """Return a builtin that looks like `original` and calls `hook`.

    Its C function is `PyObject_Call`, so a call of it is a call of its `__self__`.
    """
    if sys.implementation.name != "cpython" or not hasattr(original, "__text_signature__"):
        return hook

    class CallableModule(ModuleType):
        """Only a builtin that belongs to a module is shown and pickled as a function, and not as a method."""

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return hook(*args, **kwargs)
            except BaseException as error:
                traceback = error.__traceback__
                while traceback and traceback.tb_frame.f_globals.get("__name__", "").startswith("unstall."):
                    traceback = traceback.tb_next
                error.__traceback__ = traceback
                raise

    api = ctypes.PyDLL(None)  # the program shares `ctypes.pythonapi`, with the types that are set on its functions
    name, signature, doc = original.__name__, original.__text_signature__, original.__doc__ or ""
    doc = f"{name}{signature}\n--\n\n{doc}" if signature else doc
    address = ctypes.cast(api.PyObject_Call, ctypes.c_void_p)
    definition = _MethodDef(name.encode(), address, _METH_VARARGS_KEYWORDS, doc.encode())
    api.Py_IncRef(ctypes.py_object(definition))  # the builtin points to it until the interpreter's very end
    api.PyCFunction_NewEx.restype = ctypes.py_object
    owner, module_name = CallableModule(original.__self__.__name__), original.__module__
    builtin: Callable[..., Any] = api.PyCFunction_NewEx(
        ctypes.byref(definition), ctypes.py_object(owner), ctypes.py_object(module_name)
    )
    return builtin
