"""Name and classify signals, and end this process in the way that another one ended."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
from typing import NoReturn

CATCHABLE = frozenset(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP}
STOPS = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
_HARMLESS = {signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH, signal.SIGPIPE, signal.SIGXFSZ}
_FAULTS = {signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}
FATAL = CATCHABLE - STOPS - _HARMLESS - _FAULTS
"""The signals that end a Python process by default. Faults are left out, since a real one repeats if it is handled."""


def signal_name(number: int) -> str:
    """Return a signal's name, such as `SIGKILL` for 9."""
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def use_default_action(number: int) -> None:
    """Drop the signal's handler. Nothing happens for SIGKILL, or outside the main thread."""
    with contextlib.suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)


def exit_by_sigint_on_ctrl_c() -> None:
    """Make Ctrl-C end this process by SIGINT, which a calling shell can tell from a failure, unless it is ignored."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        use_default_action(signal.SIGINT)


def exit_like(status: int) -> NoReturn:
    """End this process as the program ended: with its exit code, or by the signal `-status`."""
    # Python's own exit would turn the status into 120 if stderr is full or broken.
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is not None:
            sys.stderr.flush()
    exit_without_flush(status)


def exit_without_flush(status: int) -> NoReturn:
    """End this process as `exit_like` does, but without flushing stderr, which could block."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core dump would replace the program's
        use_default_action(-status)
        with contextlib.suppress(OSError):  # the C library keeps some numbers for itself
            signal.raise_signal(-status)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, CATCHABLE & {-status})
    os._exit(status if status >= 0 else 128 - status)  # the first process of a container cannot signal itself
