"""`check`: its outcomes on results with known figures, and its exit status."""

import random

import pytest
from built_results import MACHINE, STEADY_RATES, build_result
from in_process import call_cli
from support import TESTS

import unstall
from unstall.comparison.gate import GateRules, check_results, is_conclusive
from unstall.comparison.selection import select_by_name

RATE, FIRST_BATCH, MEMORY = "steady_samples_per_second", "first_batch_seconds", "peak_memory_bytes"


def check(baseline, candidate, **rules):
    return check_results([candidate], [baseline], GateRules(**rules), from_history=False)


def check_interleaved(candidate, baseline=(), **rules):
    sides = (("a", dict(baseline)), ("b", candidate))
    return check(
        *(build_result(name, **{"rates": [100] * 5, **fields}, session_id="s") for name, fields in sides), **rules
    )


def test_rates_of_false_alarms_and_of_catches_on_a_machine_whose_speed_halves():
    noise = random.Random(0)

    def side(blur, **fields):
        rates, speeds = [noise.gauss(100, 3) for _ in range(10)], [noise.uniform(0.5, 1) for _ in range(10)]
        return build_result("a" + str(noise.random()), rates, speeds, blur=blur, **fields)

    same = [check(side(1, session_id="s"), side(1, session_id="s")) for _ in range(300)]
    slowed = [check(side(1, session_id="s"), side(1.2, session_id="s")) for _ in range(100)]
    separate = [check(side(1), side(1)) for _ in range(300)]
    assert sum(result.outcome == "regressed" for result in same + separate) <= 3
    assert sum(result.outcome == "regressed" and result.stages[0].name == "blur" for result in slowed) >= 90
    assert sum(result.low < 1 / 1.1 - 1 < result.high for result in slowed) >= 95


@pytest.mark.parametrize(
    ("changes", "outcome", "metric"),
    [
        ({}, "unchanged", RATE),
        ({"blur": 1.03}, "unchanged", RATE),
        ({"blur": 1.5}, "regressed", RATE),
        ({"blur": 0.5}, "improved", RATE),
        ({"first_batch": 0.3}, "regressed", FIRST_BATCH),
        ({"first_batch": 0.3, "blur": 1.3}, "regressed", RATE),
        ({"memory": 1.3e9, "blur": 0.5}, "regressed", MEMORY),
        ({"memory": 0.5e9}, "improved", MEMORY),
        ({"memory": 2e9, "kind": "run"}, "unchanged", RATE),
        ({"rates": [60, 140, 90, 80, 110]}, "inconclusive", RATE),
        ({"rates": [70] * 5, "machine": {**MACHINE, "cpu": "two"}}, "inconclusive", RATE),
        ({"speeds": [0.5] * 5, "first_batch": 0.2}, "inconclusive", RATE),
        ({"speeds": [0.6] * 5}, "inconclusive", RATE),
        ({"blur": 3, "missing_ranks": (1,)}, "inconclusive", RATE),
    ],
)
def test_outcomes_between_sessions(changes, outcome, metric):
    result = check(build_result("a", STEADY_RATES), build_result("a", **{"rates": STEADY_RATES[::-1], **changes}))
    assert (result.outcome, result.metric) == (outcome, metric)


@pytest.mark.parametrize(
    ("candidate", "thresholds", "outcome"),
    [
        ({"rates": [96] * 5}, {}, "unchanged"),
        ({"rates": [95.2] * 5}, {}, "inconclusive"),
        ({"rates": [94.9] * 5}, {}, "regressed"),
        ({"rates": [94.9] * 5}, {"": 0.1}, "unchanged"),
        ({"rates": [105.1] * 5}, {}, "improved"),
        ({"rates": [96, 98, 100, 102, 104]}, {}, "unchanged"),
        ({"rates": [92, 96, 100, 104, 108]}, {}, "inconclusive"),
        ({"first_batch": 0.123}, {}, "unchanged"),
        ({"first_batch": 0.127}, {"": 0.5}, "regressed"),
        ({"first_batch": 0.127}, {FIRST_BATCH: 0.5}, "unchanged"),
        ({"memory": 1.09e9}, {}, "unchanged"),
        ({"memory": 1.11e9}, {}, "regressed"),
    ],
)
def test_thresholds(candidate, thresholds, outcome):
    assert check_interleaved(candidate, thresholds=thresholds).outcome == outcome


def test_a_tiny_first_batch_or_memory_may_double():
    result = check_interleaved({"first_batch": 0.005, "memory": 3e6}, {"first_batch": 0.002, "memory": 1e6})
    assert [gate.outcome for gate in result.gates] == ["unchanged"] * 3


def test_a_regression_names_its_size_and_its_stage():
    result = check_interleaved({"blur": 1.5})
    assert result.reason == (
        "Throughput went from 100 samples/s to 80 samples/s: -20% (-20% to -20%). "
        "The stage that grew most is blur (data.py:7)."
    )
    assert "| blur | data.py:7 | 5 ms | 7.5 ms | +25% |" in unstall.render(result, "markdown")
    assert "the 99% interval" in unstall.render(result, "html")


def test_the_change_of_the_means_is_shown_beside_the_one_without_an_odd_round():
    result = check_interleaved({"rates": [80] * 5}, {"rates": [100] * 4 + [50]})
    assert "90 samples/s to 80 samples/s: -11%. Allowing for the machine's noise, it is -20%" in result.reason
    assert "| 90 | 80 | -11% | -20% |" in unstall.render(result, "markdown")
    assert "without noise" not in unstall.render(check_interleaved({"rates": [80] * 5}))


def test_a_result_that_is_its_own_baseline_says_so():
    result, twin = build_result("a", STEADY_RATES), build_result("a", STEADY_RATES)
    assert "a was held against itself" in unstall.render(check(result, result))
    assert check(result, twin).notes == ()


