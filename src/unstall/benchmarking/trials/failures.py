"""Say in a sentence why a trial failed, and where in the user's code.

A trial that hangs or crashes writes its stacks to a file that the benchmark reads. faulthandler is asked only for the
thread that it runs in: it would read other threads' frames without the GIL, and crash on one that is running.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
import time
import traceback
from collections.abc import Iterable, Mapping

import psutil

from unstall.capture.inspection.locations import code_origin, file_origin, short_path
from unstall.capture.launcher.signals import signal_name
from unstall.capture.sampler.threads import current_frames
from unstall.common import units
from unstall.common.errors import UnstallError
from unstall.common.masking import allow_list
from unstall.runfile.masked import mask_error_message

_MAX_MESSAGE_CHARACTERS = 400
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+),? in (\S+)')  # as tracebacks and faulthandler write one
_MEMORY_ADVICE = "Give it fewer workers or smaller batches, or more memory."

# Python answers the first signal. A main thread that is stuck in native code answers only the second.
_DUMP_ALL_THREADS, _DUMP_MAIN_THREAD = signal.SIGUSR2, signal.SIGVTALRM
_END_OF_DUMP = "\0"
_POLL_SECONDS = 0.01
_SECONDS_PER_ANSWER = 1
_SECONDS_FOR_ALL_ANSWERS = 10  # a loader may have hundreds of workers
_MAX_DUMP_BYTES = 1 << 20


def describe_exception(error: BaseException, culprit: str, settings: Mapping[str, object]) -> str:
    """Describe what the user's code raised, masking any secret setting that the message repeats.

    `culprit` is the subject of the sentence, such as "The loader".
    """
    if isinstance(error, UnstallError):
        return str(error)
    message = str(error).strip()
    frames = [(frame.filename, str(frame.lineno), frame.name) for frame in traceback.extract_tb(error.__traceback__)]
    if "Traceback (most recent call last)" in message:  # an error that was passed on from a worker
        frames += _FRAME.findall(message)
        message = message.splitlines()[-1].removeprefix(f"{type(error).__name__}: ")
    message = " ".join(_mask_secrets(message, settings).split())[:_MAX_MESSAGE_CHARACTERS].rstrip(".")
    sentence = f"{culprit} raised {type(error).__name__}{_user_location(reversed(frames))}"
    sentence += f": {message}." if message else "."
    if isinstance(error, MemoryError) or "killed by signal: Killed" in str(error):
        sentence += f" That is how running out of memory looks. {_MEMORY_ADVICE}"
    return sentence.encode(errors="replace").decode()


def describe_death(status: int, peak_bytes: int | None, stacks: str) -> str:
    """Describe a process that ended without recording its trial."""
    if status == -signal.SIGKILL:
        held = f" It held {units.size(peak_bytes)} when last seen." if peak_bytes else ""
        return f"The process was killed (SIGKILL), as happens when memory runs out.{held} {_MEMORY_ADVICE}"
    ending = f"crashed with {signal_name(-status)}" if status < 0 else f"exited with status {status}"
    return f"The process {ending}{_locate(stacks)} before it was done. Run the factory by itself to see why."


def describe_hang(seconds: float, batches: int, stacks: str) -> str:
    """Describe a loader that yielded nothing for `seconds` after so many batches."""
    duration = units.duration(seconds)
    silence = f"for {duration} after batch {batches:,}" if batches else f"in the first {duration}"
    stuck = f"; it was stuck{location}" if (location := _locate(stacks)) else ""
    return f"No batch came {silence}{stuck}. If that is to be expected, raise --timeout."


def enable_stack_dumps(descriptor: int) -> None:
    """Make this process and its forks write their stacks to a file when they crash or are asked to."""
    faulthandler.enable(descriptor, all_threads=False)
    faulthandler.register(_DUMP_MAIN_THREAD, descriptor, all_threads=False)
    signal.signal(_DUMP_ALL_THREADS, lambda *_: _dump_threads_and_halt(descriptor))


def request_stack_dumps(processes: list[psutil.Process], descriptor: int) -> None:
    """Ask one process after another for its stacks, until one shows the user's code. Those that answer stay halted."""
    final_deadline = time.monotonic() + _SECONDS_FOR_ALL_ANSWERS
    for process in processes:
        for signal_number in (_DUMP_ALL_THREADS, _DUMP_MAIN_THREAD):
            earlier_dumps = read_stack_dumps(descriptor).count(_END_OF_DUMP)
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal_number)
            deadline = min(time.monotonic() + _SECONDS_PER_ANSWER, final_deadline)
            while True:
                if _locate(stacks := read_stack_dumps(descriptor)):
                    return
                has_answered = stacks.count(_END_OF_DUMP) > earlier_dumps
                if has_answered or time.monotonic() >= deadline:
                    break
                time.sleep(_POLL_SECONDS)
            if has_answered:
                break


def read_stack_dumps(descriptor: int) -> str:
    """Return the complete lines that have been dumped so far. Each stack has its innermost frame first."""
    return os.pread(descriptor, _MAX_DUMP_BYTES, 0).rpartition(b"\n")[0].decode(errors="replace")


def _dump_threads_and_halt(descriptor: int) -> None:
    """Write the stack of every thread but unstall's own, with the newest thread first, and never return."""
    lines = []
    for innermost in current_frames().values():
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(innermost)]
        outermost_code, _ = stack[-1]
        if code_origin(outermost_code) != "own":
            lines += [f'File "{code.co_filename}", line {line} in {code.co_name}\n' for code, line in stack]
    os.write(descriptor, "".join([*lines, _END_OF_DUMP, "\n"]).encode(errors="replace"))
    while True:  # the signal may have cut short the very call that hung
        signal.pause()


def _mask_secrets(message: str, settings: Mapping[str, object]) -> str:
    secret_variables = [(name, value) for name, value in os.environ.items() if allow_list.is_secret(name)]
    candidates = (*secret_variables, *settings.items())
    return mask_error_message(message, [(name, value) for name, value in candidates if not os.path.exists(str(value))])


def _locate(stacks: str) -> str:
    return _user_location(_FRAME.findall(stacks))


def _user_location(innermost_first: Iterable[tuple[str, str, str]]) -> str:
    """Return the first frame in the user's code as " in NAME (FILE:LINE)", or an empty text if there is none."""
    for file, line, function in innermost_first:
        if file_origin(file) == "user":
            return f" in {function} ({short_path(file)}:{line})"
    return ""
