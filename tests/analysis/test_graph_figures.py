"""How a loader's wait is shared among the nodes of its graph, on planted figures."""

import dataclasses

import pytest
from graphs import PlantedGraph
from pytest import approx


def shares(nodes):
    return {name: node.share for name, node in nodes.items() if node.share}


def test_nodes_on_the_loop_s_thread_share_the_wait_by_their_time(tmp_path):
    nodes = PlantedGraph(tmp_path).node("batch", 4, 25).node("batch/map", 7).node("batch/map/read", 2).nodes()
    assert shares(nodes) == approx({"batch": 0.1, "map": 0.7, "read": 0.2})
    assert (nodes["map"].total_seconds, nodes["map"].mean_seconds, nodes["map"].estimated) == (0.7, 0.007, False)


def test_work_that_a_prefetch_hides_gets_no_blame(tmp_path):
    run = PlantedGraph(tmp_path).node("after", 10).node("after/prefetch", 0.1, waits=True)
    nodes = run.node("after/prefetch/behind", 30, threads=16).nodes()
    assert nodes["behind"].total_seconds == approx(3 * nodes["after"].total_seconds)
    assert (nodes["behind"].normalised_seconds, nodes["behind"].share) == (approx(3 / 16), 0)
    assert nodes["after"].share == approx(10 / 10.1)


def test_a_prefetch_passes_its_blocked_time_to_the_nodes_behind_it(tmp_path):
    run = PlantedGraph(tmp_path).node("prefetch", 10, blocked=8, waits=True).node("prefetch/map", 12, processes=2)
    nodes = run.node("prefetch/map/read", 4).nodes()
    assert shares(nodes) == approx({"prefetch": 0.2, "map": 0.6, "read": 0.2})
    assert (nodes["read"].processes, nodes["read"].normalised_seconds) == (2, approx(0.2))


def test_of_branches_that_run_side_by_side_the_slowest_gets_the_blame(tmp_path):
    run = PlantedGraph(tmp_path).node("zip", 5, blocked=5, waits=True).node("zip/wide", 16, threads=8)
    assert shares(run.node("zip/narrow", 5, threads=1).nodes()) == {"narrow": approx(1)}


def test_a_branch_is_not_blamed_for_longer_than_it_worked(tmp_path):
    nodes = (
        PlantedGraph(tmp_path).node("loader", 10, blocked=10, waits=True).node("loader/read", 1, processes=2).nodes()
    )
    assert shares(nodes) == approx({"loader": 0.9, "read": 0.1})


@pytest.mark.parametrize(("concurrency", "blamed"), [("threads", "read"), ("processes", "prefetch")])
def test_the_wait_for_the_first_element_is_work_unless_processes_start_in_it(tmp_path, concurrency, blamed):
    run = PlantedGraph(tmp_path).node("prefetch", 0.1, elements=5, first=80, waits=True)
    nodes = run.node("prefetch/read", 80, elements=5, **{concurrency: 16}).nodes()
    assert nodes[blamed].share > 0.99


def test_threads_and_processes_multiply(tmp_path):
    run = (
        PlantedGraph(tmp_path)
        .node("mp", 1, blocked=1, waits=True)
        .node("mp/ahead", 2, blocked=2, waits=True, processes=2)
    )
    nodes = run.node("mp/ahead/map", 8, threads=4).nodes()
    assert (nodes["map"].processes, nodes["map"].threads, nodes["map"].normalised_seconds) == (2, 4, approx(0.1))
    assert shares(nodes) == {"map": approx(1)}


def test_untimed_elements_are_estimated_without_the_slow_first_one_or_the_set_up(tmp_path):
    run = PlantedGraph(tmp_path).node("read", 2, elements=1000, timed=10, first=500, overhead=300, size=64)
    node = run.nodes()["read"]
    assert (node.total_seconds, node.mean_seconds) == approx((0.3 + 0.5 + 999 * 0.002, 0.002498))
    assert (node.min_seconds, node.max_seconds, node.bytes, node.estimated) == (0.002, 0.5, 64_000, True)


def test_a_node_that_is_seen_only_in_timed_batches_is_scaled_by_its_consumer(tmp_path):
    nodes = PlantedGraph(tmp_path).node("collate", 1, timed=10).node("collate/rows", 1, 80, counted=False).nodes()
    assert (nodes["rows"].elements, nodes["rows"].total_seconds, nodes["rows"].estimated) == (800, approx(0.8), True)


def test_what_was_not_measured_is_none(tmp_path):
    nodes = PlantedGraph(tmp_path).node("iterator", 1).node("iterator/native", elements=0).nodes()
    figures = dataclasses.asdict(nodes["native"])
    assert {figures[key] for key in figures if key.endswith(("seconds", "share", "elements", "bytes"))} == {None}
    assert (nodes["iterator"].share, nodes["iterator"].bytes) == (1, None)
