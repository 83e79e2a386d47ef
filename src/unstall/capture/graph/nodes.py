"""One operation's clock and counters. `Node.call` runs for every element: keep it short."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from time import monotonic_ns, thread_time_ns
from typing import Any

from unstall.capture import session
from unstall.capture.graph.structure import Structure
from unstall.capture.session import try_inspect

MAX_NODES, MAX_DEPTH = 512, 64
MAX_APART = 8  # of more inputs to one node, those of a kind are drawn as one
_UNTIMED = -1
_FIRST_SIZED, _SIZED_EVERY, _SIZED_AT_LEAST_EVERY, _SIZING_CALLS = 4, 32, 512, 10
_NO_TIME = 2**62


class _State:
    """`inside` is the time that the thread's present node has spent in other nodes, or _UNTIMED."""

    __slots__ = ("inside", "node")

    def __init__(self) -> None:
        self.node: Node | None = None
        self.inside = _UNTIMED


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = _State()


class _Budget:
    calls = 0
    """How many more may be timed. The calls inside a timed one are timed whatever is left."""


local = _Local()
budget = _Budget()
os.register_at_fork(after_in_child=lambda: setattr(local, "state", _State()))


class Tree:
    """The nodes of one loader in one process. They are written once the tree has its `source`."""

    def __init__(self, path: tuple[str, ...] = ()) -> None:
        self.source: int | None = None
        self.nodes: list[Node] = []
        self.is_cut = False
        self.root = Node(self, path, {})
        """It stands for the consumer, and is not among `nodes`."""


class Node:
    """`description` has the fields of `model.graph.Operation`."""

    def __init__(self, tree: Tree, path: tuple[str, ...], description: dict[str, Any]) -> None:
        self.tree, self.path, self.description = tree, path, description
        self.structure = Structure()
        self.shown: Callable[[Any], Any] | None = None
        """Takes the data out of a library's envelope."""
        self.first_follower: Node | None = None
        """The transform that it hands its data to, if any. That data is then looked at, and not what it returns."""
        self.waits = int(description.get("waits") or 0)
        """If it takes its elements from other threads or processes: so many first ones wait for those to start."""
        self.elements = self.timed = self.nanoseconds = self.busy = self.waiting = 0
        self.aside = 0
        """Beside `nanoseconds`, the time that is no element's, as for opening the pipeline or shutting it down."""
        self.least, self.most = _NO_TIME, 0
        self._looks = self._unsized = self._rejecting = 0
        self.inputs: dict[str, Node] = {}

    def input(self, slot: str, name: str, parameters: str = "", location: str | None = None, **more: Any) -> Node:
        """The node that feeds this one at `slot`. Past the limits it is this one, which then has that time too."""
        if (found := self.inputs.get(slot)) is not None:
            return found
        if len(self.tree.nodes) >= MAX_NODES or len(self.path) >= MAX_DEPTH:
            self.tree.is_cut = True
            return self
        node = Node(
            self.tree, (*self.path, slot), {"name": name, "parameters": parameters, "location": location, **more}
        )
        if self.inputs.setdefault(slot, node) is node:
            self.tree.nodes.append(node)
        return self.inputs[slot]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Have `function` produce one element. None is no element: libraries give it for one that was filtered out."""
        state = local.state
        outer = state.node
        if outer is self:
            return function(*arguments)
        if state.inside >= 0 or budget.calls > 0:
            return self._time(state, function, arguments, _one)
        state.node = self
        try:
            element = function(*arguments)
        finally:
            state.node = outer
        if element is not None:
            self.elements += 1
        return element

    def call_many(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Have `function` produce a list of elements."""
        state = local.state
        outer = state.node
        if outer is self:
            return function(*arguments)
        if state.inside >= 0 or budget.calls > 0:
            return self._time(state, function, arguments, _many)
        state.node = self
        try:
            elements = function(*arguments)
        finally:
            state.node = outer
        self.elements += len(_many(elements))
        return elements

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Time a call that produces no element, such as `iter()`, and all the nodes inside it."""
        state = local.state
        return function(*arguments) if state.node is self else self._time(state, function, arguments, _none)

    def enclose(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Be the thread's node for a call, without timing or counting it."""
        state = local.state
        outer, state.node = state.node, self
        try:
            return function(*arguments)
        finally:
            state.node = outer

    def pull(self, iterator: Iterator[Any]) -> Any:
        """`next(iterator)`, as this node."""
        return self.call(next, iterator)

    def size(self, element: object) -> None:
        """Look at the first elements, and then at ever fewer."""
        self._unsized -= 1
        if self._unsized <= 0:
            self._looks += 1
            if self._looks >= _FIRST_SIZED:
                self._unsized = min(max(self._looks**2 // 8, _SIZED_EVERY), _SIZED_AT_LEAST_EVERY)
            budget.calls -= _SIZING_CALLS
            try_inspect(self.structure.add, element, self.shown)

    def _time(
        self, state: _State, function: Callable[..., Any], arguments: tuple[Any, ...], split: Callable[[Any], Any]
    ) -> Any:
        outer, inside = state.node, state.inside
        budget.calls -= 1
        result, returned = None, False
        cpu = thread_time_ns() if self.waits and self.elements >= self.waits else None
        start = monotonic_ns()
        try:
            state.node, state.inside = self, 0
            result = function(*arguments)
            returned = True
            return result
        finally:
            own = monotonic_ns() - start - state.inside
            state.node, state.inside = outer, inside
            if cpu is not None and (result is not None or split is _none):  # not the shutdown at the end
                busy = min(thread_time_ns() - cpu, own)
                self.busy += busy
                self.waiting += own - busy
            if count := len(elements := split(result)):
                self.elements += count
                self.timed += count
                if self._rejecting:  # an element that passes a filter has also cost those that did not
                    own, self.aside, self._rejecting = own + self._rejecting, self.aside - self._rejecting, 0
                self.nanoseconds += own
                if (each := own // count) < self.least:
                    self.least = each
                if own > self.most * count:
                    self.most = -(-own // count)
                if self.first_follower is None:
                    self.size(elements[0])
            else:
                self.aside += own
                if returned and split is not _none:
                    self._rejecting += own
            if inside >= 0:
                state.inside = inside + monotonic_ns() - start

    def take_extremes(self) -> tuple[int, int]:
        """The shortest and the longest time for an element since the last call."""
        extremes, self.least, self.most = (min(self.least, self.most), self.most), _NO_TIME, 0
        return extremes


def _one(element: object) -> tuple[object, ...]:
    return () if element is None else (element,)


def _many(elements: Any) -> Any:
    # A dataset's `__getitems__` may give a whole batch in any form.
    return [element for element in elements if element is not None] if type(elements) is list else _one(elements)


def _none(result: object) -> tuple[()]:
    return ()


def upstream(last: Any, inputs: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """A library's steps, from the last one back, as many as a graph may have."""
    steps = [last]
    for step in steps:
        steps += itertools.islice(inputs(step), MAX_NODES - len(steps))
    return steps


def current() -> Node | None:
    """The node that the calling thread is in."""
    return local.state.node


def timed_now() -> Node | None:
    """The same, if it is being timed."""
    state = local.state
    return state.node if state.inside >= 0 else None


def anchor() -> Node | None:
    """What a pipeline that begins on this thread now would feed; None outside any loader."""
    if (node := local.state.node) is not None:
        return node
    recorder = session.current.recorder if session.current is not None else None
    account = None if recorder is None or recorder.closed else recorder.sampler.local.thread.loader
    return None if account is None else account.root_node
