"""The replay against pipelines whose time can be worked out by hand. benchmarks/what_if.py tries it on real ones."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from synthetic import Synthetic

import unstall
from unstall.analysis.what_if.replay import Pipeline, replay_seconds

FREE = dict.fromkeys(("send", "receive", "receive_delay", "freeing", "sharing", "opening", "launch", "start_up"), 0)
BASE = Pipeline(
    epochs=(400,),
    work=np.array([0.08]),
    work_cores=1,
    step=np.array([0.01]),
    step_on_cpu=0,
    step_cores=1,
    workers=2,
    shutdown=0,
    cores=4,
    **FREE,
)


@pytest.mark.parametrize(
    ("change", "per_batch"),
    [
        ({"workers": 0}, 0.09),
        ({}, 0.04),
        ({"workers": 8}, 0.02),
        ({"workers": 8, "other_load": 8}, 0.04),
        ({"workers": 8, "work_cores": 0.01}, 0.01),
        ({"workers": 4, "usable_workers": 1}, 0.08),
        ({"workers": 4, "cores": 1, "step_on_cpu": 1}, 0.09),
        ({"work": np.array([0.001]), "receive": 0.03, "freeing": 0.01}, 0.05),
        ({"workers": 0, "background": True}, 0.08),
        ({"epochs": (10**7,)}, 0.04),
    ],
)
def test_the_slowest_part_sets_the_pace(change, per_batch):
    pipeline = replace(BASE, **change)
    assert replay_seconds(pipeline) / sum(pipeline.epochs) == approx(per_batch, rel=0.07)


@pytest.mark.parametrize("epochs", [5, 5000])
def test_persistent_workers_start_once(epochs):
    pipeline = replace(BASE, epochs=(20,) * epochs, launch=0.1, start_up=0.8)
    assert replay_seconds(pipeline) - replay_seconds(replace(pipeline, persistent=True)) == approx(epochs - 1)


def test_a_slow_batch_holds_up_the_rest_only_in_order():
    pipeline = replace(BASE, work=np.array([1.0] + [0.001] * 199), work_cores=0.01, workers=4)
    assert replay_seconds(pipeline) == approx(4 + 2, abs=0.15)
    assert replay_seconds(replace(pipeline, in_order=False)) == approx(4, abs=0.15)
    assert replay_seconds(replace(pipeline, prefetch=32)) == approx(4 + 1, abs=0.15)  # the very first cannot be hidden


costs = st.lists(st.floats(0, 0.1), min_size=1, max_size=9).map(np.array)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    costs,
    costs,
    st.integers(0, 9),
    st.integers(1, 3),
    st.booleans(),
    st.lists(st.integers(1, 30), min_size=1, max_size=3),
)
def test_no_replay_beats_the_steps_or_the_cores_or_loses_to_one_thread(work, step, workers, prefetch, in_order, epochs):
    change = {"workers": workers, "prefetch": prefetch, "in_order": in_order, "epochs": tuple(epochs)}
    seconds = replay_seconds(replace(BASE, work=work, step=step, **change)) / sum(epochs)
    if len(work) <= sum(epochs) >= len(step):
        assert max(step.mean(), work.mean() / BASE.cores) - 1e-9 <= seconds <= step.mean() + work.mean() + 1e-9


def predictions(folder, cores, **time):
    run = Synthetic(folder, cores=cores, cpu_limit=None)
    source = run.source(num_workers=0)
    run.epoch(source, [400] * 200, step=100)
    run.spend(source, "decode", **time)
    return {tuple(p.change.items()): p for p in unstall.load(run.close()).loaders[0].what_if}


def test_predictions_from_a_run(tmp_path):
    found = predictions(tmp_path, 2, cpu=80_000)
    expected = {
        (("num_workers", 0),): 8,
        (("num_workers", 1),): 10,
        (("num_workers", 2),): 20,
        (("stage", "decode"), ("speedup", 2)): 4 / 0.3,
        (("stage", "decode"), ("removed", True)): 40,
        (("cores", 4),): 8,
        (("accelerator_speedup", 2),): 4 / 0.45,
    }
    assert {change: found[change].samples_per_second for change in expected} == approx(expected, rel=0.03)
    assert 18 < found[("num_workers", 8),].samples_per_second < found[("num_workers", 2),].samples_per_second
    assert all(p.low < p.samples_per_second < p.high and p.caveat is None for p in found.values())
    assert (("num_workers", 16),) not in found


def test_more_workers_on_a_larger_machine_and_a_caveat_for_storage(tmp_path):
    found = predictions(tmp_path, 32, blocked=80_000)
    eight = found[("num_workers", 8),]
    assert (("num_workers", 64),) in found and eight.samples_per_second == approx(40, rel=0.05)
    assert eight.low < 20 and "storage" in eight.caveat
