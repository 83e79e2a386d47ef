"""A process that only notes the signals that it gets, and so shows which of them went to more than unstall."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence

import psutil

from unstall.capture.launcher import descriptors

# It writes a byte for each signal. It also echoes what it reads, and by then every earlier signal has been written.
_SOURCE = """\
import os, signal as s
s.set_wakeup_fd(1, warn_on_full_buffer=False)
for n in s.valid_signals() - {s.SIGKILL, s.SIGSTOP}: s.signal(n, lambda *_: 0)
s.pthread_sigmask(s.SIG_SETMASK, [])
while os.write(1, os.read(0, 1)): pass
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
        # Whoever writes to one of these pipes holds its reading end too, and so gets no SIGPIPE if the other dies.
        self._their_input, self._questions = os.pipe()
        self._answers, their_output = os.pipe()
        os.set_blocking(their_output, False)
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            self._process = subprocess.Popen(
                # The path of a virtual environment may hold "unstall", and `pkill -f unstall` must not find it.
                [os.path.realpath(sys.executable), "-I", "-S", "-c", _SOURCE, *words],
                stdin=self._their_input,
                stdout=their_output,
                stderr=subprocess.DEVNULL,
                pass_fds=[self._answers],
                preexec_fn=os.setpgrp if own_group else None,
            )
        os.close(their_output)
        self._is_there = self._process is not None

    def saw(self, number: int) -> bool:
        """Whether it got this signal lately. Each arrival answers one question."""
        if self._process is None:
            return False
        if was_stopped := is_stopped(self._process.pid):
            self._process.send_signal(signal.SIGCONT)
        self.catch_up()
        for seen in (self._older, self._newer):
            if seen[number]:
                seen[number] -= 1
                return not (was_stopped and number == signal.SIGCONT)
        return False

    def catch_up(self) -> None:
        """Take in every signal that it has had so far."""
        if self._is_there:
            os.write(self._questions, _ECHO)
        while self._is_there and _ECHO not in self._read():
            pass

    def forget_old(self) -> None:
        """Drop the signals that it had at the last such call: unstall never got those."""
        self._older, self._newer = self._newer, Counter()
        if descriptors.is_readable(self._answers, 0):
            self._read()

    def end(self) -> None:
        """End the process. Another thread may still be asking it."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        """Close its pipes."""
        for descriptor in (self._their_input, self._questions, self._answers):
            os.close(descriptor)

    def _read(self) -> bytes:
        numbers = os.read(self._answers, _READ_BYTES)
        self._is_there = bool(numbers)
        self._newer.update(numbers)
        return numbers
