"""The rules on planted runs. test_cases.py tries each on real programs."""

import shutil

import pytest
from pytest import approx
from support import cli
from synthetic import Synthetic

import unstall
from unstall.api.rendering import render_text
from unstall.runfile.codes import CallFlag

COUNTERS = {"queued": 0, "read": 0, "storage_read": 0, "memory": 0}
MB = 1 << 20


def codes(folder):
    return [finding.code for finding in unstall.load(folder).findings]


def test_a_slow_stage_with_its_place_and_gain(tmp_path):
    run = Synthetic(tmp_path, cores=1)
    source = run.source(num_workers=0)
    run.epoch(source, [90] * 50, step=10)
    run.spend(source, "blur", cpu=4000)
    run.spend(source, "decode", cpu=500)
    (finding,) = unstall.load(run.close()).findings
    assert (finding.code, finding.function, finding.location) == ("slow-stage", "blur", "train.py:7")
    assert (finding.saved_seconds, finding.speedup, finding.evidence["share"]) == approx((2, 5 / 3, 8 / 9))


def test_a_slow_stage_that_costs_little_of_the_run_is_no_finding(tmp_path):
    run = Synthetic(tmp_path)
    training, validation = run.source("Train"), run.source("Val")
    run.epoch(training, [1] * 500, step=100, flags=CallFlag.PROBED | CallFlag.GRAPH)
    run.epoch(validation, [90] * 20, step=10, flags=CallFlag.PROBED | CallFlag.NO_GRAD)
    run.spend(validation, "blur", cpu=1800)
    assert codes(run.close()) == []


@pytest.mark.parametrize("offered", [True, False])
def test_a_missing_counter_silences_its_rule_and_is_reported(tmp_path, offered):
    run = Synthetic(tmp_path)
    source = run.source()
    run.epoch(source, [90] * 50, step=10, after={1: lambda: run.look(source, **(COUNTERS if offered else {}))})
    run.spend(source, "fetch", blocked=4500)
    report = unstall.load(run.close())
    assert ("storage-latency" in codes(tmp_path)) is offered
    assert ({"storage-latency", "read-amplification", "memory-growth"} <= set(report.unchecked)) is not offered
    assert ("Not checked, because the system counts no reads" in render_text(report, width=300)) is not offered


@pytest.mark.parametrize(
    ("megabytes", "grows"),
    [
        (lambda batch: 500 + 2 * batch, True),
        (lambda batch: 500 + 2 * batch + 90 * (batch % 3), True),
        (lambda batch: 500 + 20 * min(batch, 25), False),
        (lambda batch: 500 + 400 * (batch > 50), False),
        (lambda batch: 500 + 20 * (batch % 10), False),
        (lambda batch: 500 + batch // 10, False),
    ],
    ids=["leak", "leak with spikes", "a cache that fills", "one step", "saw-tooth", "slight"],
)
def test_memory_growth(tmp_path, megabytes, grows):
    run = Synthetic(tmp_path)
    source = run.source()
    looks = {at: lambda at=at: run.look(source, memory=megabytes(at) * MB) for at in range(100)}
    run.epoch(source, [1] * 100, step=100, after=looks)
    assert codes(run.close()) == ["memory-growth"] * grows


def ranks(folder_of, waits, steps):
    for rank, (wait, step) in enumerate(zip(waits, steps, strict=True)):
        run = Synthetic(folder_of(rank))
        run.now = rank * 10**15  # each host has a clock of its own
        run.epoch(run.source(rank=rank), wait, step=step)
        run.close()


def test_waiting_for_a_straggler_is_not_compute(tmp_path):
    ranks(lambda _: tmp_path, [[0] * 20, [5] * 20, [80] * 20], [100, 95, 20])
    report = unstall.load(tmp_path)
    assert [loader.peer_wait_seconds for loader in report.loaders] == approx([1.6, 1.5, 0])
    assert [loader.step_percentiles.p50 for loader in report.loaders] == approx([0.02] * 3)
    assert {loader.verdict for loader in report.loaders} == {"input-bound"}
    assert [(finding.code, finding.rank) for finding in report.findings] == [("straggler-rank", 2)]
    (row,) = [line for line in render_text(report).splitlines() if line.endswith(" straggler")]
    assert row.split()[:4] == ["2", "1.6", "s", "(80%)"]


@pytest.mark.parametrize(
    ("waits", "steps"), [([[0] * 20, [80] * 20], [20, 20]), ([[80] * 20] * 2, [20, 20])], ids=["apart", "all slow"]
)
def test_ranks_that_hold_nobody_up(tmp_path, waits, steps):
    ranks(lambda _: tmp_path, waits, steps)
    assert [loader.peer_wait_seconds for loader in unstall.load(tmp_path).loaders] == [0, 0]
    assert codes(tmp_path) == []


def test_a_fault_of_every_rank_is_reported_once_and_its_symptoms_never(tmp_path):
    for rank in range(3):
        run = Synthetic(tmp_path, cores=3)
        source = run.source(rank=rank, collates=True, num_workers=0)
        run.epoch(source, [90] * 50, step=10, samples=4096)
        run.spend(source, "row", cpu=4500)
        run.close()
    assert codes(tmp_path) == ["per-item-overhead"]


def test_the_folders_of_several_hosts_are_one_run_side_by_side_or_merged(tmp_path):
    ranks(lambda rank: tmp_path / "job" / f"host{rank}", [[0] * 20, [80] * 20], [100, 20])
    for host in (tmp_path / "job").iterdir():
        shutil.copytree(host, tmp_path / "merged", dirs_exist_ok=True)
    assert codes(tmp_path / "job") == ["straggler-rank"]
    assert unstall.load(tmp_path / "job") == unstall.load(tmp_path / "merged")


def test_two_runs_of_one_rank_are_not_one_run(tmp_path):
    for name in ("monday", "tuesday"):
        ranks(lambda _, name=name: tmp_path / name, [[0] * 20], [10])
    assert f"Did you mean {tmp_path / 'tuesday'}?" in cli("report", tmp_path).stderr
