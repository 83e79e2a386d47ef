"""Have a trial that hangs or crashes write its stacks to a file that the benchmark reads.

faulthandler only ever shows the thread that it runs in. It would read the other threads' frames without the GIL,
and crash on those of one that is running, as the recorder's often is.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import time
import traceback
from collections.abc import Callable

import psutil

from unstall.capture.inspection.locations import code_origin
from unstall.capture.sampler.watcher import current_frames

# The first is answered in Python. A main thread that is stuck in native code answers only the second.
_ALL_THREADS, _MAIN_THREAD = signal.SIGUSR2, signal.SIGVTALRM
_END = "\0"
_POLL_SECONDS, _ANSWER_SECONDS, _ASKING_SECONDS = 0.01, 1, 10
_MAX_BYTES = 1 << 20


def offer(file: int) -> None:
    """In the trial's process. Its forks inherit this."""
    faulthandler.enable(file, all_threads=False)
    faulthandler.register(_MAIN_THREAD, file, all_threads=False)
    signal.signal(_ALL_THREADS, lambda *_: _show_and_halt(file))


def ask(processes: list[psutil.Process], file: int, is_enough: Callable[[str], object]) -> None:
    """Ask one after the other, until what they have shown is enough. Those that answer do not go on."""
    limit = time.monotonic() + _ASKING_SECONDS
    for process in processes:
        for number in (_ALL_THREADS, _MAIN_THREAD):
            answers = read(file).count(_END)
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
            deadline = min(time.monotonic() + _ANSWER_SECONDS, limit)
            while not is_enough(shown := read(file)) and shown.count(_END) == answers and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if is_enough(shown):
                return
            if shown.count(_END) > answers:
                break


def read(file: int) -> str:
    """The whole lines so far, innermost frames first."""
    return os.pread(file, _MAX_BYTES, 0).rpartition(b"\n")[0].decode(errors="replace")


def _show_and_halt(file: int) -> None:
    """The newest thread comes first, and the recorder's is left out."""
    lines = []
    for innermost in current_frames().values():
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(innermost)]
        if code_origin(stack[-1][0]) != "own":
            lines += [f'File "{code.co_filename}", line {line} in {code.co_name}\n' for code, line in stack]
    os.write(file, "".join([*lines, _END, "\n"]).encode(errors="replace"))
    while True:  # the signal may have cut short the very call that hung
        signal.pause()
