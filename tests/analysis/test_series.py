"""Loaders that are made again and again are counted whole: when recorded, when followed, and when compared."""

import pytest
from pytest import approx
from synthetic import TRAINS, Synthetic

import unstall
from unstall.live.follower import Follower
from unstall.runfile.codes import CallFlag


def test_a_recorded_series_is_one_loader(recorded):
    def train():
        for loader in [unstall.watch([[1, 2]] * 3) for _ in range(40)]:
            list(loader)

    assert [(loader.batches, loader.epoch_count) for loader in recorded(train).loaders] == [(120, 40)]


def test_a_series_is_one_row_while_it_runs(tmp_path):
    run, follower = Synthetic(tmp_path), Follower(tmp_path, 1)
    for number in range(1000):
        run.epoch(run.source("Shard", key=f"0123abcd.{number}.Shard.False"), [1] * 2, step=3)
        if number in (0, 1, 2, 3, 100, 500, 999):
            run.writer.flush()
            status = follower.read()
    [loader] = status.loaders
    assert (loader.name, loader.totals.batches, loader.rates.wait_fraction) == ("Shard", 2000, approx(0.25))


def compared_rate_and_notes(folder, loaders):
    """Each loader is its batches, its milliseconds for each, and its flags. Each comes from a place of its own."""
    run = Synthetic(folder)
    for number, (batches, cycle, flags) in enumerate(loaders):
        run.epoch(run.source(f"part {number}"), [cycle - 1] * batches, step=1, flags=flags)
    comparison = unstall.compare(run.close(), metric="batches_per_second")
    return comparison.rankings[0].entries[0].value, " ".join(comparison.notes)


@pytest.mark.parametrize(("count", "flags"), [(2, TRAINS), (20, TRAINS), (3, 0), (20, 0)])
def test_a_run_is_compared_by_all_that_it_trains_on(tmp_path, count, flags):
    rate, notes = compared_rate_and_notes(tmp_path, [(20, 10, flags), *[(20, 30, flags)] * (count - 1)])
    assert rate == approx(1000 * count / (30 * count - 20)) and "taken as one" in notes


def test_batches_that_may_be_for_training_are_not_left_out_in_silence(tmp_path):
    rate, notes = compared_rate_and_notes(tmp_path, [(20, 10, 0), (20, 30, 0)])
    assert rate == approx(100) and "20 of the 40 batches" in notes


def test_evaluation_is_not_pooled(tmp_path):
    loaders = [(20, 10, TRAINS), (90, 30, CallFlag.PROBED | CallFlag.NO_GRAD)]
    assert compared_rate_and_notes(tmp_path, loaders) == (approx(100), "")
