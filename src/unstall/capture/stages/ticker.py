"""A timer that signals the main thread after it has run through some of the kernel's ticks.

Ticks fall evenly in time, whoever holds the GIL, and the clock counts those that pass during a long native
call. The signal is raised only in a running thread, so it cuts no blocking call short, as a wall-clock one does.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from unstall.capture.stages.kernel import LINUX, libc

# Ignored by default, so it stays harmless if the handler is reset, as it is when the interpreter exits.
_SIGNAL = signal.SIGURG
_TICK_CLOCK = -4  # the kernel's id for the calling thread's user and system time
_SIGEV_THREAD_ID = 4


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
        self._handler = handler
        self._setting = (ctypes.c_long * 4)()  # struct itimerspec
        self.period = 0
        """In ticks; 0 while it is disarmed."""
        self._due = 0
        self._set = libc.timer_settime

    @classmethod
    def create(cls, handler: Callable[[int, FrameType | None], object]) -> Ticker | None:
        """None where there is no such timer, or the program uses the signal itself."""
        if not LINUX or not hasattr(libc, "timer_create") or not _signal_is_free():
            return None
        timer = ctypes.c_void_p()
        event = _SigEvent(None, _SIGNAL, _SIGEV_THREAD_ID, threading.get_native_id())
        if libc.timer_create(_TICK_CLOCK, ctypes.byref(event), ctypes.byref(timer)) != 0:
            return None
        signal.signal(_SIGNAL, handler)
        signal.siginterrupt(_SIGNAL, False)
        return cls(timer, handler)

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
        """Whether the program has taken the signal for itself."""
        return signal.getsignal(_SIGNAL) is not self._handler

    def close(self, *, forked: bool) -> None:
        """Delete the timer, which a forked child does not inherit, and give the signal back."""
        timer, self._timer = self._timer, None
        if timer is not None and not forked:
            libc.timer_delete(timer)
        if not self.is_displaced():
            with contextlib.suppress(ValueError):  # only the main thread may; the handler is harmless without a timer
                signal.signal(_SIGNAL, signal.SIG_DFL)


def _signal_is_free() -> bool:
    if signal.getsignal(_SIGNAL) != signal.SIG_DFL:
        return False
    # Python does not see the handlers of native code, such as a Go runtime's. A sigaction starts with its handler.
    action = (ctypes.c_void_p * 32)()
    return libc.sigaction(int(_SIGNAL), None, action) == 0 and not action[0]
