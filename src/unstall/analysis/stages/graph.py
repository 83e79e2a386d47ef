"""A loader's graph: its nodes merged over threads and processes, from the sources to the consumer."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from unstall.analysis.batches.grouping import LoaderRecording
from unstall.analysis.result import Node
from unstall.runfile.events import Operation
from unstall.runfile.run import Stream

Path = tuple[str, ...]
_SUMS = ("elements", "timed", "nanoseconds", "busy", "waiting", "sized", "bytes")


@dataclass(eq=False)
class Merged:
    """One node over all its processes. The times are nanoseconds, with the untimed elements estimated."""

    operation: Operation
    inputs: list[Merged] = field(default_factory=list)
    threads: int | None = None
    processes: int | None = None
    elements: float = 0
    timed: int = 0
    measured: float = 0
    """The elements of the processes that timed some."""
    producing: float = 0
    aside: int = 0
    """The time that is no element's, such as for opening the pipeline. It does not grow with their number."""
    busy: float = 0
    waiting: float = 0
    least: int | None = None
    most: int = 0
    sized: int = 0
    bytes: int = 0

    @property
    def total(self) -> float:
        """All its own time. A process that timed no element is taken to be like the others."""
        return self.aside + (self.producing * self.elements / self.measured if self.measured else 0)

    @property
    def concurrency(self) -> int:
        """How many run it at once."""
        return (self.threads or 1) * (self.processes or 1)


def build_graph(group: LoaderRecording) -> tuple[Node, ...]:
    """Each node comes after its inputs."""
    merged: dict[Path, Merged] = {}
    prefixes: dict[tuple[str | None, int | None], Path] = {}
    for part in group.consumers:
        # A loader that was opened before its wrapper has a tree of its own, which goes under the wrapper's node.
        top = next((one.path for one in part.stream.operations.values() if one.source in part.sources), ())
        own = [one for one in part.stream.operations.values() if one.source in part.sources | part.inner_sources]
        inner = {one.source: top for one in own if one.source not in part.sources}
        prefixes.update({(part.stream.name, source): path for source, path in inner.items()})
        _add(merged, part.stream, [replace(one, path=inner.get(one.source, ()) + one.path) for one in own])
    for worker in group.workers:
        prefix = prefixes.get((worker.process.consumer, worker.process.source), ())
        prefix = () if any(one.path[:-1] in merged for one in worker.operations.values()) else prefix
        _add(merged, worker, [replace(one, path=prefix + one.path) for one in worker.operations.values()])
    tops = _link(merged)
    nodes: list[Node] = []
    shares = wait_shares(tops)
    for top_node in tops:
        _list(top_node, shares, nodes)
    return tuple(nodes)


def _add(merged: dict[Path, Merged], stream: Stream, operations: list[Operation]) -> None:
    order = np.argsort(stream.flow["node"], kind="stable")
    flow = stream.flow[order]
    scales: dict[Path, float] = {}
    for operation in sorted(operations, key=lambda one: len(one.path)):
        node = merged.setdefault(operation.path, Merged(operation))
        known = {name: value for name, value in vars(node.operation).items() if value}
        node.operation = replace(operation, **known)
        rows = flow[slice(*np.searchsorted(flow["node"], [operation.id, operation.id + 1]))]
        elements, timed, nanoseconds, busy, waiting, sized, size = (max(int(rows[name].sum()), 0) for name in _SUMS)
        count = max(elements, timed) if operation.counted else timed * scales.get(operation.path[:-1], 1)
        scales[operation.path] = scale = count / timed if timed else 1
        most, aside = int(rows["most"].max(initial=0)), max(int(rows["nanoseconds"][rows["timed"] == 0].sum()), 0)
        nanoseconds = max(nanoseconds - aside, 0)
        # The longest is often the first, which opens files or fills a buffer, and says nothing about the others.
        usual = (nanoseconds - min(most, nanoseconds)) / (timed - 1) if timed > 1 else nanoseconds
        node.producing += nanoseconds + (count - timed) * usual
        node.aside, node.measured = node.aside + aside, node.measured + count * bool(timed)
        node.busy, node.waiting = node.busy + busy * scale, node.waiting + waiting * scale
        node.elements, node.timed = node.elements + count, node.timed + timed
        node.sized, node.bytes, node.most = node.sized + sized, node.bytes + size, max(node.most, most)
        if most:
            # An element that ends during a flush may have its extremes in one row and its count in the next.
            least = int(rows["least"][rows["most"] > 0].min())
            node.least = least if node.least is None else min(node.least, least)


