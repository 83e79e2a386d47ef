"""The arithmetic of an emulation: who reads what, what is due when, and how long it takes."""

import itertools
import math
import statistics
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from unstall.emulate.order import Order, permuted

from unstall.emulate import cautions, delays, find_max, needs, schedule
from unstall.emulate.config.workload import (
    Checkpoint,
    Column,
    Dataset,
    Evaluation,
    Parquet,
    Reader,
    Storage,
    Time,
    Train,
    Workflow,
    Workload,
)
from unstall.emulate.data import reading, sizes
from unstall.emulate.ranks import Ranks

SHUFFLES = st.sampled_from(["off", "seed"])


def workload(files, per_file=1, batch=1, **reader):
    dataset = Dataset(num_files_train=files, num_samples_per_file=per_file)
    return Workload(dataset=dataset, reader=Reader(batch_size=batch, **reader))


def samples(order, epoch=1):
    return [sample for batch in order.batches(epoch, range(order.steps)) for sample in batch]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(1, 40), st.integers(1, 7), st.integers(1, 5), st.integers(1, 5), SHUFFLES, SHUFFLES)
def test_every_rank_takes_the_same_steps_and_reads_no_sample_twice(files, per_file, batch, ranks, by_file, by_sample):
    plan = workload(files, per_file, batch, file_shuffle=by_file, sample_shuffle=by_sample)
    total = files * per_file
    read = [samples(Order(plan, "train", rank, ranks)) for rank in range(ranks)]
    assert {len(set(own)) for own in read} == {len(own) for own in read} == {total // batch // ranks * batch}
    assert set().union(*read) <= set(range(total))
    if total % (batch * ranks) == 0:
        assert [sorted(own) for own in read] == np.arange(total).reshape(ranks, -1).tolist()


def test_a_shuffle_follows_the_seed_and_the_epoch():
    plan = workload(500, sample_shuffle="seed")
    order, fixed = (Order(replace(plan, train=Train(seed_change_epoch=one)), "train", 0, 1) for one in (True, False))
    assert samples(order, 1) == samples(order, 1) != samples(order, 2)
    assert samples(fixed, 1) == samples(fixed, 2)
    assert abs(np.corrcoef(samples(order), range(500))[0, 1]) < 0.15
    assert np.mean(np.abs(np.diff(samples(order))) == 1) < 0.02


def test_a_shuffle_of_files_keeps_their_samples_in_order():
    files = np.reshape(samples(Order(workload(20, 5, file_shuffle="seed"), "train", 0, 1)), (20, 5))
    assert (np.diff(files) == 1).all() and sorted(files[:, 0]) == list(range(0, 100, 5)) != list(files[:, 0])


@pytest.mark.parametrize(("root", "warns"), [("./", True), ("s3://bucket", False)])
def test_only_local_files_may_come_from_the_page_cache(root, warns):
    plan = replace(workload(8), storage=Storage(storage_root=root))
    assert any("page cache" in caution for caution in cautions.of(plan, Ranks())) == warns


@pytest.mark.parametrize(("stdev", "warns"), [(0, False), (50_000, False), (500_000, True), (68_341_808, True)])
def test_the_size_of_a_dataset_allows_for_a_wide_spread(stdev, warns):
    dataset = Dataset(format="npy", num_files_train=20_000, record_length_bytes=1e5, record_length_bytes_stdev=stdev)
    drawn = sum(map(math.prod, map(sizes.shapes(dataset), range(20_000))))
    assert sizes.dataset_bytes(dataset, "train") == pytest.approx(drawn, rel=0.1)
    assert any("stdev" in caution for caution in cautions.of_workload(Workload(dataset=dataset), 1)) == warns


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"format": "jpeg"}, 560_000),
        ({"format": "npz", "num_samples_per_file": 4}, 4_000_000),
        ({"format": "tfrecord", "num_samples_per_file": 4}, 1_000_000),
        (
            {"format": "parquet", "parquet": Parquet(columns=(Column(name="a", size=5), Column(name="b", read=False)))},
            20,
        ),
    ],
)
def test_the_rate_to_plan_for_is_that_of_the_stored_bytes(keys, expected):
    plan = Workload(dataset=Dataset(record_length_bytes=1e6, **keys), reader=Reader(data_loader="builtin"))
    assert reading.bytes_per_sample(plan) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("train", "keys", "warns"),
    [
        (True, {}, False),
        (True, {"checkpoint_after_epoch": 2}, True),
        (False, {}, True),
        (False, {"num_checkpoints_read": 1}, False),
    ],
)
def test_checkpointing_without_a_checkpoint_is_pointed_out(train, keys, warns):
    plan = Workload(workflow=Workflow(train=train, checkpoint=True), checkpoint=Checkpoint(**keys))
    assert any("no checkpoint" in caution for caution in cautions.of_workload(plan, 1)) == warns


