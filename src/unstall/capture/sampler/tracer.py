"""Time a few items exactly, to place what the samplers cannot.

Python runs a signal handler only at a call or at a loop's end. So native work in a function's last
expression, as in `return image * scale`, shows up in its caller. And a call that blocks with the GIL held
is invisible to the watcher thread. Tracing distorts Python code too much to give shares, but it leaves both
of these as they are, so it gives the proportions by which the analysis moves the samples.
"""

from __future__ import annotations

import dis
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable
from time import monotonic_ns, thread_time_ns
from types import CodeType, FrameType

from unstall.capture import session
from unstall.capture.definitions import OnReturn
from unstall.capture.sampler.kernel import RunQueue
from unstall.capture.sampler.stacks import StackTable, visible
from unstall.runfile.codes import TimeKind

_NOTABLE_NS = 20_000
_DENSE_EVENTS = 400
_DEPTH_CHANGES = {"call": 1, "return": -1}
_BLOCKED_SHARES = (0.2, 0.03)  # of the trace, for blocking that was seen once and that was seen again
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)

Timing = tuple[int, int, int, int]  # kind, stack, landing, nanoseconds


def is_available() -> bool:
    """Python 3.10 writes a traced frame's variables back, which can undo another thread's assignment."""
    return sys.version_info >= (3, 11) and sys.getprofile() is None


class Trace:
    """Traces the calling thread from `start` until `stop`, or until `limit_ns` has passed."""

    def __init__(self, stacks: StackTable, queue: RunQueue, limit_ns: int, on_limit: Callable[[], object]) -> None:
        self._stacks = stacks
        self._queue = queue
        self._on_limit = on_limit
        self._thread = threading.get_ident()
        self._own: dict[int, list[int]] = {}  # by code: its stack and its nanoseconds
        self._timings: list[Timing] = []
        self._tails: list[tuple[int, int]] = []  # returned from, but no handler could have run since
        self._offsets: dict[int, int] = {}  # by frame: where it was at its last event
        self._loop_ends: dict[int, tuple[CodeType, list[int]]] = {}
        self._started = self._last = monotonic_ns()
        self._deadline = self._started + limit_ns
        self._off_cpu = self._read_off_cpu()
        # The present run of quick events: its length, and the lowest depth of the stack in its second half.
        self._dense = self._floor = self._depth = 0
        self._skipped: list[int] | None = None
        self._stopped = False

    def start(self) -> None:
        """Begin with the next call."""
        sys.setprofile(self._on_event)

    def stop(self) -> list[Timing]:
        """End, and return what was measured."""
        self._stopped = True
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        timings = self._timings + [(TimeKind.TRACED_OWN, stack, 0, ns) for stack, ns in self._own.values()]
        totals: Counter[tuple[int, int, int]] = Counter()
        for kind, stack, landing, nanoseconds in timings:
            totals[kind, stack, landing] += nanoseconds
        counts = Counter(timing[:3] for timing in timings)
        length = self._last - self._started
        # One short hold-up, such as a wait for the GIL, says nothing about the other items.
        return [
            (*key, nanoseconds)
            for key, nanoseconds in totals.items()
            if key[0] != TimeKind.TRACED_BLOCKED or nanoseconds > length * _BLOCKED_SHARES[counts[key] > 1]
        ]

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        now = monotonic_ns()
        gap = now - self._last
        self._depth += _DEPTH_CHANGES.get(event, 0)
        self._dense = 0 if gap > _NOTABLE_NS else self._dense + 1
        self._floor = self._depth if self._dense <= _DENSE_EVENTS // 2 else min(self._floor, self._depth)
        if not self._count(frame, event, gap) or now > self._deadline:
            sys.setprofile(None)
            self._on_limit()
        elif self._dense > _DENSE_EVENTS and event != "return":
            self._skip(frame)
        self._last = monotonic_ns()

    def _skip(self, frame: FrameType) -> None:
        """Code that makes many quick calls runs tens of times slower traced, so let it finish untraced."""
        for _ in range(self._depth - self._floor):
            frame = frame.f_back or frame
        self._dense = 0
        if frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_trace is not None or sys.gettrace() is not None:
            return
        self._skipped = self._own.get(id(frame.f_code))
        sys.setprofile(None)
        frame.f_trace = OnReturn(self._resume)

    def _resume(self) -> None:
        if not self._stopped and threading.get_ident() == self._thread and sys.getprofile() is None:
            if self._skipped is not None:
                self._skipped[1] += monotonic_ns() - self._last
            self._off_cpu = self._read_off_cpu()
            self._last = monotonic_ns()
            self.start()

    @session.guarded
    def _count(self, frame: FrameType, event: str, gap: int) -> bool:
        runner = visible((frame.f_back or frame) if event == "call" else frame)
        if gap > _NOTABLE_NS:
            gap -= self._count_off_cpu(runner, gap)
        if event == "return" and (gap > _NOTABLE_NS or self._tails) and self._ran_straight(frame):
            self._tails.append((self._stacks.number(frame, self._thread).id, gap))
        else:
            own = self._own.get(id(runner.f_code))
            if own is None:
                own = self._own[id(runner.f_code)] = [self._stacks.number(runner, self._thread).id, 0]
            own[1] += gap
            while self._tails:
                stack, ns = self._tails.pop()
                self._timings.append((TimeKind.TRACED_TAIL, stack, own[0], ns))
        self._offsets[id(frame)] = frame.f_lasti
        self._offsets[id(runner)] = runner.f_lasti
        return True

    def _count_off_cpu(self, runner: FrameType, gap: int) -> int:
        (blocked_before, queued_before), self._off_cpu = self._off_cpu, self._read_off_cpu()
        blocked = min(self._off_cpu[0] - blocked_before, gap)
        if blocked > _NOTABLE_NS:
            self._timings.append((TimeKind.TRACED_BLOCKED, self._stacks.number(runner, self._thread).id, 0, blocked))
        return min(max(blocked, 0) + self._off_cpu[1] - queued_before, gap)

    def _read_off_cpu(self) -> tuple[int, int]:
        queued = self._queue.waited_ns()
        return monotonic_ns() - thread_time_ns() - queued, queued

    def _ran_straight(self, frame: FrameType) -> bool:
        """Whether no loop ends between the frame's last event and where it is now."""
        code = frame.f_code
        if id(code) not in self._loop_ends:
            ends = [i.offset for i in dis.get_instructions(code) if i.opcode in _JUMPS and i.argval <= i.offset]
            self._loop_ends[id(code)] = (code, ends)
        before, now = self._offsets.get(id(frame), 0), frame.f_lasti
        return before <= now and not any(before <= end <= now for end in self._loop_ends[id(code)][1])
