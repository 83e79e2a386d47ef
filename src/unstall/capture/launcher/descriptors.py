"""Handle unstall's descriptors beside those that the program inherits."""

from __future__ import annotations

import contextlib
import os
import select

_STDERR = 2


def is_readable(descriptor: int, seconds: float) -> bool:
    """Wait so long for input. Unlike `select`, this takes any number, however many descriptors were inherited."""
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(max(seconds, 0) * 1000))


def fill_standard() -> None:
    """Keep our own pipes off the numbers of standard streams that are closed. The program still finds them closed."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        pass
    os.close(number)


def release_inherited() -> None:
    """Let go of all that we inherited but stderr, so that a pipe or a lock ends when the program closes it."""
    nothing = os.open(os.devnull, os.O_RDWR)
    with contextlib.suppress(OSError):  # /proc may not be mounted
        for number in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # that of the listing itself is closed by now
                if number != _STDERR and os.get_inheritable(number):
                    os.dup2(nothing, number, inheritable=False)
    os.close(nothing)
