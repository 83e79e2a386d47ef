"""Build a loader's graph: merge its nodes over threads and processes, and share the consumer's wait among them.

A *chain* is the nodes that run one after another on a thread. The consumer waits for all of its own chain. A node that
takes elements from other chains passes the time that it was blocked on to the slowest of them.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches.grouping import LoaderRecording
from unstall.analysis.result import Node
from unstall.runfile.events import Operation
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_NodePath = tuple[str, ...]


@dataclass(eq=False)
class _MergedNode:
    """One node over all its threads and processes. Times are nanoseconds, with the untimed elements estimated."""

    operation: Operation
    inputs: list[_MergedNode] = field(default_factory=list)
    threads: int | None = None
    processes: int | None = None
    elements: float = 0
    timed_elements: int = 0
    covered_elements: float = 0
    """The elements of the processes that timed at least one."""
    element_ns: float = 0
    """The time that the covered elements took."""
    setup_ns: int = 0
    """The time that is no element's, such as for opening the pipeline. It does not grow with their number."""
    busy_ns: float = 0
    waiting_ns: float = 0
    min_ns: int | None = None
    max_ns: int = 0
    sized_elements: int = 0
    sized_bytes: int = 0

    @property
    def total_ns(self) -> float:
        """Return all its own time. A process that timed no element is taken to be like the others."""
        return self.setup_ns + (self.element_ns * self.elements / self.covered_elements if self.covered_elements else 0)

    @property
    def blocked_ns(self) -> float:
        """Return the time that it was blocked on other chains.

        The wait for the first element is left out if processes start in it. Threads start at once, so there it counts.
        """
        if self.starts_processes:
            return self.waiting_ns
        return max(self.waiting_ns, self.total_ns - self.setup_ns - self.busy_ns)

    @property
    def chain_ns(self) -> float:
        """Return the time that it takes up in its chain."""
        return self.busy_ns + self.blocked_ns if self.operation.waits else self.total_ns

    @property
    def concurrency(self) -> int:
        """Return how many threads run it at once, over all processes."""
        return (self.threads or 1) * (self.processes or 1)

    @property
    def starts_processes(self) -> bool:
        """Return whether some node that feeds it runs in worker processes."""
        return any(node.operation.processes or node.starts_processes for node in self.inputs)

    @property
    def starts_chain(self) -> bool:
        """Return whether it runs on other threads or processes than its consumer."""
        return bool(self.operation.threads or self.operation.processes)


def build_graph(recording: LoaderRecording) -> tuple[Node, ...]:
    """Return the nodes of the loader's graph, each after its inputs. There are none if its library has no graph."""
    merged: dict[_NodePath, _MergedNode] = {}
    prefixes: dict[tuple[str | None, int | None], _NodePath] = {}
    for consumer in recording.consumers:
        stream, source_ids = consumer.stream, consumer.sources | consumer.inner_sources
        operations = [operation for operation in stream.operations.values() if operation.source in source_ids]
        # A loader that was opened before its wrapper has a tree of its own, which goes under the wrapper's node.
        top = next((operation.path for operation in operations if operation.source in consumer.sources), ())
        inner_ids = {operation.source for operation in operations} - consumer.sources
        prefixes.update({(stream.name, source_id): top for source_id in inner_ids})
        placed = [_moved_under(top if operation.source in inner_ids else (), operation) for operation in operations]
        _merge_stream(merged, stream, placed)
    for worker in recording.workers:
        operations = list(worker.operations.values())
        has_whole_paths = any(operation.path[:-1] in merged for operation in operations)
        prefix = () if has_whole_paths else prefixes.get((worker.process.consumer, worker.process.source), ())
        _merge_stream(merged, worker, [_moved_under(prefix, operation) for operation in operations])
    roots = _link_nodes(merged)
    shares: dict[_MergedNode, float] = defaultdict(float)
    _share_wait(1, [node for root in roots for node in _chain_from(root)], shares)
    nodes: list[Node] = []
    for root in roots:
        _append_tree(root, shares, nodes)
    return tuple(nodes)


def _moved_under(prefix: _NodePath, operation: Operation) -> Operation:
    return replace(operation, path=prefix + operation.path)


def _merge_stream(merged: dict[_NodePath, _MergedNode], stream: Stream, operations: list[Operation]) -> None:
    """Add what one process measured of its operations to the merged nodes."""
    flow = stream.flow[np.argsort(stream.flow["node"], kind="stable")]
    scales: dict[_NodePath, float] = {}
    for operation in sorted(operations, key=lambda operation: len(operation.path)):
        node = merged.setdefault(operation.path, _MergedNode(operation))
        known = {name: value for name, value in vars(node.operation).items() if value}
        node.operation = replace(operation, **known)
        rows = flow[slice(*np.searchsorted(flow["node"], [operation.id, operation.id + 1]))]
        timed = _column_sum(rows, "timed")
        if operation.counted:
            elements: float = max(_column_sum(rows, "elements"), timed)
        else:  # It is seen only while its consumer is timed, so as many of its elements went unseen.
            elements = timed * scales.get(operation.path[:-1], 1)
        scales[operation.path] = elements / timed if timed else 1
        _add_rows(node, rows, elements, timed)


