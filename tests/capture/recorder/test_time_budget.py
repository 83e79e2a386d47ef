"""How often optional work may run."""

import pytest
from recorder_support import MS

from unstall.capture.budget import TimeBudget
from unstall.capture.sampler.thread_state import SamplingRate


def test_work_waits_until_its_cost_is_the_given_share(clock):
    budget = TimeBudget(0.01)
    assert budget.allows(clock.now)
    budget.spend(clock.now, 2 * MS)
    assert not budget.allows(clock.now + 200 * MS - 1) and budget.allows(clock.now + 200 * MS)


def test_the_share_shrinks_with_the_age_of_the_run_down_to_a_limit(clock):
    budget = TimeBudget(0.5, age_seconds=10, halved_after_seconds=10, max_slowdown=4)
    assert [budget.slowdown(clock.now + seconds * 10**9) for seconds in (0, 5, 99)] == [2, 2.5, 4]
    budget.spend(clock.now, MS)
    assert not budget.allows(clock.now + 4 * MS - 1) and budget.allows(clock.now + 4 * MS)


@pytest.mark.parametrize(("free_runs", "credit_ms", "runs"), [(0, 0, 1), (3, 0, 3), (0, 5, 3), (3, 5, 5)])
def test_a_grant_allows_runs_in_a_row_even_if_they_were_postponed(clock, free_runs, credit_ms, runs):
    budget = TimeBudget(0.01)
    budget.postpone(clock.now + 1)
    assert not budget.allows(clock.now)
    budget.grant(free_runs=free_runs, credit_ns=credit_ms * MS)
    for _ in range(runs):
        assert budget.allows(clock.now)
        budget.spend(clock.now, 2 * MS)
    assert not budget.allows(clock.now)


@pytest.mark.parametrize(
    ("rate", "sampled_ms", "slowdown"),
    [
        (SamplingRate(), 1599, 1),
        (SamplingRate(), 1600, 2),
        (SamplingRate(), 10**9, 50),
        (SamplingRate(worker_count=4), 800, 3),
        (SamplingRate(run_age_seconds=16), 0, 6),
    ],
)
def test_samples_thin_out_with_the_evidence_of_all_workers(rate, sampled_ms, slowdown):
    assert rate.slowdown(sampled_ms * MS) == slowdown
