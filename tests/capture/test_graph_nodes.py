"""The clocks and counters of a graph's nodes, and the rows that are written of them, on a clock that the test winds."""

import gc

import pytest

from unstall.capture import budget
from unstall.capture.graph import nodes, writer
from unstall.capture.graph.nodes import Concurrency, Graph
from unstall.capture.weak_id_map import WeakIdMap
from unstall.runfile import layout

SECOND = 10**9


class Clock:
    def __init__(self):
        self.wall_ns = self.cpu_ns = 0

    def work(self, nanoseconds, result="element", blocked=0):
        self.cpu_ns += nanoseconds
        self.wall_ns += nanoseconds + blocked
        return result


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (nodes, writer, budget):
        monkeypatch.setattr(module, "monotonic_ns", lambda: clock.wall_ns)
    monkeypatch.setattr(nodes, "thread_time_ns", lambda: clock.cpu_ns)
    monkeypatch.setattr(nodes.budget, "calls", 1000)
    return clock


def test_a_nodes_time_is_its_own_and_a_filter_pays_for_what_it_drops(clock):
    keep = Graph().root.add_input("0", "keep")
    read = keep.add_input("0", "read")
    keep.run_timed(clock.work, 1000)
    for number in range(1, 7):
        keep.call(lambda kept: clock.work(5, read.call(clock.work, 20) if kept else None), number % 3 == 0)
    assert (keep.elements, keep.element_ns, keep.overhead_ns, keep.take_extremes()) == (2, 30, 1000, (15, 15))
    assert (read.elements, read.element_ns, keep.take_extremes()) == (2, 40, (0, 0))


def test_a_list_of_elements_shares_its_time(clock):
    node = Graph().root.add_input("0", "read")
    node.call_many(clock.work, 31, [1, None, 2, 3])
    node.call_many(clock.work, 4, {"whole": "batch"})
    assert (node.elements, node.timed_elements, node.element_ns, node.take_extremes()) == (4, 4, 35, (4, 11))


def test_the_end_of_an_iterator_is_no_element_and_is_not_charged_to_the_next(clock):
    def exhausted():
        clock.work(50)
        raise StopIteration

    node = Graph().root.add_input("0", "read")
    with pytest.raises(StopIteration):
        node.call(exhausted)
    node.call(clock.work, 7)
    assert (node.elements, node.element_ns, node.overhead_ns, nodes.current_node()) == (1, 7, 50, None)


def test_without_budget_elements_are_only_counted_but_a_timed_call_times_all_inside_it(clock):
    batch = Graph().root.add_input("0", "batch")
    read = batch.add_input("0", "read")
    nodes.budget.calls = 1
    for _ in range(3):
        batch.call(lambda: [read.call(clock.work, 2), read.call_many(clock.work, 2, [1, 2]), read.call(lambda: None)])
    assert [(node.elements, node.timed_elements) for node in (batch, read)] == [(3, 1), (9, 3)]
    assert batch.run_untimed(lambda: (nodes.current_node(), nodes.timed_node())) == (batch, None)
    assert batch.run_timed(nodes.timed_node) is batch


def test_a_call_from_inside_the_same_node_counts_once(clock):
    node = Graph().root.add_input("0", "read")
    node.call(node.call_many, node.run_timed, node.call, clock.work, 9)
    assert (node.elements, node.element_ns) == (1, 9)


def test_a_node_that_waits_tells_busy_from_blocked_once_its_workers_have_started(clock):
    node = Graph().root.add_input("0", "prefetch", waits_for=2)
    for _ in range(5):
        node.call(clock.work, 1, "element", 10)
    node.call(clock.work, 100, None, 1000)
    assert (node.busy_ns, node.blocked_ns, node.element_ns) == (3, 30, 55)


def test_the_first_elements_are_all_examined_and_then_ever_fewer(clock):
    node, examined = Graph().root.add_input("0", "read"), []
    node.unwrap = examined.append
    for number in range(100):
        node.examine(number)
    assert (examined, nodes.budget.calls) == ([0, 1, 2, 3, 35, 67, 99], 1000 - 70)


