"""Lower the interpreter's switch interval for a while, and let the program go on reading and setting its own.

A thread that asks for the GIL gets it where it is next released, or after the switch interval. At the usual 5 ms the
background sampler would see releases only, so the interval is lowered while other threads' work is sampled.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import Any

from unstall.capture.hooks.builtin_functions import replace_builtin

_LOWERED_SECONDS = 0.0001
_ROUNDING_SECONDS = 5e-7  # the setter rounds down to whole microseconds

_get_interval, _set_interval = sys.getswitchinterval, sys.setswitchinterval
_lock = threading.RLock()
_program_interval: float | None = None  # kept here while the interpreter's is lowered


def is_lowered() -> bool:
    return _program_interval is not None


def lower() -> None:
    """Switch threads quickly until `restore`, or until the program sets an interval."""
    global _program_interval
    _hook_sys_functions()
    with _lock:
        if _program_interval is None:
            _program_interval = _get_interval()
            _set_interval(min(_program_interval + _ROUNDING_SECONDS, _LOWERED_SECONDS))


def restore() -> None:
    """Go back to the program's interval."""
    global _program_interval
    with _lock:
        if _program_interval is not None:
            _set_interval(_program_interval + _ROUNDING_SECONDS)
            _program_interval = None


@functools.cache
def _hook_sys_functions() -> None:
    replace_builtin(_get_interval, _get_for_program)
    replace_builtin(_set_interval, _set_for_program)


def _get_for_program(*args: Any, **kwargs: Any) -> float:
    with _lock:
        actual = _get_interval(*args, **kwargs)
        return actual if _program_interval is None else _program_interval


def _set_for_program(*args: Any, **kwargs: Any) -> None:
    with _lock:
        restore()
        _set_interval(*args, **kwargs)


def _restore_in_child() -> None:
    global _lock
    _lock = threading.RLock()  # the background thread, which the child does not have, may have held the old one
    restore()


os.register_at_fork(after_in_child=_restore_in_child)
