"""Loaders that are made again and again are counted whole, and judged on all their batches."""

import pytest
from pytest import approx
from support import profile, write
from synthetic import MS, TRAINS, Synthetic

import unstall
from unstall.live.follower import Follower
from unstall.runfile.codes import CallFlag, CallKind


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
        run.epoch(slot(run, 2 * fold + 1), [9] * 2, step=1, flags=CallFlag.PROBED | CallFlag.NO_GRAD)
    report = unstall.load(run.close())
    assert figures(report) == ("compute-bound", [30, 10]) and [one.role for one in report.loaders] == ["train", "eval"]


@pytest.mark.parametrize("ending", [CallKind.RELEASED, CallKind.EXHAUSTED, None])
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
        run.call(source, epoch, CallKind.BATCH, 5, 5, 4)
    for source, epoch in opened:
        run.call(source, epoch, CallKind.EXHAUSTED, 0)
    report = unstall.load(run.close())
    assert figures(report) == ("input-bound", [200]) and report.wait_fraction == approx(0.5, abs=0.01)
    assert report.loaders[0].seconds == approx(2)


def test_short_loaders_with_names_of_their_own_get_a_verdict_together(tmp_path):
    run = Synthetic(tmp_path)
    for number in range(20):
        run.epoch(run.source(f"shard {number}"), [1 if number else 9] * 4, step=19)
    assert figures(unstall.load(run.close())) == ("compute-bound", [4] * 20)


def named(run, name):
    return run.source(name, key=f"0123abcd.0.{name}.None")


@pytest.mark.parametrize(
    ("names", "batches", "rows"),
    [
        ([f"shard-{number}" for number in range(100)], 4, {"shard-*": 400}),
        ([f"shard-{number}" for number in range(20)], 30, {"shard-*": 600}),
        (["ant", "bee", "cat", "dog"], 4, {"series of loaders": 16}),
        (["ant", "bee", "cat", "dog"], 30, {"ant": 30, "bee": 30, "cat": 30, "dog": 30}),
    ],
)
def test_names_keep_apart_only_a_few_long_loaders(tmp_path, names, batches, rows):
    run = Synthetic(tmp_path)
    for name in names:
        run.epoch(named(run, name), [1] * batches, step=9)
    assert {one.name: one.batches for one in unstall.load(run.close()).loaders} == rows


def compared(folder, loaders):
    """Each loader is its batches, its milliseconds for each, and its flags. Each comes from a place of its own."""
    run = Synthetic(folder)
    for number, (batches, cycle, flags) in enumerate(loaders):
        run.epoch(run.source(f"part {number}"), [cycle - 1] * batches, step=1, flags=flags)
    comparison = unstall.compare(run.close(), metric="batches_per_second")
    return comparison.rankings[0].entries[0].value, " ".join(comparison.notes)


@pytest.mark.parametrize(("count", "flags"), [(2, TRAINS), (50, TRAINS), (3, 0), (50, 0)])
def test_a_run_is_compared_by_all_that_it_trains_on(tmp_path, count, flags):
    rate, notes = compared(tmp_path, [(20, 10, flags), *[(20, 30, flags)] * (count - 1)])
    assert rate == approx(1000 * count / (30 * count - 20), rel=0.01) and "taken as one" in notes


def test_batches_that_may_be_for_training_are_not_left_out_in_silence(tmp_path):
    rate, notes = compared(tmp_path, [(20, 10, 0), (20, 30, 0)])
    assert rate == approx(100, rel=0.01) and "20 of the 40 batches" in notes


def test_evaluation_is_not_pooled(tmp_path):
    assert compared(tmp_path, [(20, 10, TRAINS), (90, 30, CallFlag.PROBED | CallFlag.NO_GRAD)]) == (
        approx(100, rel=0.01),
        "",
    )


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
