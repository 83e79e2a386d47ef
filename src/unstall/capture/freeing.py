"""Time the assignment that follows `next()`, which frees the previous batch.

`for batch in loader` lets go of the old batch only after the new one has arrived. Unmapping a large one from
shared memory takes milliseconds, which the loop loses to its input although `next()` has returned. The
measurement ends at the caller's next line, and is made only where the rest of the present line just assigns.
"""

from __future__ import annotations

import dis
import itertools
import sys
import threading
from collections.abc import Callable
from time import monotonic_ns
from types import CodeType, FrameType
from typing import Any

from unstall.capture import monitoring, session, versions
from unstall.capture.inspection.locations import receiving_frame

_NOTABLE_NS = 200_000
_PATIENCE = 8
_MAX_SKIPPED = 256
_HARMLESS = ("STORE_", "UNPACK_", "POP_JUMP_", "LOAD_FAST", "LOAD_CONST", "IS_OP", "COPY", "EXTENDED_ARG", "NO", "JUMP")

_checked: dict[tuple[int, int], tuple[CodeType, bool]] = {}  # the code is kept so that its id stays its own


class Freeing:
    """Measures after every batch while that shows a cost, and ever more rarely while it does not."""

    def __init__(self) -> None:
        self._cheap = self._skipped = 0

    @property
    def is_costly(self) -> bool:
        """Whether one of the last few measurements found a cost."""
        return self._cheap < _PATIENCE

    def watch(self, write: Callable[[int, int], object]) -> Callable[[], None] | None:
        """`watch_assignment`, when it is due."""
        if self._skipped < min(self._cheap - _PATIENCE, _MAX_SKIPPED):
            self._skipped += 1
            return None
        self._skipped, self._cheap = 0, self._cheap + 1

        def on_cost(start: int, end: int) -> None:
            self._cheap = 0
            write(start, end)

        return watch_assignment(on_cost)


@session.guarded
def watch_assignment(write: Callable[[int, int], object]) -> Callable[[], None] | None:
    """What to call last before the batch is returned. `write(start, end)` follows if the rest of the line is slow.

    Setting this up can start a garbage collection, so do it before the batch's wait is written.
    """
    if not versions.is_known_interpreter() or (frame := receiving_frame()) is None or not _only_assigns(frame):
        return None
    start: int | None = None

    def start_timing() -> None:
        nonlocal start
        start = monotonic_ns()

    def on_next_line() -> None:
        if start is not None and (end := monotonic_ns()) - start > _NOTABLE_NS:
            write(start, end)

    _at_next_line(frame, on_next_line)
    return start_timing


def _only_assigns(frame: FrameType) -> bool:
    """Whether all that the frame does before its next line is to store the result of its call."""
    code, offset = frame.f_code, frame.f_lasti
    if (id(code), offset) not in _checked:
        lines = {at: line for first, last, line in code.co_lines() for at in range(first, last, 2)}
        rest = [instruction for instruction in dis.get_instructions(code) if instruction.offset > offset]
        if dis.opname[code.co_code[offset]] == "PRECALL":  # Python 3.11 can make the call there, and skip CALL
            del rest[0]
        names = [i.opname for i in itertools.takewhile(lambda i: lines.get(i.offset) == lines.get(offset), rest)]
        _checked[id(code), offset] = (code, bool(names) and all(name.startswith(_HARMLESS) for name in names))
    return _checked[id(code), offset][1]


if sys.version_info >= (3, 12):
    # Here `settrace` would make every function of the program be instrumented anew. One can be watched alone.
    _waiting = threading.local()

    def _at_next_line(frame: FrameType, call: Callable[[], None]) -> None:
        _waiting.call = call
        monitoring.subscribe(frame.f_code, sys.monitoring.events.LINE, _on_line)

    def _on_line(code: CodeType, line: int) -> None:
        if (call := _waiting.__dict__.pop("call", None)) is not None:
            call()
        monitoring.unsubscribe(code)

else:

    def _at_next_line(frame: FrameType, call: Callable[[], None]) -> None:
        # Python 3.10 copies a traced frame's variables, which would keep the batch alive. A debugger comes first.
        if sys.version_info < (3, 11) or sys.gettrace() is not None:
            return

        def on_event(frame: FrameType, *_: Any) -> None:
            sys.settrace(None)
            frame.f_trace = None
            call()

        frame.f_trace = on_event
        sys.settrace(lambda *_: None)
