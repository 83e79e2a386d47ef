"""Loaders that are made again and again are counted whole, and judged on all their batches."""

import pytest
from pytest import approx
from support import profile, write
from synthetic import MS, TRAINS, Synthetic

import unstall
from unstall.model.codes import Call, Seen
from unstall.monitor.follower import Follower


def slot(run, number, **fields):
    return run.source("Shard", **{"key": f"0123abcd.{number}.Shard.False", **fields})


def figures(report):
    return report.verdict, [loader.batches for loader in report.loaders]


@pytest.mark.parametrize(("count", "batches"), [(300, 4), (300, 1), (5, 40), (4, 2)])
@pytest.mark.parametrize(("wait", "verdict"), [(10, "input-bound"), (1, "compute-bound")])
def test_a_series_is_one_loader(tmp_path, count, batches, wait, verdict):
    run = Synthetic(tmp_path)
    for source in [slot(run, number) for number in range(count)] * 2:
        run.epoch(source, [wait] * batches, step=20 - wait)
    report = unstall.load(run.close())
    assert figures(report) == (verdict, [2 * count * batches]) and report.wait_fraction == approx(wait / 20)


@pytest.mark.parametrize(
    "loaders",
    [
        [(20, {})] * 3,
        [(100, {}), (10, {}), (10, {}), (10, {})],
        [(20, {"num_workers": workers}) for workers in range(5)],
        [(20, {"batch_size": size}) for size in range(1, 6)],
    ],
    ids=["three splits", "training beside three test sets", "a sweep of workers", "a sweep of batch sizes"],
)
def test_splits_and_sweeps_stay_apart(tmp_path, loaders):
    run = Synthetic(tmp_path)
    for number, (batches, settings) in enumerate(loaders):
        run.epoch(slot(run, number, **settings), [1] * batches, step=9)
    assert figures(unstall.load(run.close()))[1] == [batches for batches, _ in loaders]


def test_the_folds_of_one_line_keep_their_roles(tmp_path):
    run = Synthetic(tmp_path)
    for fold in range(5):
        run.epoch(slot(run, 2 * fold), [1] * 6, step=19, flags=TRAINS)
        run.epoch(slot(run, 2 * fold + 1), [9] * 2, step=1, flags=Seen.PROBED | Seen.NO_GRAD)
    report = unstall.load(run.close())
    assert figures(report) == ("compute-bound", [30, 10]) and [one.role for one in report.loaders] == ["train", "eval"]


@pytest.mark.parametrize("ending", [Call.RELEASED, Call.EXHAUSTED, None])
@pytest.mark.parametrize("kept", [False, True])
def test_the_step_that_follows_a_loader_of_one_batch_counts(tmp_path, ending, kept):
    run = Synthetic(tmp_path)
    for step in range(50):
        run.epoch(slot(run, step * kept), [1], step=0, ending=ending)
        run.now += 19 * MS
    report = unstall.load(run.close())
    assert figures(report) == ("compute-bound", [50]) and report.loaders[0].seconds == approx(1)


def test_loaders_that_are_read_in_turn_count_each_second_once(tmp_path):
    run = Synthetic(tmp_path)
    opened = [(slot(run, number), next(run.ids)) for number in range(10)]
    for source, epoch in opened * 20:
        run.call(source, epoch, Call.BATCH, 5, 5, 4)
    for source, epoch in opened:
        run.call(source, epoch, Call.EXHAUSTED, 0)
    report = unstall.load(run.close())
    assert figures(report) == ("input-bound", [200]) and report.wait_fraction == approx(0.5, abs=0.01)
    assert report.loaders[0].seconds == approx(2)


def test_short_loaders_with_names_of_their_own_get_a_verdict_together(tmp_path):
    run = Synthetic(tmp_path)
    for number in range(20):
        run.epoch(run.source(f"shard {number}"), [1 if number else 9] * 4, step=19)
    assert figures(unstall.load(run.close())) == ("compute-bound", [4] * 20)


def test_a_series_is_one_row_while_it_runs(tmp_path):
    run, follower = Synthetic(tmp_path), Follower(tmp_path, 1)
    for number in range(5000):
        run.epoch(slot(run, number), [1] * 2, step=3)
        if number in (0, 1, 2, 3, 100, 2500, 4999):
            run.writer.flush()
            status = follower.read()
    [loader] = status.loaders
    assert (loader.name, loader.totals.batches, loader.rates.wait_fraction) == ("Shard", 10_000, approx(0.25))


PROGRAM = """
    import time, unstall

    def shard(batches):
        for _ in range(batches):
            time.sleep(0.001)
            yield [1, 2]

    for loader in [unstall.watch(shard(3)) for _ in range(40)]:
        for batch in loader:
            pass
"""


def test_a_recorded_series(tmp_path):
    profile(tmp_path / "run", write(tmp_path / "train.py", PROGRAM))
    assert figures(unstall.load(tmp_path / "run")) == ("input-bound", [120])
