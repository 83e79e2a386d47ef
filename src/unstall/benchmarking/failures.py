"""Say in a sentence why a trial failed, and where in the user's code."""

from __future__ import annotations

import os
import re
import signal
import traceback
from collections.abc import Mapping

from unstall.capture.inspection.locations import file_origin, short_path
from unstall.capture.launcher import signals
from unstall.common import units
from unstall.common.errors import UnstallError
from unstall.common.masking import allow_list
from unstall.runfile import masked

_MAX_MESSAGE = 400
# As tracebacks and faulthandler write a frame.
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+),? in (\S+)')
_OUT_OF_MEMORY = "Give it fewer workers or smaller batches, or more memory."


def describe(error: BaseException, doing: str, settings: Mapping[str, object]) -> str:
    """`doing` is the sentence's subject, such as "The loader". The error may repeat any of the factory's `settings`."""
    if isinstance(error, UnstallError):
        return str(error)
    message = str(error).strip()
    frames = [(f.filename, str(f.lineno), f.name) for f in traceback.extract_tb(error.__traceback__)]
    if "Traceback (most recent call last)" in message:  # as passed on from a worker
        frames += _FRAME.findall(message)
        message = message.splitlines()[-1].removeprefix(f"{type(error).__name__}: ")
    message = " ".join(_masked(message, settings).split())[:_MAX_MESSAGE].rstrip(".")
    said = f"{doing} raised {type(error).__name__}{_place(frames[::-1])}{': ' * bool(message)}{message}."
    if isinstance(error, MemoryError) or "killed by signal: Killed" in str(error):
        said += f" That is how running out of memory looks. {_OUT_OF_MEMORY}"
    return said.encode(errors="replace").decode()


def of_death(status: int, memory: int | None, stacks: str) -> str:
    """For a process that ended without a word."""
    if status == -signal.SIGKILL:
        held = f" It held {units.size(memory)} when last seen." if memory else ""
        return f"The process was killed (SIGKILL), as happens when memory runs out.{held} {_OUT_OF_MEMORY}"
    how = f"crashed with {signals.name(-status)}" if status < 0 else f"exited with status {status}"
    return f"The process {how}{place_in(stacks)} before it was done. Run the factory by itself to see why."


def of_hang(seconds: float, done: int, stacks: str) -> str:
    """`stacks` are innermost first, and the workers' come before the loop's."""
    what = f"No batch came for {units.duration(seconds)} after batch {done:,}"
    if not done:
        what = f"No batch came in the first {units.duration(seconds)}"
    place = place_in(stacks)
    return f"{what}{'; it was stuck' * bool(place)}{place}. If that is to be expected, raise --timeout."


def place_in(stacks: str) -> str:
    """The first line of the user's code, as " in NAME (FILE:LINE)"; empty if there is none."""
    return _place(_FRAME.findall(stacks))


def _masked(message: str, settings: Mapping[str, object]) -> str:
    variables = [(name, value) for name, value in os.environ.items() if allow_list.is_secret(name)]
    known = [(name, value) for name, value in (*variables, *settings.items()) if not os.path.exists(str(value))]
    return masked.message(message, known)


def _place(innermost_first: list[tuple[str, str, str]]) -> str:
    own = ((file, line, name) for file, line, name in innermost_first if file_origin(file) == "user")
    return next((f" in {name} ({short_path(file)}:{line})" for file, line, name in own), "")
