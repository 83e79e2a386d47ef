"""A thread of unstall's own that is not there while the program forks.

From 3.12 on, Python warns when a process with several threads forks. So the thread ends before each fork, and a new
one takes up its work afterwards.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType

from unstall.capture import monitoring, session
from unstall.capture.sampler import kernel, threads

_END_TIMEOUT_SECONDS = 2  # it may be writing to a file system that hangs
_POLL_SECONDS = 0.00005

_open: set[BackgroundThread] = set()
_forking: set[int] = set()  # the threads that are in a fork


class BackgroundThread:
    """Calls `work` again and again until `close`. `work` has to return soon once `sleep` has returned False."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._native_id: int | None = None
        self._paused = self._closed = False
        self._alarm = _thread.allocate_lock()  # released to cut a sleep short
        self._running = _thread.allocate_lock()
        _open.add(self)

    def start(self) -> None:
        """Start the thread, unless it is running."""
        self._paused = False
        if self._running.acquire(blocking=False):
            self._alarm.acquire(blocking=False)
            try:
                # A bare thread stays out of `threading.enumerate()`, which programs use to join or count theirs.
                _thread.start_new_thread(self._run, ())
            except RuntimeError:
                self._running.release()
                raise

    def is_running(self) -> bool:
        return self._running.locked() and not self._paused

    def sleep(self, nanoseconds: int) -> bool:
        """Sleep on this thread. Returns False, and early, if it is to end."""
        if self._is_wanted():
            self._alarm.acquire(timeout=max(nanoseconds, 0) / 1e9)
        return self._is_wanted()

    def close(self) -> None:
        """End the thread for good, without waiting for it."""
        _open.discard(self)
        self._closed = True
        self._interrupt()

    def pause(self) -> None:
        """End the thread until the next `start`, and wait until the kernel no longer counts it."""
        if self._native_id == threading.get_native_id():  # a finaliser forks
            return
        self._paused = True
        self._interrupt()
        deadline = time.monotonic() + _END_TIMEOUT_SECONDS
        while (self._running.locked() or kernel.cpu_ns(self._native_id) is not None) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _is_wanted(self) -> bool:
        return not (self._paused or self._closed)

    def _interrupt(self) -> None:
        with contextlib.suppress(RuntimeError):  # it was interrupted before
            self._alarm.release()

    def _run(self) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            self._native_id = threading.get_native_id()
            threads.own.add(self._native_id)
            self._repeat_work()
        finally:
            threads.own.discard(threading.get_native_id())
            self._running.release()

    @session.guarded
    def _repeat_work(self) -> None:
        while self._is_wanted():
            self._work()


def resume() -> None:
    """Start the threads again that have ended for a fork. It is cheap, and harmless if there are none."""
    for thread in [thread for thread in _open.copy() if not (_forking or thread.is_running())]:
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down, or has no thread to spare yet
            thread.start()


if sys.version_info >= (3, 12):

    def _before_fork() -> None:
        _forking.add(threading.get_ident())
        for thread in _open.copy():
            thread.pause()

    def _after_fork() -> None:
        # Some versions count the threads only after these hooks, so wait for the caller's next instruction.
        _forking.discard(threading.get_ident())
        caller, event = sys._getframe().f_back, sys.monitoring.events.INSTRUCTION
        if _open and not (caller and monitoring.subscribe(caller.f_code, event, _on_instruction)):
            resume()

    def _on_instruction(code: CodeType, offset: int) -> None:
        monitoring.unsubscribe(code)
        resume()

    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_forking.clear)

os.register_at_fork(after_in_child=_open.clear)
