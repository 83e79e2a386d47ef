"""Figures of several ranks add up, and every output says which ranks they lack."""

import dataclasses
import json

import pytest
from pytest import approx
from synthetic import TRAINS, Synthetic

import unstall
from unstall.live.alerts import AlertTracker, parse_thresholds
from unstall.live.follower import Follower
from unstall.live.metrics import list_metrics
from unstall.live.pages import status_document
from unstall.report.renderers import terminal

TWO_OF_EIGHT = "only 2 of 8 ranks, with ranks 2-7 missing"


def write_job(folder, ranks, world_size=8, wait=lambda rank: 1):
    for rank in ranks:
        run = Synthetic(folder)
        source = run.source(rank=rank, world_size=world_size)
        run.epoch(source, [wait(rank)] * 40, step=99, flags=TRAINS)
        run.close()
    return folder


def compared_value(folder, metric):
    return unstall.compare(folder, metric=metric).rankings[0].entries[0].value


@pytest.mark.parametrize("form", ["text", "json", "html"])
def test_every_format_names_the_missing_ranks(tmp_path, form):
    report = unstall.load(write_job(tmp_path, [0, 1]))
    assert (report.world_size, report.missing_ranks) == (8, (2, 3, 4, 5, 6, 7))
    assert TWO_OF_EIGHT in " ".join(unstall.render(report, form).split())


def test_a_growing_run_names_them(tmp_path):
    status = Follower(write_job(tmp_path, [0, 1]), 1).read()
    assert TWO_OF_EIGHT in terminal.render(status_document(status, [], rows=5), width=200, colour=False)
    assert [metric.value for metric in list_metrics(status, []) if metric.name == "missing_ranks"] == [6]
    alerts = AlertTracker(parse_thresholds({"throughput-below": 1000}))
    running = dataclasses.replace(status, is_running=True, seconds_since_batch=0)
    [alert] = alerts.update(running, 0) + alerts.update(running, 1)
    assert TWO_OF_EIGHT in alert.message


def test_every_rate_is_the_sum_and_every_wait_the_longest(tmp_path):
    write_job(tmp_path, [0, 1], 2, wait=lambda rank: (1, 101)[rank])
    assert compared_value(tmp_path, "batches_per_second") == approx(10 + 5)
    assert [compared_value(tmp_path, name) for name in ("samples_per_second", "steady_samples_per_second")] == approx(
        [60, 60]
    )
    assert compared_value(tmp_path, "wait_p50_seconds") == approx(0.101)


def test_a_part_of_a_job_is_held_only_against_the_same_part(tmp_path):
    whole, part = write_job(tmp_path / "whole", range(8)), write_job(tmp_path / "part", [0, 1])
    slower = write_job(tmp_path / "slower", [0, 1], wait=lambda rank: 900)
    for check in (unstall.check(part, whole), unstall.check(whole, part)):
        assert (check.outcome, check.change) == ("inconclusive", None) and "ranks 2-7" in check.reason
    check = unstall.check(slower, part)
    assert check.outcome == "regressed" and TWO_OF_EIGHT in check.notes[0]
    comparison = unstall.compare(part, whole)
    assert [(entry.rank, entry.value) for entry in comparison.rankings[0].entries] == [
        (1, approx(320)),
        (None, approx(80)),
    ]
    assert TWO_OF_EIGHT in comparison.notes[0]
    history = unstall.History(tmp_path / "history")
    history.add(whole, part)
    trends = history.trends()
    assert [point.value for point in trends.series[0].points] == [approx(320)] and "ranks 2-7" in trends.notes[0]
    assert all("ranks 2-7" in unstall.render(trends, form) for form in ("text", "html"))
    assert unstall.check(write_job(tmp_path / "next", range(8)), history).gates[0].baseline == approx(320)


def test_a_history_with_the_batches_of_one_rank_is_read_as_of_all(tmp_path):
    history = unstall.History(tmp_path / "history")
    history.add(write_job(tmp_path / "run", range(4), 4))
    [path] = history.path.glob("*.results.json")
    stored = json.loads(path.read_text())
    del stored["results"][0]["missing_ranks"]
    stored["results"][0]["observations"][0]["values"]["batches_per_second"] = 10
    path.write_text(json.dumps(stored))
    history.add(write_job(tmp_path / "later", range(4), 4))
    assert [point.value for point in history.trends(metric="batches_per_second").series[0].points] == approx([40, 40])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "world_size"),
    [
        ({"RANK": "1", "WORLD_SIZE": "8"}, 8),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "8"}, 8),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "8"}, 8),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),
    ],
    ids=["torchrun", "mpirun", "srun", "a batch script"],
)
def test_the_size_of_the_job_is_recorded(recorded, monkeypatch, variables, world_size):
    def train():
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        list(unstall.watch([[1]] * 9))

    report = recorded(train)
    assert (report.world_size, len(report.missing_ranks)) == (world_size, (world_size or 1) - 1)
