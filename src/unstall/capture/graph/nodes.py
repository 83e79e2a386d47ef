"""The nodes of a pipeline's graph, with their clocks and counters. `Node.call` runs for every element: keep it short.

A node's *consumer* is the node that reads from it, and its *inputs* are the nodes that it reads from.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic_ns, thread_time_ns
from typing import Any, NamedTuple

from unstall.capture import session
from unstall.capture.graph.structure import ElementStructure
from unstall.capture.session import try_inspect
from unstall.capture.weak_id_map import WeakIdMap

# A larger or deeper graph could not be read, and would cost memory in every worker.
MAX_NODES, MAX_DEPTH = 512, 64
# If a node has more inputs than this, those of one kind are drawn as one.
MAX_SEPARATE_INPUTS = 8
# An object that is bound under more consumers than this starts afresh, so that rebuilt pipelines do not pile up.
_MAX_CONSUMERS = 16
# Examining an element's structure costs as much as timing this many calls.
_EXAMINING_COST_CALLS = 10
# The first few elements are all examined. The gap, in elements, then grows from the least to the most.
_FIRST_EXAMINED, _MIN_EXAMINING_GAP, _MAX_EXAMINING_GAP = 4, 32, 512
_UNTIMED = -1
_NO_TIME_YET = 2**62


class Concurrency(NamedTuple):
    """How many threads or processes a node and its inputs run in, if not on the thread of its consumer."""

    threads: int | None = None
    processes: int | None = None


SAME_THREAD = Concurrency()


class _ThreadState:
    """The node that a thread is in, and the time that this has spent in other nodes so far, or `_UNTIMED`."""

    __slots__ = ("inner_ns", "node")

    def __init__(self) -> None:
        self.node: Node | None = None
        self.inner_ns = _UNTIMED


class _ThreadLocal(threading.local):
    """Holds the state in one object, because each read of a thread-local attribute is slow."""

    def __init__(self) -> None:
        self.state = _ThreadState()


class _CallBudget:
    calls = 0
    """How many more calls may be timed. The calls inside a timed one are timed whatever is left."""


local = _ThreadLocal()
budget = _CallBudget()
os.register_at_fork(after_in_child=lambda: setattr(local, "state", _ThreadState()))


class Graph:
    """The nodes of one loader in one process. They are written once the graph has its `source`."""

    def __init__(self, root_path: tuple[str, ...] = ()) -> None:
        self.source: int | None = None
        self.nodes: list[Node] = []
        self.is_cut = False
        self.root = Node(self, root_path, "", "", None)
        """The node that stands for whatever reads the loader. It is not among `nodes`."""


class Node:
    """One operation of a pipeline. Its description has the meaning that `runfile` gives the fields of `Operation`."""

    def __init__(self, graph: Graph, path: tuple[str, ...], name: str, parameters: str, location: str | None) -> None:
        self.graph, self.path = graph, path
        self.name, self.parameters, self.location = name, parameters, location
        self.inputs: dict[str, Node] = {}
        self.concurrency = SAME_THREAD
        self.waits_for = 0
        """The number of threads or processes that it takes elements from. So many first elements wait for a start."""
        self.counted, self.follows = True, False
        self.structure = ElementStructure()
        self.declared_structure: str | None = None
        """The structure as the library declares it, for a node whose elements cannot be seen."""
        self.unwrap: Callable[[Any], Any] | None = None
        """A function that takes an element's data out of the library's envelope."""
        self.first_follower: Node | None = None
        """The transform that it hands its data to, if any. That data is then examined, and not what it returns."""
        self.elements = self.timed_elements = 0
        self.element_ns = 0
        """Its own time for the timed elements, without that of its inputs."""
        self.overhead_ns = 0
        """Its own time that belongs to no element, such as for opening the pipeline or shutting it down."""
        self.busy_ns = self.blocked_ns = 0
        """The parts of its own time on and off the CPU. They are measured only if it waits for others."""
        self._min_ns, self._max_ns = _NO_TIME_YET, 0
        self._rejected_ns = self._examined = self._until_examined = 0

    def add_input(
        self,
        slot: str,
        name: str,
        parameters: str = "",
        location: str | None = None,
        concurrency: Concurrency = SAME_THREAD,
        *,
        waits_for: int = 0,
        counted: bool = True,
        follows: bool = False,
    ) -> Node:
        """Return the input at `slot`, and create it if there is none yet. A slot must be alike in all processes.

        If the graph has reached its limits, this returns the node itself, which then gets the input's time too.
        """
        if (existing := self.inputs.get(slot)) is not None:
            return existing
        if len(self.graph.nodes) >= MAX_NODES or len(self.path) >= MAX_DEPTH:
            self.graph.is_cut = True
            return self
        node = Node(self.graph, (*self.path, slot), name, parameters, location)
        node.concurrency, node.waits_for, node.counted, node.follows = concurrency, waits_for, counted, follows
        if self.inputs.setdefault(slot, node) is node:  # another thread may have been quicker
            self.graph.nodes.append(node)
        return self.inputs[slot]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that produces one element. Libraries return None for one that was filtered out."""
        state = local.state
        outer = state.node
        if outer is self:
            return function(*arguments)
        if state.inner_ns >= 0 or budget.calls > 0:
            return self._time_call(state, function, arguments, _one_element)
        state.node = self
        try:
            element = function(*arguments)
        finally:
            state.node = outer
        if element is not None:
            self.elements += 1
        return element

    def call_many(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that produces a list of elements."""
        state = local.state
        outer = state.node
        if outer is self:
            return function(*arguments)
        if state.inner_ns >= 0 or budget.calls > 0:
            return self._time_call(state, function, arguments, _listed_elements)
        state.node = self
        try:
            elements = function(*arguments)
        finally:
            state.node = outer
        self.elements += len(_listed_elements(elements))
        return elements

    def next_element(self, iterator: Iterator[Any]) -> Any:
        """Call `next(iterator)` as the work of this node."""
        return self.call(next, iterator)

    def run_timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that produces no element, such as `iter`, and time it and all the nodes inside it."""
        state = local.state
        if state.node is self:
            return function(*arguments)
        return self._time_call(state, function, arguments, _no_elements)

    def run_untimed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function with this as the thread's current node, without timing or counting it."""
        state = local.state
        outer, state.node = state.node, self
        try:
            return function(*arguments)
        finally:
            state.node = outer

    def examine(self, element: object) -> None:
        """Record the structure and size of the first elements, and then of ever fewer."""
        self._until_examined -= 1
        if self._until_examined <= 0:
            self._examined += 1
            if self._examined >= _FIRST_EXAMINED:
                self._until_examined = min(max(self._examined**2 // 8, _MIN_EXAMINING_GAP), _MAX_EXAMINING_GAP)
            budget.calls -= _EXAMINING_COST_CALLS
            try_inspect(self.structure.add, element, self.unwrap)

    def take_extremes(self) -> tuple[int, int]:
        """Return the shortest and the longest time for one element since the last call, in nanoseconds."""
        extremes = min(self._min_ns, self._max_ns), self._max_ns
        self._min_ns, self._max_ns = _NO_TIME_YET, 0
        return extremes

    def _time_call(
        self,
        state: _ThreadState,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        list_elements: Callable[[Any], Sequence[object]],
    ) -> Any:
        """Call the function, and charge this node with its time less that of the nodes inside it."""
        outer, outer_inner_ns = state.node, state.inner_ns
        budget.calls -= 1
        result, returned = None, False
        cpu_start = thread_time_ns() if self.waits_for and self.elements >= self.waits_for else None
        start = monotonic_ns()
        try:
            state.node, state.inner_ns = self, 0
            result = function(*arguments)
            returned = True
            return result
        finally:
            own_ns = monotonic_ns() - start - state.inner_ns
            state.node, state.inner_ns = outer, outer_inner_ns
            # A call for an element that gives none is the shutdown at the end, which is no wait for the inputs.
            if cpu_start is not None and (result is not None or list_elements is _no_elements):
                busy_ns = min(thread_time_ns() - cpu_start, own_ns)
                self.busy_ns += busy_ns
                self.blocked_ns += own_ns - busy_ns
            if count := len(elements := list_elements(result)):
                self.elements += count
                self.timed_elements += count
                if self._rejected_ns:  # an element that passes a filter has also cost those that did not
                    own_ns += self._rejected_ns
                    self.overhead_ns -= self._rejected_ns
                    self._rejected_ns = 0
                self.element_ns += own_ns
                if (each_ns := own_ns // count) < self._min_ns:
                    self._min_ns = each_ns
                if own_ns > self._max_ns * count:
                    self._max_ns = -(-own_ns // count)  # rounded up, so that it is never below the mean
                if self.first_follower is None:
                    self.examine(elements[0])
            else:
                self.overhead_ns += own_ns
                if returned and list_elements is not _no_elements:
                    self._rejected_ns += own_ns
            if outer_inner_ns >= 0:
                state.inner_ns = outer_inner_ns + monotonic_ns() - start


def _one_element(result: object) -> Sequence[object]:
    return () if result is None else (result,)


def _listed_elements(result: Any) -> Sequence[object]:
    # A dataset's `__getitems__` may give a whole batch in any form.
    return [element for element in result if element is not None] if type(result) is list else _one_element(result)


def _no_elements(result: object) -> Sequence[object]:
    return ()


def current_node() -> Node | None:
    """Return the node that the calling thread is in."""
    return local.state.node


def timed_node() -> Node | None:
    """Return the node that the calling thread is in, but only if this call of it is being timed."""
    state = local.state
    return state.node if state.inner_ns >= 0 else None


def current_consumer() -> Node | None:
    """Return the node that a pipeline would feed if it began on this thread now, or None outside any loader."""
    if (node := local.state.node) is not None:
        return node
    recorder = session.current.recorder if session.current is not None else None
    loader_state = None if recorder is None or recorder.closed else recorder.current_loader
    return None if loader_state is None else loader_state.root_node


# For each bound object, its node under each consumer. The key None has the latest.
_bound_nodes: WeakIdMap[dict[Node | None, Node]] = WeakIdMap()


def bind_node(step: object, node: Node, consumer: Node | None = None) -> None:
    """Remember that a library's object does the work of `node`. It may serve several consumers, with a node each."""
    by_consumer = _bound_nodes.get(id(step))
    if by_consumer is None or len(by_consumer) > _MAX_CONSUMERS:
        by_consumer = _bound_nodes.put(step, {})
    by_consumer[consumer] = by_consumer[None] = node


def bound_node(step: object) -> Node | None:
    """Return the object's node under the calling thread's current node, or else the node that it was bound to last."""
    by_consumer = _bound_nodes.get(id(step))
    return (by_consumer.get(local.state.node) or by_consumer.get(None)) if by_consumer else None


def list_steps(last_step: Any, list_inputs: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """Return the objects of a library's pipeline from the last one back, but no more than a graph may have nodes."""
    steps = [last_step]
    for step in steps:
        steps += itertools.islice(list_inputs(step), MAX_NODES - len(steps))
    return steps
