"""The statistics behind a comparison, against values from tables and worked by hand."""

import math

import pytest
from built_results import STEADY_RATES, build_result

from unstall.common import intervals
from unstall.comparison.change import estimate_change
from unstall.comparison.differences import find_differences, find_stage_changes
from unstall.runfile.results import PEAK_MEMORY, STEADY_RATE


@pytest.mark.parametrize(
    ("confidence", "freedom", "value"),
    [(0.95, 1, 12.706), (0.95, 2, 4.303), (0.99, 4, 4.604), (0.99, 29, 2.756), (0.95, 10**6, 1.972)],
)
def test_t_values_match_the_tables(confidence, freedom, value):
    assert intervals.t_value(confidence, freedom) == pytest.approx(value, abs=0.001)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], (None, None, None)),
        ([5], (5, None, None)),
        ([-1, 0, 1], (0, -4.3027 / 3**0.5, 4.3027 / 3**0.5)),
        ([1, 2, 4], (7 / 3, 7 / 3 / 5.5950, 7 / 3 * 5.5950)),
    ],
)
def test_mean_interval(values, expected):
    assert intervals.mean_interval(values) == pytest.approx(expected, abs=0.002)


def test_a_trimmed_mean_ignores_an_outlier():
    assert intervals.estimate_mean([1, 2, 3, 4, 100], 0.95, trimmed=True) == pytest.approx((3, 3.513), rel=1e-3)


@pytest.mark.parametrize(
    ("first", "second", "margin"),
    [([1, 2, 3], [4, 5, 6], 2.267), ([1, 2, 3], [9], 4.968), ([1], [2], None), ([1, 1], [2, 2], 0)],
)
def test_margin_of_a_difference(first, second, margin):
    assert intervals.difference_margin(first, second, 0.95) == pytest.approx(margin, abs=0.002)


def test_difference_at_equal_x_removes_the_common_slope():
    first, second = [(0, 0.1), (1, 1.8), (2, 4.1)], [(1, 5), (2, 7), (3, 9)]
    assert intervals.difference_at_equal_x(first, second, 0.95) == pytest.approx((3, 0.4309), rel=1e-3)
    assert intervals.difference_at_equal_x([(1, 1), (1, 2)], [(1, 3), (1, 4)], 0.95) is None


def log_bounds(baseline, candidate, **options):
    change = estimate_change(baseline, candidate, STEADY_RATE, 0.99, **options)
    return math.log1p(change.low), math.log1p(change.high)


@pytest.mark.parametrize(
    ("baseline", "candidate", "bounds"),
    [
        ({"session_id": "s"}, {"session_id": "s", "memory": 1}, (-0.005, 0.005)),
        ({}, {}, (-0.03, 0.03)),
        ({}, {"rates": [100]}, (-0.18, 0.18)),
        ({}, {"figures": {"core_speed": None}}, (-0.73, 0.73)),
        ({"figures": {"cpu_share": 0.1}}, {"figures": {"core_speed": None}}, (-0.1, 0.1)),
        ({}, {"figures": {"core_speed": 0.5}}, (-0.03, 0.03 + math.log(2))),
        ({}, {"figures": {"core_wait_share": 0.5}}, (-0.03, 0.03 + math.log(2))),
        ({}, {"figures": {"core_speed": 2}}, (-0.03 - math.log(2), 0.03)),
    ],
)
def test_the_interval_allows_for_what_the_machine_may_have_done(baseline, candidate, bounds):
    sides = ([build_result("a", **{"rates": [100] * 3, **fields})] for fields in (baseline, candidate))
    assert log_bounds(*sides) == pytest.approx(bounds)


def test_stated_noise_replaces_the_drift_and_many_sessions_shrink_it():
    sessions = [build_result("a", [100] * 3) for _ in range(12)]
    assert log_bounds(sessions[:1], sessions[1:2], noise=0.1) == pytest.approx((-math.log(1.1), math.log(1.1)))
    assert log_bounds(sessions[:6], sessions[11:]) == pytest.approx((-0.015, 0.015))
    assert log_bounds(sessions[:11], sessions[11:]) == pytest.approx((-0.005, 0.005))


def test_the_scatter_between_sessions_counts_more_than_that_within_them():
    sessions = [build_result("a", [rate] * 20) for rate in (90, 110, 90, 110, 100)]
    low, high = log_bounds(sessions[:4], sessions[4:])
    assert (high - low) / 2 == pytest.approx(5.841 * 0.11586 * 1.25**0.5 + 0.021, rel=1e-3)


def test_memory_changes_linearly_and_never_by_less_than_all_of_it():
    baseline = [build_result("a", [100] * 2, memory=[1e6, 3e6])]
    change = estimate_change(baseline, [build_result("a", [100] * 2, memory=[5e5, 1.5e6])], PEAK_MEMORY, 0.99)
    assert (change.size, change.low, change.interleaved) == (pytest.approx(-0.5, abs=1e-6), -1, False)


@pytest.mark.parametrize("session", [{}, {"session_id": "s"}])
def test_a_stage_that_moved_has_both_costs_and_its_share_of_the_change(session):
    baseline, candidate = (build_result("a", [100] * 4, blur=blur, **session) for blur in (1, 1.5))
    (stage,) = find_stage_changes([baseline], [candidate])
    assert (stage.name, stage.location) == ("blur", "data.py:7")
    assert (stage.baseline_seconds, stage.seconds, stage.change) == pytest.approx((0.005, 0.0075, 0.25))
    assert find_stage_changes([baseline], [build_result("a", [100] * 4, blur=1.03, **session)]) == ()


def test_a_setting_that_only_one_side_has_differs_only_for_the_same_factory():
    def differing(factory):
        baseline = build_result("a", STEADY_RATES, settings={"factory": "f", "n": 1}, commit="0123456789abcdef")
        candidate = build_result("a", STEADY_RATES, settings={"factory": factory}, machine={})
        return [(item.kind, item.name, item.baseline, item.value) for item in find_differences(baseline, candidate)]

    assert differing("f") == [("setting", "n", 1, None), ("version", "commit", "0123456789ab", None)]
    assert differing("g")[:-1] == [("setting", "factory", "f", "g")]
