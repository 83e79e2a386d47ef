"""How long one source took to produce its batches, and how much of that was on a CPU."""

from __future__ import annotations

from collections import deque
from types import SimpleNamespace
from typing import TYPE_CHECKING

from unstall.capture.sampler.files import Files
from unstall.capture.sampler.meter import Times
from unstall.capture.sampler.stacks import Stack
from unstall.runfile.codes import UNKNOWN, TimeKind

if TYPE_CHECKING:
    from unstall.capture.graph.nodes import Node

_KINDS = (
    TimeKind.TOTAL_WALL,
    TimeKind.TOTAL_CPU,
    TimeKind.TOTAL_QUEUED,
    TimeKind.TOTAL_WAKING,
    TimeKind.TOTAL_HAND_OFF,
)
_PRIOR_NS = 40_000_000  # keeps the first few samples, all from one long call, from looking like a clear lead
_MAX_SAMPLE_WORTH = 5


class Account:
    """Running totals in nanoseconds. The producing thread adds to them, and the watcher thread writes them out."""

    def __init__(self, source: int) -> None:
        self.source = source
        self.has_workers = False
        self.epoch = 0
        self.anchor: Node | None = None
        """What a pipeline feeds that begins within one of its calls, but in no node: the root of its tree."""
        self.inner_counts: deque[int] = deque(maxlen=2)
        """For a wrapper, the sizes of the batches that it took from the loader inside; it may read one ahead."""
        # What the hooks deeper in the present call have learned about its batch.
        self.items = self.ticket = self.receive = UNKNOWN
        self.calls = 0  # those that were metered
        self.item_ns = 0
        self.metered = Times()
        self.unmetered = 0
        self.hand_off = 0
        # What the samplers have seen, which tells when an exact trace is worth its cost.
        self.ticks = self.dispatch_ticks = self.sampled_blocked = 0
        self.files = Files()
        self.gil = SimpleNamespace(
            looks=0, held=0, pool_looks=0, pool_held=0, beside=0, trainer_cpu=0, trainer_wakeups=0
        )
        """The fields of `model.looks.Gil`."""
        self._by_stage: dict[int, int] = {}
        self._top_stage = 0
        self.sample_worth = 1.0
        """How many samples of an even split one sample here is worth: a share near 1 has little variance."""
        self._short = Times()
        self._written = (0,) * len(_KINDS)

    @property
    def wall(self) -> int:
        """All of the time in calls."""
        return self.metered.wall + self.unmetered

    @property
    def blocked(self) -> int:
        """The time that was spent neither on a core nor waiting for one."""
        wall, cpu, queued, _ = self.estimate()
        return wall - cpu - queued

    def add(self, times: Times, *, is_short: bool) -> None:
        """Count one metered call. Short ones are metered only now and then, and stand in for those in between."""
        self.metered = self.metered.plus(times)
        if is_short:
            self._short = self._short.plus(times)

    def count_ticks(self, stack: Stack, nanoseconds: int) -> None:
        """Take note of one CPU sample."""
        self.ticks += nanoseconds
        self.dispatch_ticks += nanoseconds * stack.dispatches
        self._by_stage[stack.stage] = total = self._by_stage.get(stack.stage, 0) + nanoseconds
        if total > self._top_stage:
            self._top_stage = total
            top = total / (self.ticks + _PRIOR_NS)
            self.sample_worth = min(1 / (4 * top * (1 - top)), _MAX_SAMPLE_WORTH) if top > 0.5 else 1

    def take_changes(self) -> list[tuple[int, int]]:
        """What each total has gained since the last call. A revised estimate can make that negative."""
        totals = (*self.estimate(), self.hand_off)
        written, self._written = self._written, totals
        return [(kind, new - old) for kind, new, old in zip(_KINDS, totals, written, strict=True) if new != old]

    def estimate(self) -> Times:
        """The totals, with the calls that were not metered taken to be like the short ones that were."""
        mix, unmetered = self._short if self._short.wall else Times(wall=1, cpu=1), self.unmetered
        return self.metered.plus(Times(*(unmetered * part // mix.wall for part in mix)))
