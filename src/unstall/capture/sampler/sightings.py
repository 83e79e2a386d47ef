"""Samples of threads that have no ticker: a dataset's helpers, a background reader, or a rival for the GIL."""

from __future__ import annotations

from time import monotonic_ns, sleep
from types import FrameType
from typing import NamedTuple

from unstall.capture.sampler import kernel, threads
from unstall.capture.sampler.account import Account
from unstall.capture.sampler.lanes import Lane, Lanes
from unstall.runfile.codes import TimeKind

_SECOND_LOOK_SECONDS = 0.0003
_LONG_WAIT_NS = 1_000_000


class _Sighting(NamedTuple):
    account: Account
    stack: int
    native_id: int | None
    cpu: int | None
    is_helper: bool
    weight: int
    gil_wait: int
    held_gil: bool


class Sightings:
    """`add` notes where threads are, and `write` takes a second look to tell whether they run."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._pending: list[_Sighting] = []
        self._last: dict[int, tuple[int, int]] = {}  # by thread: when it was last seen, and its CPU time then
        self._blocking: set[int] = set()
        self._holder: int | None = None

    def add(self, seen: dict[int, FrameType], lane: Lane, account: Account, weight: int, gil_wait: int) -> None:
        """`gil_wait` is how long the look had to wait for the GIL."""
        ids = {**threads.native_ids(), lane.thread: lane.native_id}
        for thread, (cpu, _, used) in self._read(seen, ids).items():
            stack = self._lanes.stacks.number(seen[thread], thread).id
            held_gil = gil_wait > _LONG_WAIT_NS and 2 * used > gil_wait
            if held_gil and stack not in self._blocking:
                self._holder = stack
            elif held_gil:
                # After its long call another thread got the GIL first, and this one has moved on to where it blocks.
                stack = self._holder or stack
            is_helper = thread != lane.thread
            if gil_wait and not held_gil and not is_helper and stack in self._blocking:
                continue  # it ran somewhere else at the chosen moment, and gave up the GIL by blocking here
            self._pending.append(_Sighting(account, stack, ids.get(thread), cpu, is_helper, weight, gil_wait, held_gil))

    def found_asleep(self, native_id: int) -> None:
        """Spare a thread the second look. By then it may have woken, and where it slept would be charged CPU time."""
        self._blocking.update(one.stack for one in self._pending if one.native_id == native_id)
        self._pending = [one for one in self._pending if one.native_id != native_id]

    def write(self) -> None:
        """A thread's stack does not say whether it is blocked; whether its CPU clock moves on does."""
        pending, self._pending = self._pending, []
        if pending:
            sleep(_SECOND_LOOK_SECONDS)
        for account, stack, native_id, cpu, is_helper, weight, gil_wait, held_gil in pending:
            runs = held_gil or native_id is None or kernel.cpu_ns(native_id) != cpu or not kernel.is_asleep(native_id)
            if not runs and not gil_wait:
                self._blocking.add(stack)
            if is_helper:
                self._lanes.write(account, TimeKind.HELPER_CPU if runs else TimeKind.HELPER_BLOCKED, weight, stack)
            elif runs:
                self._lanes.write(account, TimeKind.CPU, weight, stack)

    def write_rivals(self, others: dict[int, FrameType], account: Account, weight: int) -> bool:
        """Write where those threads are that have been busy since the last look. Returns whether there were any."""
        others = {thread: frame for thread, frame in others.items() if not threads.sends_batches(frame)}
        busy = [t for t, (_, elapsed, used) in self._read(others, threads.native_ids()).items() if 3 * used > elapsed]
        for thread in busy:
            self._lanes.write(account, TimeKind.RIVAL, weight, self._lanes.stacks.number(others[thread], thread).id)
        return bool(busy)

    def _read(
        self, seen: dict[int, FrameType], ids: dict[int | None, int | None]
    ) -> dict[int, tuple[int | None, int, int]]:
        """Each thread's CPU clock, the time since it was last read, and how much of that the thread used."""
        now, before = monotonic_ns(), self._last
        clocks = {thread: kernel.cpu_ns(ids.get(thread)) for thread in seen}
        self._last = {thread: (now, cpu) for thread, cpu in clocks.items() if cpu is not None}
        return {
            thread: (cpu, now - before[thread][0], cpu - before[thread][1]) if cpu and thread in before else (cpu, 0, 0)
            for thread, cpu in clocks.items()
        }
