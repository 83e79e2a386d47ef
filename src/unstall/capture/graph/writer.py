"""Keep the graphs of one process, refill the budget for timing their nodes, and write them to the stream."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns
from typing import NamedTuple

from unstall.capture.budget import TimeBudget
from unstall.capture.graph import nodes
from unstall.capture.graph.nodes import Graph, Node
from unstall.runfile import layout
from unstall.runfile.writer import StreamWriter

# Timing a call costs a microsecond, or ten after work that has emptied the caches. Where the first rate cannot pay for
# all calls, a sample at the second does as well, and an ever smaller one as the run goes on.
_CALLS_PER_SECOND, _SAMPLED_CALLS_PER_SECOND = 2500, 800
_HALVED_AFTER_SECONDS, _MAX_SLOWDOWN = 10, 8
# A process starts with this many calls to time. A benchmark's trial and a late, often short-lived worker get fewer.
_INITIAL_CALLS, _REDUCED_INITIAL_CALLS = 10_000, 500
# The gap between two writes is a part of the process's age, or many workers would write gigabytes in a day.
_AGE_PER_GAP, _MAX_GAP_NS = 20, 5_000_000_000


class _Counters(NamedTuple):
    """A node's totals, or what they have gained since they were last written."""

    elements: int = 0
    timed_elements: int = 0
    element_ns: int = 0
    overhead_ns: int = 0
    busy_ns: int = 0
    blocked_ns: int = 0
    sized_elements: int = 0
    sized_bytes: int = 0


class _WrittenNode(NamedTuple):
    id: int
    description: dict[str, object]
    totals: _Counters


class GraphWriter:
    """Owns the graphs of one process. `age_seconds` is how long the run had lasted when the process began."""

    def __init__(
        self, writer: StreamWriter, note: Callable[[str], None], age_seconds: float, *, in_trial: bool
    ) -> None:
        self._writer, self._note = writer, note
        self._graphs: dict[object, Graph] = {}
        self._written: dict[Node, _WrittenNode] = {}
        self._started_ns = self._refilled_ns = self._write_due_ns = monotonic_ns()
        self._total_elements = 0
        self._time_budget = TimeBudget(
            age_seconds=age_seconds, halved_after_seconds=_HALVED_AFTER_SECONDS, max_slowdown=_MAX_SLOWDOWN
        )
        is_late = age_seconds > _HALVED_AFTER_SECONDS
        self._max_calls = nodes.budget.calls = _REDUCED_INITIAL_CALLS if in_trial or is_late else _INITIAL_CALLS

    def graph_for(self, key: object, source: int | None, root_path: tuple[str, ...] = ()) -> Graph:
        """Return the graph of the loader with this key. A loader that is built anew keeps that of its first source."""
        graph = self._graphs.setdefault(key, Graph(root_path))
        if graph.source is None:
            graph.source = source
        return graph

    def write(self, *, last: bool) -> None:
        """Refill the budget, and write what has changed if that is due. Call this before each flush."""
        now = monotonic_ns()
        if last:
            nodes.budget.calls = 0
        else:
            self._refill_budget(now)
        graphs = [graph for graph in list(self._graphs.values()) if graph.source is not None]
        total_elements = sum(node.elements for graph in graphs for node in graph.nodes)
        is_idle, self._total_elements = total_elements == self._total_elements, total_elements
        if not (last or is_idle or now >= self._write_due_ns):
            return
        self._write_due_ns = now + min((now - self._started_ns) // _AGE_PER_GAP, _MAX_GAP_NS)
        for graph in graphs:
            if graph.is_cut:
                self._note(f"A graph was cut at {nodes.MAX_NODES} nodes or a depth of {nodes.MAX_DEPTH}.")
            for node in graph.nodes[:]:
                self._write_node(node, now)

    def _refill_budget(self, now: int) -> None:
        rate = _CALLS_PER_SECOND if nodes.budget.calls > 0 else _SAMPLED_CALLS_PER_SECOND
        earned = int((now - self._refilled_ns) / 1e9 * rate / self._time_budget.slowdown(now))
        self._refilled_ns = now
        nodes.budget.calls = min(nodes.budget.calls + earned, max(self._max_calls, earned))

    def _write_node(self, node: Node, now: int) -> None:
        totals = _read_counters(node)
        written = self._written.get(node) or _WrittenNode(len(self._written) + 1, {}, _Counters())
        if written.description and totals == written.totals:
            return
        description = _describe_node(node)
        if description != written.description:
            self._writer.event("operation", id=written.id, source=node.graph.source, path=node.path, **description)
        if totals != written.totals:
            gains = _Counters(*(total - before for total, before in zip(totals, written.totals, strict=True)))
            self._write_row(now, written.id, gains, *node.take_extremes())
            if gains.overhead_ns:  # a row without timed elements keeps this time out of their mean
                self._write_row(now, written.id, _Counters(element_ns=gains.overhead_ns), 0, 0)
        self._written[node] = _WrittenNode(written.id, description, totals)

    def _write_row(self, now: int, node_id: int, gains: _Counters, min_ns: int, max_ns: int) -> None:
        counts = (gains.elements, gains.timed_elements)
        times = (gains.element_ns, min_ns, max_ns, gains.busy_ns, gains.blocked_ns)
        self._writer.add(layout.FLOW, now, node_id, *counts, *times, gains.sized_elements, gains.sized_bytes)


def _read_counters(node: Node) -> _Counters:
    return _Counters(
        elements=node.elements,
        timed_elements=node.timed_elements,
        element_ns=node.element_ns,
        overhead_ns=node.overhead_ns,
        busy_ns=node.busy_ns,
        blocked_ns=node.blocked_ns,
        sized_elements=node.structure.sized_elements,
        sized_bytes=node.structure.sized_bytes,
    )


def _describe_node(node: Node) -> dict[str, object]:
    """Return the fields of the node's `operation` event."""
    threads, processes = node.concurrency
    return {
        "name": node.name,
        "parameters": node.parameters,
        "location": node.location,
        "structure": node.declared_structure or node.structure.text,
        # The user's own setting may be True, or one of NumPy's integers.
        "threads": int(threads) if threads else None,
        "processes": int(processes) if processes else None,
        "waits": bool(node.waits_for),
        "counted": node.counted,
        "follows": node.follows,
    }
