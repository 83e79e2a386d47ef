"""How a graph's nodes are merged over processes, and how the loop's wait is shared among them."""

import pytest
from built_runs import MS, one_trainer
from pytest import approx

from unstall.runfile.events import SourceLink


@pytest.fixture
def run():
    run, trainer = one_trainer()
    trainer.epoch(trainer.source(), [10] * 10, 1)
    return run


@pytest.fixture
def trainer(run):
    return run.processes[0]


def nodes_by_name(run):
    return {node.name: node for node in run.loader().graph}


def shares_by_name(run):
    return {node.name: node.share for node in run.loader().graph}


def test_nodes_come_after_their_inputs_and_share_by_their_own_time(run, trainer):
    trainer.node("batch", 10, 100)
    trainer.node("batch/read", 40, 200, flow={"sized": 10, "bytes": 70})
    trainer.node("batch/read/resize", 40, 700, follows=True)
    trainer.node("batch/unused")
    graph = run.loader().graph
    assert [(node.id, node.name, node.inputs) for node in graph] == [
        (1, "read", ()),
        (2, "resize", (1,)),
        (3, "unused", ()),
        (4, "batch", (2, 3)),
    ]
    assert [node.share for node in graph] == approx([0.2, 0.7, None, 0.1])
    assert [(node.elements, node.bytes, node.estimated) for node in graph[:3]] == [
        (40, 280, False),
        (40, None, False),
        (None, None, False),
    ]


def test_untimed_elements_are_like_the_timed_ones_but_the_longest(run, trainer):
    node = trainer.node("read", 5, 140, flow={"elements": 100, "least": 9 * MS, "most": 100 * MS})
    trainer.add("flow", node=node, nanoseconds=500 * MS)  # Opening the pipeline is no element's time.
    trainer.node("read/open", 2, 4, counted=False)
    nodes = nodes_by_name(run)
    read = nodes["read"]
    assert (read.total_seconds, read.mean_seconds) == approx((0.5 + 0.14 + 0.95, 0.0109))
    assert (read.min_seconds, read.max_seconds, read.elements, read.estimated) == (0.009, 0.1, 100, True)
    assert (nodes["open"].elements, nodes["open"].total_seconds) == (40, approx(0.08))


def test_workers_add_up_and_one_that_timed_nothing_is_like_the_others(run, trainer):
    trainer.node("prefetch", 30, 0, waits=True)
    for number, (milliseconds, flow) in enumerate([(100, {}), (300, {}), (0, {"timed": 0})]):
        run.worker(trainer, number).node("prefetch/map", 10, milliseconds, flow=flow, processes=3, threads=2)
    node = nodes_by_name(run)["map"]
    assert (node.elements, node.processes, node.threads) == (30, 3, 2)
    assert (node.total_seconds, node.normalised_seconds, node.mean_seconds) == approx((0.6, 0.1, 0.02))
    assert (node.min_seconds, node.max_seconds) == (0.01, 0.03)


def test_inputs_run_where_their_consumer_does_but_a_threaded_source_stays_in_the_trainer(run, trainer):
    trainer.node("map", 1, 1, processes=4, threads=2)
    trainer.node("map/inherits", 1, 1)
    trainer.node("map/source", 1, 1, threads=1)
    trainer.node("map/pool", 1, 1, processes=3)
    placed = {node.name: (node.processes, node.threads) for node in run.loader().graph}
    assert placed == {"map": (4, 2), "inherits": (4, 2), "source": (None, 1), "pool": (3, None)}


def test_a_wait_passes_to_the_slowest_chain_for_its_threads(run, trainer):
    trainer.node("zip", 10, 1000, waits=True, flow={"busy": 200 * MS, "waiting": 700 * MS})
    trainer.node("zip/wide", 10, 3000, threads=8)
    trainer.node("zip/narrow", 10, 250, threads=1)
    trainer.node("zip/narrow/read", 10, 750)
    assert shares_by_name(run) == approx({"zip": 0.2, "wide": 0, "narrow": 0.2, "read": 0.6})


def test_no_chain_holds_things_up_for_longer_than_it_works(run, trainer):
    trainer.node("prefetch", 10, 1000, waits=True, flow={"waiting": 1000 * MS})
    trainer.node("prefetch/read", 10, 300, threads=1)
    assert shares_by_name(run) == approx({"prefetch": 0.7, "read": 0.3})


def test_the_start_of_processes_is_no_part_of_the_wait(run, trainer):
    trainer.node("prefetch", 10, 5000, waits=True, flow={"busy": 100 * MS, "waiting": 300 * MS})
    trainer.node("prefetch/read", 10, 2000, processes=2)
    assert shares_by_name(run) == approx({"prefetch": 0.25, "read": 0.75})


def test_a_wait_reaches_a_chain_that_feeds_the_awaited_one(run, trainer):
    trainer.node("queue", 10, 1000, waits=True, flow={"waiting": 1000 * MS})
    trainer.node("queue/map", 10, 400, threads=4)
    trainer.node("queue/map/read", 10, 900, threads=1)
    assert shares_by_name(run) == approx({"queue": 0, "map": 0, "read": 1})


def test_the_tree_of_a_wrapped_loader_goes_under_the_wrappers_node(run, trainer):
    inner = trainer.source("Inner")
    trainer.fields["links"] = (SourceLink(inner=inner, outer=1),)
    trainer.node("wrapper", 1, 1)
    trainer.node("loader", 1, 1, source=inner)
    run.worker(trainer, source=inner).node("loader/dataset", 1, 1, source=inner)
    assert [(node.name, node.inputs) for node in run.loader().graph] == [
        ("dataset", ()),
        ("loader", (1,)),
        ("wrapper", (2,)),
    ]


def test_a_node_that_only_took_time_to_open_is_measured(run, trainer):
    trainer.node("open", 0, 250)
    assert [(node.total_seconds, node.share, node.mean_seconds) for node in run.loader().graph] == [(0.25, 1, None)]