def test_an_object_has_a_node_under_each_consumer_and_else_its_latest():
    root, step = Graph().root, Clock()
    first, second = root.add_input("0", "first"), root.add_input("1", "second")
    for consumer in (first, second):
        nodes.bind_node(step, consumer.add_input("0", "step"), consumer)
    assert root.add_input("0", "another name") is first
    assert first.run_untimed(nodes.bound_node, step).path == ("0", "0")
    assert (nodes.bound_node(step).path, nodes.bound_node(Clock())) == (("1", "0"), None)


def test_an_endless_pipeline_is_listed_only_as_far_as_a_graph_may_go():
    assert nodes.list_steps(0, lambda step: [step + 1]) == list(range(nodes.MAX_NODES))


def test_a_weak_id_map_lets_go_with_its_key_and_ignores_one_that_it_cannot_follow():
    id_map, key, text = WeakIdMap(), Clock(), "no weak reference"
    assert (id_map.put(key, 1), id_map.put(key, 2), id_map.put(text, 3)) == (1, 2, 3)
    key_id = id(key)
    assert (id_map.get(key_id), id_map.get(id(text))) == (2, None)
    del key
    gc.collect(0)
    assert id_map.get(key_id) is None


class Stream:
    """Stands in for a stream's writer."""

    def __init__(self):
        self.events, self.rows = [], []

    def event(self, kind, **fields):
        self.events.append(fields)

    def add(self, table, time_ns, *row):
        assert table is layout.FLOW
        self.rows.append(row)


def test_a_node_is_described_once_and_its_rows_hold_what_it_gained(clock):
    graphs = writer.GraphWriter(stream := Stream(), print, 0, in_trial=False)
    graphs.graph_for("no loader", None).root.add_input("0", "unwritten")
    graph = graphs.graph_for("key", 7, ("loader",))
    node = graph.root.add_input("a", "map", "n=1", "train.py:3", Concurrency(threads=True), waits_for=1, follows=True)
    node.run_timed(clock.work, 500)
    node.call(clock.work, 20, b"12")
    graphs.write(last=False)
    graphs.write(last=False)
    for busy_ns in (3, 5):
        node.call(clock.work, busy_ns, b"34", 10)
    graphs.write(last=True)
    assert stream.events == [
        {"id": 1, "source": 7, "path": ("loader", "a"), "name": "map", "parameters": "n=1", "location": "train.py:3"}
        | {"structure": "bytes[2]", "threads": 1, "processes": None, "waits": True, "counted": True, "follows": True}
    ]
    assert stream.rows == [
        (1, 1, 1, 20, 20, 20, 0, 0, 1, 2),
        (1, 0, 0, 500, 0, 0, 0, 0, 0, 0),
        (1, 2, 2, 28, 13, 15, 8, 20, 2, 4),
    ]
    assert (graphs.graph_for("key", 8).source, nodes.budget.calls) == (7, 0)


@pytest.mark.parametrize(
    ("age_seconds", "in_trial", "initial", "left", "refilled"),
    [
        (0, False, 10_000, 1, 12_500),
        (0, False, 10_000, 0, 4000),
        (0, True, 500, -3800, 200),
        (990, False, 500, 0, 1000),
    ],
    ids=["every call", "a sample", "in a trial", "late in the run"],
)
def test_the_budget_for_timing_is_refilled_ever_more_slowly(clock, age_seconds, in_trial, initial, left, refilled):
    graphs = writer.GraphWriter(Stream(), print, age_seconds, in_trial=in_trial)
    assert nodes.budget.calls == initial
    nodes.budget.calls = left
    clock.work(10 * SECOND)
    graphs.write(last=False)
    assert nodes.budget.calls == refilled


def test_a_busy_graph_is_written_less_often_as_the_process_grows_older(clock):
    graphs = writer.GraphWriter(stream := Stream(), print, 0, in_trial=False)
    node = graphs.graph_for("key", 1).root.add_input("0", "read")
    clock.work(1000 * SECOND)
    for _ in range(11):
        node.call(clock.work, SECOND)
        graphs.write(last=False)
    assert [elements for _, elements, *_ in stream.rows] == [1, 5, 5]
