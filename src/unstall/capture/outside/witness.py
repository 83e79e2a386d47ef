"""A process that only notes the signals that it gets, and so shows which of them went to more than unstall."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence

import psutil

# It writes a byte for each signal. It also echoes what it reads, and by then every earlier signal has been written.
_SOURCE = """\
import os, select, signal as s
s.set_wakeup_fd(0, warn_on_full_buffer=False)
for n in s.valid_signals() - {s.SIGKILL, s.SIGSTOP}: s.signal(n, lambda *_: 0)
s.pthread_sigmask(s.SIG_SETMASK, [])
while select.select([0], [], []) and os.write(0, os.read(0, 1)): pass
"""
_ECHO = b"\0"
_READ_BYTES = 1 << 16


def is_stopped(pid: int) -> bool:
    """Whether the process is suspended by job control."""
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    except psutil.Error:
        return False


class Witness:
    """Start it with all signals blocked. If it cannot start, or is killed, it has seen nothing.

    `words` go on its command line, so that a `pkill -f` that finds both unstall and the program finds it too.
    """

    def __init__(self, words: Sequence[str], *, own_group: bool) -> None:
        self._older: Counter[int] = Counter()
        self._newer: Counter[int] = Counter()
        self._process: subprocess.Popen[bytes] | None = None
        self._socket, theirs = socket.socketpair()
        theirs.setblocking(False)
        with theirs, contextlib.suppress(OSError, subprocess.SubprocessError):
            self._process = subprocess.Popen(
                # The path of a virtual environment may hold "unstall", and `pkill -f unstall` must not find it.
                [os.path.realpath(sys.executable), "-I", "-S", "-c", _SOURCE, *words],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                preexec_fn=os.setpgrp if own_group else None,
            )

    def saw(self, number: int) -> bool:
        """Whether it got this signal lately. Each arrival answers one question."""
        if self._process is None:
            return False
        if was_stopped := is_stopped(self._process.pid):
            os.kill(self._process.pid, signal.SIGCONT)
        self.catch_up()
        for seen in (self._older, self._newer):
            if seen[number]:
                seen[number] -= 1
                return not (was_stopped and number == signal.SIGCONT)
        return False

    def catch_up(self) -> None:
        """Take in every signal that it has had so far."""
        with contextlib.suppress(OSError):
            self._socket.send(_ECHO)
            while (numbers := self._read(0)) and _ECHO not in numbers:
                pass

    def forget_old(self) -> None:
        """Drop the signals that it had at the last such call: unstall never got those."""
        self._older, self._newer = self._newer, Counter()
        with contextlib.suppress(OSError):
            self._read(socket.MSG_DONTWAIT)

    def close(self) -> None:
        """End the process."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        self._socket.close()

    def _read(self, flags: int) -> bytes:
        numbers = self._socket.recv(_READ_BYTES, flags)
        self._newer.update(numbers)
        return numbers
