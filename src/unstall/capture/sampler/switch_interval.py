"""Lower the interpreter's switch interval for a while, and keep the program reading and setting its own.

A thread that asks for the GIL gets it where it is next released, or after the switch interval. At the usual 5 ms the
watcher would see releases only, so the interval is lowered while other threads' work is sampled.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import Any

from unstall.capture import builtin_hooks

_LOW_SECONDS = 0.0001
_ROUNDING_SECONDS = 5e-7  # the setter rounds down to whole microseconds

_get, _set = sys.getswitchinterval, sys.setswitchinterval
_lock = threading.RLock()
_programs: float | None = None  # the program's interval, while the interpreter's is lowered


def is_lowered() -> bool:
    return _programs is not None


def lower() -> None:
    """Switch threads quickly until `restore`, or until the program sets an interval."""
    global _programs
    _hook()
    with _lock:
        if _programs is None:
            _programs = _get()
            _set(min(_programs + _ROUNDING_SECONDS, _LOW_SECONDS))


def restore() -> None:
    """Go back to the program's interval."""
    global _programs
    with _lock:
        if _programs is not None:
            _set(_programs + _ROUNDING_SECONDS)
            _programs = None


@functools.cache
def _hook() -> None:
    builtin_hooks.replace(_get, _get_for_program)
    builtin_hooks.replace(_set, _set_for_program)


def _get_for_program(*args: Any, **kwargs: Any) -> float:
    with _lock:
        actual = _get(*args, **kwargs)
        return actual if _programs is None else _programs


def _set_for_program(*args: Any, **kwargs: Any) -> None:
    with _lock:
        restore()
        _set(*args, **kwargs)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # the watcher, which the child does not have, may have held the old one
    restore()


os.register_at_fork(after_in_child=_after_fork)
