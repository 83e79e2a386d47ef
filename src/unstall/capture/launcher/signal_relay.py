"""Give the program each signal exactly once, whether it was sent to unstall alone or to the whole job.

The program shares unstall's process group, so Ctrl-C reaches it directly, and passing that on as well would cut short
its clean-up. A signal does not say who else got it. So witness processes stand where the program does: if they got
it too, so did the program.

unstall blocks every signal. One thread takes them as they come and another passes them on, so that neither waits for
a slow reading of the monitor.
"""

from __future__ import annotations

import contextlib
import math
import os
import queue
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from unstall.capture.launcher import descriptors, signals
from unstall.capture.launcher.witness import Witness, is_stopped

_SPREAD_SECONDS = 0.1  # a scheduler signals a job's processes one by one
_MERGE_SECONDS = 0.01  # `timeout` signals its child and then the group, and a program sees the two as one
_IDLE_SECONDS = 0.25
_REPORT_GRACE_SECONDS = 3.0
_FIRST_REAL_TIME = 32  # these are queued, and never merged
_REQUESTS_TO_END = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}


class SignalRelay:
    """Holds back this process's signals from its creation to `close`, and passes them to one program."""

    def __init__(self, command: Sequence[str]) -> None:
        self.was_interrupted = False
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.CATCHABLE)
        self._handlers = {number: signal.getsignal(number) for number in {*signals.FATAL, signal.SIGCHLD}}
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        self._previous_wakeup = signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        self._arrivals: queue.SimpleQueue[tuple[int, float] | None] = queue.SimpleQueue()
        self._arrived_at: defaultdict[int, float] = defaultdict(lambda: -math.inf)
        self._sent_at: defaultdict[int, float] = defaultdict(lambda: -math.inf)
        self._stop_request: int | None = None
        self._pid = 0
        self._status: int | None = None
        self._status_since = math.inf
        self._has_ended = False
        self._is_closed = False
        # A library's thread that is older than the mask can still be handed a signal.
        for number in signals.FATAL:
            signal.signal(number, lambda number, _: self._note(number))
        signal.signal(signal.SIGCHLD, lambda *_: None)  # were it ignored, the exit status would be thrown away
        words = command[1:] if command[0] == sys.executable else command
        self._witnesses = [Witness(words, own_group=False), Witness(words, own_group=True)]
        self._threads: list[threading.Thread] = []

    def prepare_child(self) -> None:
        """Between fork and exec, give the program the mask and the ignored signals that unstall was started with."""
        # What the witnesses have seen so far missed the program. Once it is read here, unstall will pass it on.
        for witness in self._witnesses:
            witness.catch_up()
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_IGN if handler == signal.SIG_IGN else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def start(self, pid: int) -> None:
        """Pass on signals to the program, beginning with those that came before it started."""
        self._pid = pid
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._receive, self._deliver)]
        for thread in self._threads:
            thread.start()

    def wait(self, seconds: float) -> bool:
        """Sleep so long, or return True as soon as the program may have ended."""
        return descriptors.is_readable(self._woken, seconds) and bool(os.read(self._woken, 4096))

    def program_ended(self) -> None:
        """Pass on no more signals: its id may go to another process."""
        self._has_ended = True

    def keep_status(self, status: int) -> None:
        """From now on, a request to end leaves a moment for the report, and then ends unstall with this status."""
        if status < 0:
            signals.use_default_action(-status)
        self._status_since, self._status = time.monotonic(), status

    def end_witnesses(self) -> None:
        """They are of no use once the program has ended."""
        for witness in self._witnesses:
            witness.end()

    def close(self) -> None:
        """Give this process its signals back."""
        self._is_closed = True
        self._arrivals.put(None)
        if self._threads:
            signal.pthread_kill(self._threads[0].ident or 0, signal.SIGCHLD)
        for thread in self._threads:
            thread.join()
        for witness in self._witnesses:
            witness.close()
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        signal.set_wakeup_fd(self._previous_wakeup)
        os.close(self._woken)
        os.close(self._wake)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _receive(self) -> None:
        while not self._is_closed:
            number, is_ours = _next_signal()
            if not is_ours:
                self._note(number)
            if number == signal.SIGCHLD:
                with contextlib.suppress(BlockingIOError):
                    os.write(self._wake, b"\0")
            if self._stop_request is not None:
                self._stop_with_program(self._stop_request, is_alone=self._has_ended and number in signals.STOPS)

    def _note(self, number: int) -> None:
        now = time.monotonic()
        self.was_interrupted |= number == signal.SIGINT
        is_job_control = number in signals.STOPS or number == signal.SIGCONT
        if is_job_control:
            self._stop_request = number if number in signals.STOPS else None
        if is_job_control or number >= _FIRST_REAL_TIME or now - self._arrived_at[number] > _MERGE_SECONDS:
            self._arrived_at[number] = now
            self._arrivals.put((number, now))

    def _stop_with_program(self, number: int, *, is_alone: bool) -> None:
        """Stop once the program has stopped, or at once if `is_alone`: it is unstall that the shell waits for."""

        def is_due() -> bool:
            return (is_alone or is_stopped(self._pid)) and signal.SIGCONT not in signal.sigpending()

        if not is_due():
            return
        # A SIGCONT cancels a stop that is pending, so one that comes after the second look is not missed.
        signal.raise_signal(number)
        if not is_due():
            signal.raise_signal(signal.SIGCONT)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        self._stop_request = None

    def _deliver(self) -> None:
        while True:
            try:
                arrival = self._arrivals.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                # Not by the clock: while unstall is stopped, the witnesses are ahead of it.
                for witness in self._witnesses:
                    witness.forget_old()
                continue
            if arrival is None:
                return
            number, arrived = arrival
            time.sleep(max(arrived + _SPREAD_SECONDS - time.monotonic(), 0))
            if not self._has_ended:
                with contextlib.suppress(OSError):  # it has just ended, or has become another user's
                    self._pass_on(number, arrived)
            elif number in _REQUESTS_TO_END and self._status is not None and arrived > self._status_since:
                time.sleep(_REPORT_GRACE_SECONDS)
                signals.exit_at_once(self._status)

    def _pass_on(self, number: int, arrived: float) -> None:
        to_our_group, to_every_process = (witness.saw(number) for witness in self._witnesses)
        # A stop that was passed on late may have undone a SIGCONT that came directly, or the other way round.
        opposites = {signal.SIGCONT} if number in signals.STOPS else signals.STOPS if number == signal.SIGCONT else ()
        was_undone = any(self._sent_at[opposite] > arrived for opposite in opposites)
        group = os.getpgid(self._pid)
        send: Callable[[int, int], None]
        has_it = to_our_group if group == os.getpgrp() else to_every_process
        if was_undone or not (has_it or to_our_group):
            send = os.kill
        elif not has_it and group == self._pid and os.getpgrp() == os.getpid():
            # The program has made a group of its own. In unstall's place it would have led this one, and stayed.
            send = os.killpg
        else:
            return
        self._sent_at[number] = time.monotonic()  # first, since unstall may stop as soon as the program does
        send(self._pid, number)


def _next_signal() -> tuple[int, bool]:
    """Wait for a signal. Return its number, and whether it is about unstall itself: its children or its CPU time."""
    if sys.platform == "darwin":  # it has no way to ask for the sender
        number = signal.sigwait(signals.CATCHABLE)
        return number, number == signal.SIGCHLD
    info = signal.sigwaitinfo(signals.CATCHABLE)
    if info.si_code <= 0:  # sent by a process
        return info.si_signo, info.si_pid == os.getpid()
    return info.si_signo, info.si_signo in (signal.SIGCHLD, signal.SIGXCPU)