def test_another_machine_is_flagged_and_can_be_accepted():
    baseline = build_result("a", STEADY_RATES)
    host, cpu = (build_result("a", STEADY_RATES, blur=2, machine={**MACHINE, key: "other"}) for key in ("host", "cpu"))
    results = [check(baseline, host), check(baseline, cpu), check(baseline, cpu, any_machine=True)]
    assert [result.outcome for result in results] == ["regressed", "inconclusive", "regressed"]
    assert all(result.other_machine for result in results) and not check(baseline, baseline).other_machine


def test_the_halves_of_a_sweep_are_matched_by_their_other_settings():
    old = [build_result(f"make v=old n={n}", [100 * n] * 3, session_id="s") for n in (1, 2)]
    new = [build_result(f"make v=new n={n}", [100 * n] * 3, blur=n, session_id="s") for n in (1, 2)]
    result = check_results(new, old, GateRules(), from_history=False)
    gates = [(gate.baseline_name, gate.outcome) for gate in result.gates if gate.metric == RATE]
    assert gates == [("make v=old n=1", "unchanged"), ("make v=old n=2", "regressed")]
    assert result.reason.startswith("make v=new n=2: Throughput")


def test_a_vast_growth_of_a_tiny_noisy_figure_is_a_regression():
    result = check_interleaved({"rates": [100] * 3, "memory": 5e8}, {"rates": [100] * 3, "memory": [8e3, 3e5, 5e4]})
    assert (result.outcome, result.metric) == ("regressed", MEMORY) and "while iterating" in result.reason


def test_another_scenario_is_no_baseline():
    with pytest.raises(unstall.UnstallError, match="the run has a in cold"):
        check(build_result("a", STEADY_RATES, scenario="warm"), build_result("a", STEADY_RATES, scenario="cold"))


@pytest.mark.parametrize("name", ["old/a.py:make", "./old/a.py:make", "old/a.py", "old/../old/a.py:make"])
def test_a_side_may_be_named_by_any_path_to_its_file(name):
    results = [build_result(path, [1], settings={"factory": path}) for path in ("old/a.py:make", "new/a.py:make")]
    assert select_by_name(results, name) == results[:1]


@pytest.mark.parametrize(("workers", "outcome"), [(None, "inconclusive"), (4, "regressed")])
def test_slower_cores_explain_a_loss_unless_the_candidate_has_other_workers(workers, outcome):
    quiet = {"rates": [100, 104, 98, 101, 99, 100], "speeds": [0.99, 1, 1.01, 1, 0.99, 1]}
    slowed = {"rates": [99, 100, 103, 100, 101, 98], "speeds": [0.75, 0.76, 0.74, 0.75, 0.76, 0.75]}
    assert check_interleaved({**slowed, "figures": {"workers": workers}}, quiet).outcome == outcome


@pytest.mark.parametrize(
    ("candidate", "conclusive"),
    [
        ({"rates": [100] * 3}, True),
        ({"rates": [50, 51, 49]}, True),
        ({"rates": []}, True),
        ({"rates": [90, 100, 110]}, False),
        ({"rates": [78, 80, 82]}, False),
        ({"rates": [100] * 3, "memory": [1e9, 2e9, 3e9]}, False),
    ],
)
def test_whether_a_benchmark_needs_more_rounds(candidate, conclusive):
    results = [build_result("a", [100] * 3, session_id="s"), build_result("b", session_id="s", **candidate)]
    assert is_conclusive(results) is conclusive


def test_long_names_leave_the_metrics_whole():
    name = "../base/loaders.py:make_loader num_workers=4"
    baseline, candidate = (
        build_result("a", [100_000] * 5, session_id="s"),
        build_result(name, [90_000] * 5, session_id="s"),
    )
    lines = unstall.render(check(baseline, candidate)).splitlines()
    assert f"  {name}:" in lines and any(line.startswith(f"  {RATE}  ") for line in lines)


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("both.csv --against old", 3, "REGRESSED"),
        ("both.csv:old --against both.csv:new --markdown", 0, "**IMPROVED**"),
        ("both.csv --against old --threshold 50%", 0, "UNCHANGED"),
        ("both.csv --against old --threshold top1=50% --threshold 1%", 0, "UNCHANGED"),
        ("both.csv --against old --threshold 5", 2, "would be 500%"),
        ("both.csv --against old --threshold 5% --threshold 6%", 2, "given twice"),
        ("both.csv --against nope", 2, "Or name one of those in both.csv: old, new."),
    ],
)
def test_the_command(tmp_path, arguments, status, text):
    (tmp_path / "both.csv").write_text("name,top1\nold,0.90\nold,0.91\nold,0.92\nnew,0.70\nnew,0.71\nnew,0.72\n")
    output = call_cli("check", *arguments.split(), "--metric", "top1:higher", cwd=tmp_path)
    assert output.returncode == status and text in output.stdout + output.stderr


def test_a_configuration_that_failed_does_not_pass():
    output = call_cli("check", "benchmark-1", "--against", "sleepy", cwd=TESTS / "fixtures")
    assert output.returncode == 1 and output.stdout.startswith("INCONCLUSIVE") and "no such shard" in output.stderr


def test_single_values_need_a_stated_noise():
    old, new = ([{"name": "model", "bytes": size}] for size in (100, 120))
    outcomes = [unstall.check(new, old, metric="bytes:lower", noise=noise).outcome for noise in (None, 0, 0.3)]
    assert outcomes == ["inconclusive", "regressed", "inconclusive"]
    from_zero = unstall.check([{"name": "a", "n": 3}], [{"name": "a", "n": 0}], metric="n:lower", noise=0)
    assert (from_zero.outcome, from_zero.change) == ("regressed", None)
