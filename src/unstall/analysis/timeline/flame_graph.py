"""Merge the sampled stacks that made a loader's batches into a flame graph."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from unstall.analysis.batches.grouping import LoaderRecording
from unstall.analysis.stages.attribution import StackWeights, attribute_time
from unstall.analysis.stages.naming import FunctionKey, Stack, function_key
from unstall.analysis.stages.totals import UNSAMPLED

# A function with a smaller share of the time would be narrower than a pixel.
_MIN_SHARE = 0.0005
_MAX_NAME_CHARACTERS = 120


@dataclass(frozen=True, kw_only=True)
class FlameGraph:
    """A tree of functions, as columns with one entry for each node in depth-first order. The first is the root."""

    title: str
    depths: list[int]
    names: list[str]
    files: list[str]
    is_user_code: list[bool]
    seconds: list[float]
    blocked_seconds: list[float]


@dataclass(eq=False)
class _Node:
    """One function at one place in the tree. Its times include those of its children."""

    name: str
    file: str = ""
    is_user_code: bool = False
    total_ns: float = 0
    blocked_ns: float = 0
    children: dict[FunctionKey, _Node] = field(default_factory=dict)


def build_flame_graph(loader: LoaderRecording, title: str, max_nodes: int) -> FlameGraph | None:
    """Build the flame graph of a loader's workers, or else of the loop's calls. Without stacks, return None."""
    root = _build_tree(loader)
    if not root.children or root.total_ns <= 0:
        return None
    depths, nodes = zip(*_walk(root, _widest_nodes(root, max_nodes)), strict=True)
    return FlameGraph(
        title=title,
        depths=list(depths),
        names=[node.name[:_MAX_NAME_CHARACTERS] for node in nodes],
        files=[node.file[-_MAX_NAME_CHARACTERS:] for node in nodes],
        is_user_code=[node.is_user_code and not loader.source.is_emulated for node in nodes],
        seconds=[round(node.total_ns / 1e9, 9) for node in nodes],
        blocked_seconds=[round(node.blocked_ns / 1e9, 6) for node in nodes],
    )


def _build_tree(loader: LoaderRecording) -> _Node:
    weights = StackWeights()
    for worker in loader.workers:
        weights.add(worker)
    if not loader.workers and not loader.source.num_workers:
        for consumer in loader.consumers:
            weights.add(consumer.stream, consumer.sources)
    times = attribute_time(weights, awaits_workers=False)
    root = _Node("all workers" if loader.workers else "the loop's calls to the loader")
    for time_by_stack, is_blocked in ((times.cpu, False), (times.queued, False), (times.blocked, True)):
        for stack, nanoseconds in time_by_stack.items():
            for node in _nodes_along(root, stack):
                node.total_ns += nanoseconds
                if is_blocked:
                    node.blocked_ns += nanoseconds
    if root.children and (unsampled_ns := times.unsampled_cpu + times.unsampled_blocked):
        root.children["", UNSAMPLED] = _Node(UNSAMPLED, total_ns=unsampled_ns, blocked_ns=times.unsampled_blocked)
        root.total_ns += unsampled_ns
        root.blocked_ns += times.unsampled_blocked
    return root


def _nodes_along(root: _Node, stack: Stack) -> Iterator[_Node]:
    """Yield the root and the node of each function in a stack, and create the nodes that are missing."""
    node, previous_key = root, None
    yield node
    for frame in stack:
        key = function_key(frame)
        if key == previous_key:  # A comprehension, or a function that calls itself, shares its caller's node.
            continue
        if key not in node.children:
            _, function = key
            name = function.rpartition("<locals>.")[2]
            node.children[key] = _Node(name, frame.short_file, frame.origin in ("user", "label"))
        node, previous_key = node.children[key], key
        yield node


def _widest_nodes(root: _Node, max_nodes: int) -> set[_Node]:
    """Select the nodes with the most time, each together with its ancestors."""
    selected: set[_Node] = set()
    frontier = [(-root.total_ns, id(root), root)]
    while frontier and len(selected) < max_nodes:
        *_, node = heapq.heappop(frontier)
        selected.add(node)
        for child in node.children.values():
            if child.total_ns >= _MIN_SHARE * root.total_ns:
                heapq.heappush(frontier, (-child.total_ns, id(child), child))
    return selected


def _walk(root: _Node, selected: set[_Node]) -> Iterator[tuple[int, _Node]]:
    """Yield the selected nodes with their depths, depth first, and the widest of each node's children first."""
    pending = [(0, root)]
    while pending:
        depth, node = pending.pop()
        yield depth, node
        children = sorted(node.children.values(), key=lambda child: child.total_ns)
        pending += [(depth + 1, child) for child in children if child in selected]
