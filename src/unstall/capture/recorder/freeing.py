"""Time the assignment that follows `next()`, which frees the previous batch.

`for batch in loader` lets go of the old batch only after the new one has arrived. Unmapping a large one from
shared memory takes milliseconds, which the loop loses to its input although `next()` has returned. The
measurement ends at the caller's next line, and is made only where the rest of the present line just assigns.
"""

from __future__ import annotations

import dis
import itertools
from collections.abc import Callable
from time import monotonic_ns
from types import CodeType, FrameType

from unstall.capture import session
from unstall.capture.hooks import events
from unstall.capture.inspection import versions
from unstall.capture.inspection.locations import receiving_frame

# A quicker assignment is mostly the measurement's own cost.
_MIN_COST_NS = 200_000
# After so many measurements in a row without a cost, each further one skips one more batch, up to the maximum.
_CHEAP_BEFORE_SKIPPING, _MAX_SKIPPED_BATCHES = 8, 256
_ASSIGNING_OPCODES = (
    "STORE_", "UNPACK_", "POP_JUMP_", "LOAD_FAST", "LOAD_CONST", "IS_OP", "COPY", "EXTENDED_ARG", "NO", "JUMP",
)  # fmt: skip

_checked_calls: dict[tuple[int, int], tuple[CodeType, bool]] = {}  # the code is kept so that its id stays its own


class FreeingTimer:
    """Times one loader's assignments: after every batch while they show a cost, and ever more rarely otherwise."""

    def __init__(self) -> None:
        self._cheap_in_a_row = self._skipped = 0

    @property
    def is_costly(self) -> bool:
        """Return whether one of the last few measurements found a cost."""
        return self._cheap_in_a_row < _CHEAP_BEFORE_SKIPPING

    def prepare(self, write: Callable[[int, int], object]) -> Callable[[], None] | None:
        """Call `prepare_assignment_timing` if a measurement is due, and return its result."""
        if self._skipped < min(self._cheap_in_a_row - _CHEAP_BEFORE_SKIPPING, _MAX_SKIPPED_BATCHES):
            self._skipped += 1
            return None
        self._skipped = 0
        self._cheap_in_a_row += 1

        def on_cost(start: int, end: int) -> None:
            self._cheap_in_a_row = 0
            write(start, end)

        return prepare_assignment_timing(on_cost)


@session.guarded
def prepare_assignment_timing(write: Callable[[int, int], object]) -> Callable[[], None] | None:
    """Return a function that starts the timing, to call last before the batch is returned, or None if it cannot be.

    `write(start, end)` follows if the rest of the caller's line is slow. Preparing can set off a garbage collection,
    so do it before the batch's wait is written.
    """
    if not versions.is_known_interpreter() or (frame := receiving_frame()) is None or not _only_assigns(frame):
        return None
    start: int | None = None

    def start_timing() -> None:
        nonlocal start
        start = monotonic_ns()

    def stop_timing() -> None:
        if start is not None and (end := monotonic_ns()) - start > _MIN_COST_NS:
            write(start, end)

    events.on_next_line(frame, stop_timing)
    return start_timing


def _only_assigns(frame: FrameType) -> bool:
    """Return whether all that the frame does before its next line is to store the result of its present call."""
    code, offset = frame.f_code, frame.f_lasti
    if (id(code), offset) not in _checked_calls:
        lines = {position: line for first, last, line in code.co_lines() for position in range(first, last, 2)}
        later = [instruction for instruction in dis.get_instructions(code) if instruction.offset > offset]
        if dis.opname[code.co_code[offset]] == "PRECALL":  # Python 3.11 can make the call there, and skip CALL
            del later[0]
        rest = list(itertools.takewhile(lambda instruction: lines.get(instruction.offset) == lines.get(offset), later))
        only_assigns = bool(rest) and all(instruction.opname.startswith(_ASSIGNING_OPCODES) for instruction in rest)
        _checked_calls[id(code), offset] = (code, only_assigns)
    _, only_assigns = _checked_calls[id(code), offset]
    return only_assigns