@pytest.mark.parametrize(("folder", "modules"), [("saved", []), ("s3://bucket/saved", ["s3fs"])])
def test_checkpoints_in_a_bucket_need_its_library(folder, modules):
    only, place = Workflow(train=False, checkpoint=True), Checkpoint(checkpoint_folder=folder)
    plan = Workload(framework="pytorch", workflow=only, checkpoint=place)
    assert [library.module for library in needs.libraries(plan)] == modules


def test_billions_of_samples_are_shuffled_without_a_list_of_them():
    places = permuted(np.arange(10_000), 5 * 10**9, seed=1)
    assert len(set(places.tolist())) == 10_000 and places.mean() == pytest.approx(2.5e9, rel=0.03)


@pytest.mark.parametrize(
    ("checkpoint", "saves"),
    [
        (Checkpoint(checkpoint_after_epoch=2, epochs_between_checkpoints=2), [(2, 9), (4, 9)]),
        (Checkpoint(steps_between_checkpoints=3), [(epoch, step) for epoch in range(1, 6) for step in (3, 6)]),
        (Checkpoint(checkpoint_after_epoch=6), []),
    ],
)
def test_checkpoints_come_when_due(checkpoint, saves):
    plan = replace(workload(16), workflow=Workflow(checkpoint=True), train=Train(epochs=5), checkpoint=checkpoint)
    assert (schedule.saves(plan, ranks=2), schedule.loads(plan)) == (saves, [])


def test_evaluations_come_when_due():
    plan = Workload(
        workflow=Workflow(evaluation=True), evaluation=Evaluation(eval_after_epoch=2, epochs_between_evals=3)
    )
    assert [epoch for epoch in range(1, 10) if schedule.evaluates(plan, epoch)] == [2, 5, 8]


@pytest.mark.parametrize(
    ("time", "mean", "stdev"),
    [
        (Time(mean=0.3), 0.3, 0),
        (Time(mean=1, stdev=0.1), 1, 0.1),
        (Time(stdev=1), 0.798, 0.603),
        (Time(type="uniform", min=1, max=3), 2, 0.577),
        (Time(type="gamma", shape=4, scale=0.5), 2, 1),
        (Time(type="exponential", scale=2), 2, 2),
        (Time(type="poisson", lam=4), 4, 2),
    ],
)
def test_times_follow_their_distribution(time, mean, stdev):
    drawn = list(itertools.islice(delays.draws(time, 1), 20_000))
    assert (statistics.fmean(drawn), statistics.pstdev(drawn)) == pytest.approx((mean, stdev), rel=0.03)


def test_steps_take_their_time_although_sleeps_overshoot(monkeypatch):
    now, late = [0.0], itertools.cycle([0.000_08] * 99 + [0.003])

    def clock():
        now[0] += 1e-6
        return now[0]

    monkeypatch.setattr(delays, "perf_counter", clock)
    monkeypatch.setattr(delays.time, "sleep", lambda seconds: now.append(now.pop() + seconds + next(late)))
    accelerator, sleeper = delays.Accelerator(), delays.Sleeper()
    for step in (lambda: accelerator.compute(now[0], 0.0005), lambda: sleeper.sleep(0.0005)):
        began = now[0]
        for _ in range(2000):
            step()
        assert now[0] - began == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("most", [1, 5, 64])
def test_the_search_finds_the_last_count_that_passes(most):
    for limit in range(70):
        tried = []
        assert find_max.largest(lambda count: tried.append(count) or count <= limit, most) == min(limit, most)  # noqa: B023
        assert len(tried) <= 12 and max(tried) <= min(max(2 * limit, 1), most)
