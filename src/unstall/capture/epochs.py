"""Time one pass of the training loop over a source. `Epoch.pull` runs for every batch: keep it short."""

from __future__ import annotations

import functools
import operator
import sys
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from unstall.capture import relay, session
from unstall.capture.backlog import Backlog
from unstall.capture.device import clock
from unstall.capture.feeds import Feed
from unstall.capture.graph import nodes
from unstall.capture.graph.nodes import Node, budget
from unstall.capture.sampler import kernel
from unstall.capture.sampler.account import Account
from unstall.capture.sampler.lanes import Lane
from unstall.capture.sampler.stacks import root
from unstall.runfile import layout
from unstall.runfile.codes import UNKNOWN, CallFlag, CallKind

_MAX_SAMPLES = 2**31 - 1
# The backlog is drained at each probe. Once it has grown this long, probes stop thinning out, to keep memory flat.
_FLOOD_VALUES, _FLOOD_DRAIN_NS = 100_000, 20_000_000


class Epoch:
    """One iterator over `feed`. `advance(iterator)` gets its next batch.

    It holds no reference to the iterator, whose release must still stop its workers at once.
    """

    def __init__(self, feed: Feed, advance: Callable[[Any], Any]) -> None:
        self.feed = feed
        self.advance = advance
        self.untimed: tuple[Callable[[Any], Any], Node, Node] | None = None
        """For a DataLoader, a quicker way while no node is timed: a plain `advance`, and the two nodes that count."""
        self._recorder = recorder = feed.recorder
        self._id = next(recorder.ids) & 0xFFFFFFFF
        self._local = recorder.lanes.local
        self._account = feed.account
        self._counter = feed.counter
        self._rows = recorder.writer.rows[layout.CALLS]
        self._backlog = Backlog(recorder.writer, feed.account, self._id)
        self._quick: list[int] | None = None  # the backlog's values, while batches are unremarkable
        self._floods = False
        self._trusts_items = feed.trusts_items
        self.is_open = False
        self._graph_nodes: int | None = None
        self._main_cpu: int | None = None
        self._node: Node | None = None
        self._clock: clock.Clock | None = None
        recorder.live_epochs[self._id] = self
        feed.begin_epoch()

    def as_node(self, name: str | None = None) -> Node:
        """Make the source a node of the graph, where no adapter describes what is in it."""
        feed = self.feed
        self._node = node = (nodes.anchor() or feed.tree.root).input(
            str(feed.key), name or feed.name, "", feed.location
        )
        self.advance_by(self.advance)
        return node

    def advance_by(self, advance: Callable[[Any], Any], node: Node | None = None) -> None:
        """Get the batches by this function from now on, as the work of `node` or else of the source's own."""
        node = self._node = node or self._node
        self.advance = advance if node is None else functools.partial(node.call, advance)

    @root
    def open(self, make_iterator: Callable[[Any], Any], source: object) -> Any:
        """Call `iter()`, which starts workers and is part of the wait."""
        lane = self._local.lane
        if self._node is not None:
            make_iterator = functools.partial(self._node.run, make_iterator)
        if lane.account is not None:
            return self._open_inside(lane.account, make_iterator, source)
        kind = CallKind.FAILED
        self._find_clock(lane)
        start = monotonic_ns()
        try:
            if self._clock is not None:
                self._clock.before(batch=False)
            lane.account = self._account
            lane.begin(self._account)
            iterator = make_iterator(source)
            kind = CallKind.OPENED
            return iterator
        finally:
            lane.account = None
            self._finish(lane, start, kind)

    @root
    def pull(self, iterator: object) -> Any:
        """Call `next()`."""
        lane = self._local.lane
        start = monotonic_ns()
        if lane.account is not None or ((due := start >= lane.due) and self._recorder.closed):
            return self._pull_inside(lane, iterator)
        try:
            if self._clock is not None:
                self._clock.before(batch=True)
            lane.account = account = self._account
            if due:
                self._begin(lane)
            if (untimed := self.untimed) is None or budget.calls > 0:
                batch = self.advance(iterator)
            else:
                advance, loader, collate = untimed
                batch = advance(iterator)
                loader.elements += 1
                collate.elements += 1
            end = monotonic_ns()
        except BaseException as error:
            lane.account = None
            self._finish(lane, start, CallKind.EXHAUSTED if isinstance(error, StopIteration) else CallKind.FAILED)
            raise
        lane.account = None
        if self._clock is not None:
            self._clock.after()
        samples = account.items
        if samples < 0 or not self._trusts_items:
            account.items = UNKNOWN
            samples = self._count(batch, samples, account)
        if end < lane.due and self._quick is not None:
            self._quick += (start, end, samples)
        else:
            self._write_batch(lane, start, end, samples, batch)
        if self._clock is not None:
            self._clock.before_step()
        return batch

    @root
    def read(self, function: Callable[[], Any]) -> Any:
        """Call a function by which the step reads the data of a lazy batch."""
        lane, start = self._local.lane, monotonic_ns()
        try:
            if self._clock is not None:
                self._clock.before(batch=False)
            lane.account = self._account
            if start >= lane.due:
                lane.begin(self._account)
            return function()
        finally:
            lane.account = None
            self._finish(lane, start, CallKind.READ)

    @root
    def resume(self, step: Callable[[Any], Any], value: object) -> Any:
        """Run an awaited source up to its next suspension. The wait for it is written apart, by `write_awaited`."""
        lane, account, start = self._local.lane, self._account, monotonic_ns()
        if lane.account is not None or self._recorder.closed:
            return step(value)
        try:
            lane.account = account
            if start >= lane.due:
                self._begin(lane)
            return step(value)
        finally:
            lane.account = None
            if (end := monotonic_ns()) >= lane.due and not self._recorder.closed:
                lane.end(account, start, end)
            else:
                account.unmetered += end - start

    def look_at_awaited(self, batch: object) -> tuple[int, int]:
        """The samples and the flags of a batch that an awaited source has just given."""
        lane, account = self._local.lane, self._account
        samples, lane.has_batch = self._count(batch, UNKNOWN, account), True
        self.feed.inspector.after_batch(lane, batch, samples)
        return samples, lane.flags | self._counter.flags | (self._observe(lane) or 0)

    def write_awaited(self, kind: int, samples: int, flags: int, start: int, end: int) -> None:
        """Write one call of an awaited source, with the time for which it held the loop up."""
        if not self._recorder.closed:
            self._rows += (start, end, self.feed.id, self._id, kind, flags, samples, UNKNOWN, UNKNOWN)
            self.is_open = kind == CallKind.BATCH

    @session.guarded
    def add_batch(self, batch: object, start: int, end: int) -> None:
        """Take in a batch that came before its source was known to be one."""
        self._write_batch(self._local.lane, start, end, self._count(batch, UNKNOWN, self._account), batch)

    def _write_batch(self, lane: Lane, start: int, end: int, samples: int, batch: object) -> None:
        account = self._account
        flags, lane.has_batch = lane.flags | self._counter.flags, True
        if self._backlog.values:
            self._floods |= len(self._backlog.values) > _FLOOD_VALUES
            self._backlog.drain()
            self._recorder.flush_if_full()
        probed = end >= lane.due
        if probed:
            account.items = samples
            lane.end(account, start, end)
            self.feed.inspector.after_batch(lane, None if account.has_workers else batch, samples)
            self._find_clock(lane)
            if self._floods:
                lane.due = min(lane.due, end + _FLOOD_DRAIN_NS)
        else:
            account.unmetered += end - start
            if not flags and account.ticket == UNKNOWN:
                self._recorder.backlogs.add(self._backlog)
                self._quick = self._backlog.values
        start_timing = None
        if probed:
            flags |= self._observe(lane) or 0
            if lane.is_main:
                if self.feed.freeing.is_costly:
                    lane.due = 0
                start_timing = self.feed.freeing.watch(self._write_freed)
            else:
                self._quick = None
            # The look allocates, and so can set off a collection that the program had due. That holds the loop up.
            end += self._recorder.collections.paused_since(end)
        self._rows += (
            start,
            end,
            account.source,
            self._id,
            CallKind.BATCH,
            flags,
            samples,
            account.ticket,
            account.receive,
        )
        account.items = UNKNOWN
        self.is_open = True
        if start_timing is not None:
            start_timing()

    def release(self) -> None:
        """Note that the program has let go of the iterator, as it does on `break`."""
        if self._recorder.closed:
            return
        now = monotonic_ns()
        row = self._row(now, now, CallKind.RELEASED, 0) if self.is_open else ()
        self.is_open = False
        if self._backlog not in self._recorder.backlogs:
            self._rows += row
        elif self._backlog.last_row is None:
            self._backlog.last_row = row

    __del__ = release

    def _open_inside(self, outer: Account, make_iterator: Callable[[Any], Any], source: object) -> Any:
        self.feed.feeds(outer)
        outer.inner_counts.clear()
        return make_iterator(source)

    def _pull_inside(self, lane: Lane, iterator: object) -> Any:
        """Within another source's call, only that one is timed; this one tells it what it can about the batch."""
        batch = self.advance(iterator)
        if (outer := lane.account) is not None and not self._recorder.closed:
            self.feed.feeds(outer)
            own = self._account
            items, own.items = own.items, UNKNOWN
            outer.ticket, outer.receive = own.ticket, own.receive
            if items >= 0:
                outer.inner_counts.append(items if self._trusts_items else self._count(batch, items, outer))
        return batch

    def _find_clock(self, lane: Lane) -> None:
        if self._clock is None and lane.is_main:
            self._clock = self.feed.clock = self.feed.clock or clock.create(self._recorder.writer, self.feed.id)

    def _begin(self, lane: Lane) -> None:
        if not lane.is_main:
            relay.follow(self.feed, lane)
        lane.begin(self._account)

    def _finish(self, lane: Lane, start: int, kind: int) -> None:
        end = monotonic_ns()
        self._account.items = UNKNOWN
        if self._recorder.closed:
            return
        if self._clock is not None:
            self._clock.after()
        if self._backlog.values:
            self._backlog.drain()
        if end >= lane.due or kind == CallKind.OPENED:
            lane.end(self._account, start, end)
        elif kind == CallKind.READ:
            self._account.unmetered += end - start
        if self.is_open or kind != CallKind.EXHAUSTED:
            self._rows += self._row(start, end, kind, lane.flags)
        self.is_open, self._quick = kind in (CallKind.OPENED, CallKind.READ), None

    def _row(self, start: int, end: int, kind: int, flags: int) -> tuple[int, ...]:
        return start, end, self.feed.id, self._id, kind, flags, UNKNOWN, UNKNOWN, UNKNOWN

    def _write_freed(self, start: int, end: int) -> None:
        self._rows += self._row(start, end, CallKind.FREED, 0)

    def _count(self, batch: object, items: int, account: Account) -> int:
        expected = account.inner_counts.popleft() if items < 0 and account.inner_counts else items
        if not self.feed.keeps_batches:
            expected = UNKNOWN
        if self.feed.count_fn is None:
            try:
                samples = self._counter.quick(batch)
                if samples == expected or (expected < 0 and 0 <= samples <= _MAX_SAMPLES):
                    return samples
            except (LookupError, AttributeError, TypeError):
                pass  # the first batch, or one of another structure
            except Exception as error:
                if session.from_signal_handler(error):
                    raise
        return self._count_slowly(batch, expected, collated=items >= 0)

    def _count_slowly(self, batch: object, expected: int, *, collated: bool) -> int:
        count_fn = self.feed.count_fn
        if count_fn is None:
            self._quick = None  # the count may turn out a guess, which takes a flag
        try:
            usual = self.feed.usual_samples
            found = count_fn(batch) if count_fn else self._counter.survey(batch, expected, usual, collated=collated)
            samples = operator.index(found)
        except Exception as error:
            # A `count_fn` is the user's code. A batch that cannot be counted is still timed.
            if session.from_signal_handler(error):
                raise
            if expected < 0 or count_fn:
                self._recorder.note(f"Counting the samples of a batch raised {type(error).__name__}.")
            return UNKNOWN if count_fn else expected
        return samples if 0 <= samples <= _MAX_SAMPLES else UNKNOWN

    @session.guarded
    def _observe(self, lane: Lane) -> int:
        """What the consumer did since the last look: the evidence for whether it trains."""
        flags = CallFlag.PROBED
        if (autograd := autograd_state()) is not None:
            enabled, nodes = autograd
            flags |= 0 if enabled else CallFlag.NO_GRAD
            flags |= CallFlag.GRAPH if self._graph_nodes not in (None, nodes) else 0
            self._graph_nodes = nodes
        if not lane.is_main:
            main_cpu = kernel.cpu_ns(threading.main_thread().native_id)
            flags |= CallFlag.MAIN_RAN if main_cpu is None or self._main_cpu not in (None, main_cpu) else 0
            self._main_cpu = main_cpu
        return flags


def autograd_state() -> tuple[bool, int] | None:
    """Whether torch records gradients on this thread, and how many graph nodes the thread has made."""
    core = sys.modules.get("torch._C")
    count_nodes = getattr(getattr(core, "_autograd", None), "_get_sequence_nr", None)
    return (core.is_grad_enabled(), count_nodes()) if core is not None and count_nodes else None