def _link(merged: dict[Path, Merged]) -> list[Merged]:
    tops: list[Merged] = []
    for path, node in sorted(merged.items(), key=lambda item: len(item[0])):
        consumer = merged.get(path[:-1]) if path else None
        own = node.operation
        # The source of a parallel map is read by a thread of the trainer, and not by the map's processes.
        beside = consumer is None or (own.threads and not consumer.operation.waits)
        node.processes = own.processes or (None if consumer is None or beside else consumer.processes)
        node.threads = own.threads or (consumer.threads if consumer and not own.processes else None)
        (consumer.inputs if consumer else tops).append(node)
    return tops


def _list(node: Merged, shares: dict[Merged, float], nodes: list[Node], fed: tuple[int, ...] = ()) -> int:
    """Append the node, with its inputs before it and its followers after. Returns the id of the last."""
    inputs = [_list(one, shares, nodes) for one in node.inputs if not one.operation.follows]
    own, seen = node.operation, bool(node.timed or node.total)
    total = node.total / 1e9 if seen else None
    nodes.append(
        Node(
            id=len(nodes) + 1,
            name=own.name,
            parameters=own.parameters,
            location=own.location,
            inputs=(*fed, *inputs),
            structure=own.structure,
            threads=node.threads,
            processes=node.processes,
            share=shares.get(node, 0) if seen and shares else None,
            total_seconds=total,
            normalised_seconds=None if total is None else total / node.concurrency,
            min_seconds=None if node.least is None else node.least / 1e9,
            max_seconds=node.most / 1e9 if node.timed else None,
            mean_seconds=node.producing / node.measured / 1e9 if node.timed else None,
            elements=round(node.elements) if seen or node.elements else None,
            bytes=round(node.bytes / node.sized * node.elements) if node.sized else None,
            estimated=round(node.elements) > node.timed,
        )
    )
    last = len(nodes)
    for follower in (one for one in node.inputs if one.operation.follows):
        last = _list(follower, shares, nodes, (last,))
    return last


def wait_shares(tops: list[Merged]) -> dict[Merged, float]:
    """They sum to 1; there are none if nothing was timed."""
    found: dict[Merged, float] = defaultdict(float)
    _spread(1, [node for top in tops for node in _lane(top)], found)
    return dict(found)


def _spread(share: float, lane: list[Merged], found: dict[Merged, float]) -> None:
    whole = sum(map(_weight, lane))
    for node in lane if whole else ():
        found[node] += share * _weight(node) / whole
        if node.operation.waits and (rivals := _lanes_behind(node)):
            slowest = max(rivals, key=lambda rival: sum(map(_weight, rival)) / rival[0].concurrency)
            # No lane holds things up for longer than it works. The rest is the node's own, as for starting workers.
            passed = share * min(_blocked(node), sum(_weight(one) for rival in rivals for one in rival)) / whole
            found[node] -= passed
            _spread(passed, slowest, found)


def _weight(node: Merged) -> float:
    return node.busy + _blocked(node) if node.operation.waits else node.total


def _blocked(node: Merged) -> float:
    """The wait for the first element is left out if processes start in it. Threads start at once, and so it is work."""
    return node.waiting if _starts_processes(node) else max(node.waiting, node.total - node.aside - node.busy)


def _starts_processes(node: Merged) -> bool:
    return any(one.operation.processes or _starts_processes(one) for one in node.inputs)


def _is_apart(node: Merged) -> bool:
    return bool(node.operation.threads or node.operation.processes)


def _lane(first: Merged) -> list[Merged]:
    lane = [first]
    for node in lane:
        lane += [one for one in node.inputs if not _is_apart(one)]
    return lane


def _lanes_behind(node: Merged) -> list[list[Merged]]:
    """Those that it waits for: the nearest, and those that feed them without a node of their own that waits."""
    lanes = [_lane(one) for one in node.inputs if _is_apart(one)]
    for lane in lanes:
        lanes += [
            _lane(one) for member in lane if not member.operation.waits for one in member.inputs if _is_apart(one)
        ]
    return lanes
