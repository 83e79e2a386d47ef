"""A timer that signals the main thread after it has run through some of the kernel's ticks.

Ticks fall evenly in time, whoever holds the GIL, and the clock counts those that pass during a long native
call. The signal is raised only in a running thread, so it cuts no blocking call short, as a wall-clock one does.

The timer ends for good as soon as the program could notice its signal: by a handler of its own, by blocking it, or
by a wakeup descriptor, to which Python writes a byte for every signal that it handles.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import functools
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from unstall.capture import builtin_hooks
from unstall.capture.sampler.kernel import LINUX, libc

# Ignored by default, so it stays harmless if the handler is reset, as it is when the interpreter exits.
_SIGNAL = signal.SIGURG
_TICK_CLOCK = -4  # the kernel's id for the calling thread's user and system time
_SIGEV_THREAD_ID = 4

# The functions of `signal` call these.
_set_handler, _get_handler, _set_wakeup = _signal.signal, _signal.getsignal, _signal.set_wakeup_fd
_latest: Ticker | None = None


_SigAction = ctypes.c_void_p * 32  # room for a struct sigaction, which starts with its handler


class _SigEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_char * 64),
    )


class Ticker:
    """A periodic timer. Make it with `create`, and use it on the main thread."""

    def __init__(self, timer: ctypes.c_void_p, handler: Callable[[int, FrameType | None], object]) -> None:
        self.tick_ns = max(int(time.clock_getres(_TICK_CLOCK) * 1e9), 1_000_000)
        self._timer: ctypes.c_void_p | None = timer
        self.handler = handler
        self._native_handler = _native_handler()
        self._setting = (ctypes.c_long * 4)()  # struct itimerspec
        self.period = 0
        """In ticks; 0 while it is disarmed."""
        self._due = 0
        self._set = libc.timer_settime

    @classmethod
    def create(cls, handler: Callable[[int, FrameType | None], object]) -> Ticker | None:
        """None where there is no such timer, or the program uses the signal itself."""
        global _latest
        if not LINUX or not hasattr(libc, "timer_create") or _native_handler() or has_wakeup_descriptor():
            return None
        _hook_signal_module()
        timer = ctypes.c_void_p()
        event = _SigEvent(None, _SIGNAL, _SIGEV_THREAD_ID, threading.get_native_id())
        if libc.timer_create(_TICK_CLOCK, ctypes.byref(event), ctypes.byref(timer)) != 0:
            return None
        _set_handler(_SIGNAL, handler)
        signal.siginterrupt(_SIGNAL, False)
        _latest = cls(timer, handler)
        return _latest

    def arm(self, first: int, period: int) -> None:
        """Signal at the thread's `first`-th tick from now, and then every `period` ticks."""
        # Half a tick early, so that the tick meant is the one that passes the time.
        delay = first * self.tick_ns - self.tick_ns // 2
        self._due = time.clock_gettime_ns(_TICK_CLOCK) + delay
        self._program(delay, period)

    def disarm(self) -> None:
        """Send no more signals."""
        if self.period:
            self._program(0, 0)

    def take_ns(self) -> int:
        """The time that the signals since the last call stand for: several, if native code held the handler up."""
        step = self.period * self.tick_ns
        if not step:  # handlers nest, and an inner one may just have disarmed the timer
            return 0
        passed = max((time.clock_gettime_ns(_TICK_CLOCK) - self._due) // step + 1, 0) * step
        self._due += passed
        return passed

    def _program(self, delay: int, period: int) -> None:
        if self._timer is not None:
            self.period = period
            self._setting[:] = [*divmod(period * self.tick_ns, 1_000_000_000), *divmod(delay, 1_000_000_000)]
            self._set(self._timer, 0, self._setting, None)

    def is_displaced(self) -> bool:
        """Whether the timer has ended, or the program has taken the signal for itself. Any thread may ask."""
        return self._timer is None or not self._has_signal()

    def goes_unnoticed(self) -> bool:
        """Whether the program still cannot see the signal."""
        is_blocked = _SIGNAL in _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        return not (is_blocked or self.is_displaced() or has_wakeup_descriptor())

    def close(self, *, forked: bool) -> None:
        """Delete the timer, which a forked child does not inherit, and give the signal back."""
        timer, self._timer = self._timer, None
        if timer is not None and not forked:
            libc.timer_delete(timer)
        if self._has_signal():
            with contextlib.suppress(ValueError):  # only the main thread may; the handler is harmless without a timer
                _set_handler(_SIGNAL, _signal.SIG_DFL)

    def _has_signal(self) -> bool:
        return _get_handler(_SIGNAL) is self.handler and _native_handler() == self._native_handler


def has_wakeup_descriptor() -> bool:
    """Whether the program has one, as asyncio, trio and uvloop do to handle signals. Call it on the main thread."""
    descriptor = _set_wakeup(-1)  # it can only be read by setting it
    if descriptor == -1:
        return False
    with contextlib.suppress(OSError, ValueError):  # the program has closed it
        _set_wakeup(descriptor, warn_on_full_buffer=False)  # this cannot be read, and False adds no output
    return True


def _native_handler() -> int | None:
    """None by default. Python does not see the handlers of native code, such as a Go runtime's or faulthandler's."""
    action = _SigAction()
    libc.sigaction(int(_SIGNAL), None, action)
    return action[0] or None


@functools.cache
def _hook_signal_module() -> None:
    """End the timer before the program can get a tick, and hide its handler."""

    def as_without_timer(handler: object) -> object:
        return _signal.SIG_DFL if _latest is not None and handler is _latest.handler else handler

    def set_handler(*args: Any, **kwargs: Any) -> object:
        if _latest is not None and args and isinstance(args[0], int) and args[0] == _SIGNAL:
            _latest.close(forked=False)
        return as_without_timer(_set_handler(*args, **kwargs))

    def set_wakeup(*args: Any, **kwargs: Any) -> object:
        if _latest is not None and args != (-1,):
            _latest.close(forked=False)
        return _set_wakeup(*args, **kwargs)

    builtin_hooks.replace(_set_handler, set_handler)
    builtin_hooks.replace(_get_handler, lambda *args, **kwargs: as_without_timer(_get_handler(*args, **kwargs)))
    builtin_hooks.replace(_set_wakeup, set_wakeup)