def _add_rows(node: _MergedNode, rows: RowArray, elements: float, timed: int) -> None:
    """Add one process's rows to a node, with the times scaled from the timed elements to all."""
    scale = elements / timed if timed else 1
    longest_ns = int(rows["most"].max(initial=0))
    setup_ns = _column_sum(rows[rows["timed"] == 0], "nanoseconds")
    timed_ns = max(_column_sum(rows, "nanoseconds") - setup_ns, 0)
    # The longest is often the first, which opens files or fills a buffer, and says nothing about the others.
    usual_ns = (timed_ns - min(longest_ns, timed_ns)) / (timed - 1) if timed > 1 else timed_ns
    node.elements += elements
    node.timed_elements += timed
    node.covered_elements += elements if timed else 0
    node.element_ns += timed_ns + (elements - timed) * usual_ns
    node.setup_ns += setup_ns
    node.busy_ns += _column_sum(rows, "busy") * scale
    node.waiting_ns += _column_sum(rows, "waiting") * scale
    node.sized_elements += _column_sum(rows, "sized")
    node.sized_bytes += _column_sum(rows, "bytes")
    node.max_ns = max(node.max_ns, longest_ns)
    if longest_ns:
        # An element that ends during a flush may have its extremes in one row and its count in the next.
        shortest_ns = int(rows["least"][rows["most"] > 0].min())
        node.min_ns = shortest_ns if node.min_ns is None else min(node.min_ns, shortest_ns)


def _column_sum(rows: RowArray, column: str) -> int:
    return max(int(rows[column].sum()), 0)


def _link_nodes(merged: dict[_NodePath, _MergedNode]) -> list[_MergedNode]:
    """Give each node its inputs, threads and processes, and return the nodes that feed the loop itself."""
    roots: list[_MergedNode] = []
    for path in sorted(merged, key=len):
        node, operation = merged[path], merged[path].operation
        node.threads, node.processes = operation.threads or None, operation.processes or None
        if (consumer := merged.get(path[:-1]) if path else None) is None:
            roots.append(node)
            continue
        consumer.inputs.append(node)
        # The source of a parallel map is read by a thread of the trainer, and not by the map's processes.
        is_read_in_trainer = operation.threads and not consumer.operation.waits
        if not operation.processes:
            node.threads = node.threads or consumer.threads
            node.processes = None if is_read_in_trainer else consumer.processes
    return roots


def _share_wait(share: float, chain: list[_MergedNode], shares: dict[_MergedNode, float]) -> None:
    """Divide a share of the consumer's wait among a chain's nodes, and among the chains that those wait for."""
    if not (whole := _chain_ns(chain)):
        return
    for node in chain:
        shares[node] += share * node.chain_ns / whole
        if node.operation.waits and (awaited := _awaited_chains(node)):
            slowest = max(awaited, key=lambda other: _chain_ns(other) / other[0].concurrency)
            # No chain holds things up for longer than it works. The rest is the node's own, as for starting workers.
            awaited_ns = _chain_ns([member for other in awaited for member in other])
            passed_on = share * min(node.blocked_ns, awaited_ns) / whole
            shares[node] -= passed_on
            _share_wait(passed_on, slowest, shares)


def _chain_ns(chain: list[_MergedNode]) -> float:
    return sum(node.chain_ns for node in chain)


def _chain_from(head: _MergedNode) -> list[_MergedNode]:
    """Return a node and all that feed it on the same thread."""
    chain = [head]
    for member in chain:
        chain += [node for node in member.inputs if not node.starts_chain]
    return chain


def _awaited_chains(waiter: _MergedNode) -> list[list[_MergedNode]]:
    """Return the chains that a node waits for: the nearest, and those that feed them with no waiting node between."""
    chains = [_chain_from(node) for node in waiter.inputs if node.starts_chain]
    for chain in chains:
        feeders = [node for member in chain if not member.operation.waits for node in member.inputs]
        chains += [_chain_from(node) for node in feeders if node.starts_chain]
    return chains


def _append_tree(
    node: _MergedNode, shares: dict[_MergedNode, float], nodes: list[Node], preceding_ids: tuple[int, ...] = ()
) -> int:
    """Append a node, with its inputs before it and the transforms that follow it after. Return the id of the last."""
    input_ids = [_append_tree(feeder, shares, nodes) for feeder in node.inputs if not feeder.operation.follows]
    operation, is_measured = node.operation, bool(node.timed_elements or node.total_ns)
    total_seconds = node.total_ns / 1e9 if is_measured else None
    nodes.append(
        Node(
            id=len(nodes) + 1,
            name=operation.name,
            parameters=operation.parameters,
            location=operation.location,
            inputs=(*preceding_ids, *input_ids),
            structure=operation.structure,
            threads=node.threads,
            processes=node.processes,
            share=shares.get(node, 0) if is_measured and shares else None,
            total_seconds=total_seconds,
            normalised_seconds=None if total_seconds is None else total_seconds / node.concurrency,
            min_seconds=None if node.min_ns is None else node.min_ns / 1e9,
            max_seconds=node.max_ns / 1e9 if node.timed_elements else None,
            mean_seconds=node.element_ns / node.covered_elements / 1e9 if node.timed_elements else None,
            elements=round(node.elements) if is_measured or node.elements else None,
            bytes=round(node.sized_bytes / node.sized_elements * node.elements) if node.sized_elements else None,
            estimated=round(node.elements) > node.timed_elements,
        )
    )
    last_id = len(nodes)
    for follower in node.inputs:
        if follower.operation.follows:
            last_id = _append_tree(follower, shares, nodes, (last_id,))
    return last_id
