"""Run code before `os._exit`, by which forked processes leave, and which calls no `atexit` function."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from unstall.capture import builtin_hooks

_callbacks: list[Callable[[], object]] = []


def before_exit(callback: Callable[[], object]) -> None:
    """Have `os._exit` call `callback` first, in this process and in its forks."""
    if callback in _callbacks:
        return
    _callbacks.append(callback)
    leave = os._exit

    def call_and_leave(*args: Any, **kwargs: Any) -> None:
        try:
            callback()
        finally:
            leave(*args, **kwargs)

    builtin_hooks.replace(leave, call_and_leave)
