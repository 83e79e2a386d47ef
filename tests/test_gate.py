"""`check`: its statistics on planted figures, and the command on real benchmarks."""

import json
import random
from dataclasses import replace

import pytest
from noise import despite_noise
from results import MACHINE, result
from support import TESTS, cli, profile, write

import unstall
from unstall.common import intervals
from unstall.comparison import choosing, gating

STEADY = [100, 101, 99, 100.5, 99.5]
SLEEPY = f"{TESTS / 'programs' / 'factories.py'}:sleepy"


def check(baseline, run, **rules):
    return gating.check([run], [baseline], gating.Rules(**rules), from_history=False)


@pytest.mark.parametrize(
    ("confidence", "freedom", "value"), [(0.95, 1, 12.706), (0.95, 2, 4.303), (0.99, 4, 4.604), (0.99, 29, 2.756)]
)
def test_student_s_t_is_that_of_the_tables(confidence, freedom, value):
    assert intervals.t_value(confidence, freedom) == pytest.approx(value, abs=0.001)


def test_rates_of_false_alarms_and_of_catches_on_a_machine_whose_speed_halves():
    noise = random.Random(0)

    def side(blur, **fields):
        rates, speeds = [noise.gauss(100, 3) for _ in range(10)], [noise.uniform(0.5, 1) for _ in range(10)]
        return result("a" + str(noise.random()), rates, speeds, blur=blur, **fields)

    same = [check(side(1, sitting="s"), side(1, sitting="s")) for _ in range(300)]
    slowed = [check(side(1, sitting="s"), side(1.2, sitting="s")) for _ in range(100)]
    apart = [check(side(1), side(1)) for _ in range(300)]
    assert sum(one.outcome == "regressed" for one in same + apart) <= 3
    assert sum(one.outcome == "regressed" and one.stages[0].name == "blur" for one in slowed) >= 90
    assert sum(one.low < 1 / 1.1 - 1 < one.high for one in slowed) >= 95


@pytest.mark.parametrize(
    ("changes", "outcome", "metric"),
    [
        ({}, "unchanged", "steady_samples_per_second"),
        ({"blur": 1.03}, "unchanged", "steady_samples_per_second"),
        ({"blur": 1.5}, "regressed", "steady_samples_per_second"),
        ({"blur": 0.5}, "improved", "steady_samples_per_second"),
        ({"first": 0.3}, "regressed", "first_batch_seconds"),
        ({"memory": 1.3e9, "blur": 0.5}, "regressed", "peak_memory_bytes"),
        ({"rates": [60, 140, 90, 80, 110]}, "inconclusive", "steady_samples_per_second"),
        (
            {"rates": [70] * 5, "speeds": [1] * 5, "machine": {**MACHINE, "cpu": "two"}},
            "inconclusive",
            "steady_samples_per_second",
        ),
        ({"speeds": [0.5] * 5, "first": 0.2}, "inconclusive", "steady_samples_per_second"),
        ({"speeds": [0.6] * 5}, "inconclusive", "steady_samples_per_second"),
    ],
)
def test_outcomes_between_sittings(changes, outcome, metric):
    found = check(result("a", STEADY), result("a", **{"rates": STEADY[::-1], **changes}))
    assert (found.outcome, found.metric) == (outcome, metric)


def test_the_screen_tells_the_change_of_the_means_from_the_one_without_an_odd_round():
    before, after = result("a", [100] * 4 + [50], sitting="s"), result("b", [80] * 5, sitting="s")
    found = check(before, after)
    assert "90 samples/s to 80 samples/s: -11%. Allowing for the machine's noise, it is -20%" in found.reason
    assert "| 90 | 80 | -11% | -20% |" in unstall.render(found, "markdown")
    assert "without noise" not in unstall.render(check(result("a", [100] * 5, sitting="s"), after))


def test_a_result_that_is_its_own_baseline_says_so():
    one, twin = result("a", STEADY), result("a", STEADY)
    assert "a was held against itself" in unstall.render(check(one, one))
    assert check(one, twin).notes == ()


def test_a_tiny_first_batch_or_memory_may_double():
    found = check(result("a", STEADY, first=0.002, memory=1e6), result("a", STEADY, first=0.005, memory=3e6))
    assert found.outcome == "unchanged"


def test_another_machine_is_flagged_and_can_be_accepted():
    baseline = result("a", STEADY)
    host, cpu = (result("a", STEADY, blur=2, machine={**MACHINE, key: "other"}) for key in ("host", "cpu"))
    found = [check(baseline, host), check(baseline, cpu), check(baseline, cpu, any_machine=True)]
    assert [(one.outcome, one.other_machine) for one in found] == [
        ("regressed", True),
        ("inconclusive", True),
        ("regressed", True),
    ]


def test_the_halves_of_a_sweep_are_matched_by_their_other_settings():
    old = [result(f"make v=old n={n}", [n * rate for rate in STEADY], sitting="s") for n in (1, 2)]
    new = [result(f"make v=new n={n}", [n * rate for rate in STEADY], blur=n, sitting="s") for n in (1, 2)]
    found = gating.check(new, old, gating.Rules(), from_history=False)
    assert [(g.baseline_name, g.outcome) for g in found.gates[::3]] == [
        ("make v=old n=1", "unchanged"),
        ("make v=old n=2", "regressed"),
    ]


@despite_noise
def test_an_interleaved_slowdown_exits_with_3_and_names_its_stage(tmp_path):
    options = ["--sweep", "blur_ms=4,8", "--set", "batches=40", "--repeat", "3", "-o", "both"]
    assert cli("bench", SLEEPY, *options, cwd=tmp_path).returncode == 0
    done = cli("check", "both", "--against", "blur_ms=4", "--json", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert (done.returncode, found["outcome"], found["stages"][0]["name"]) == (3, "regressed", "blur")
    assert found["low"] < found["change"] < found["high"] and found["change"] == pytest.approx(-0.28, abs=0.04)
    done = cli("check", "both:blur_ms=4", "--against", "both:blur_ms=8", "--markdown", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.startswith("**IMPROVED**")
    assert cli("check", "both", "--against", "blur_ms=4", "--threshold", "50%", cwd=tmp_path).returncode == 0
    assert "blur_ms=4, sleepy blur_ms=8" in cli("check", "both", "--against", "nope", cwd=tmp_path).stderr


@despite_noise
def test_plain_runs_are_gated_and_ranked_too(tmp_path):
    source = """
        import sys, time, unstall
        def decode():
            time.sleep(float(sys.argv[1]))
        for _ in unstall.watch([decode()] * 4 and [0] * 4 for _ in range(40)):
            time.sleep(0.005)
    """
    script = write(tmp_path / "train.py", source)
    fast, slow = (profile(tmp_path / seconds, script, seconds).folder for seconds in ("0.005", "0.02"))
    found = unstall.check(slow, fast)
    assert (found.outcome, found.stages[0].name) == ("regressed", "decode")
    assert unstall.check(fast, fast).outcome == "unchanged"
    assert [entry.name for entry in unstall.compare(slow, fast).rankings[0].entries] == [str(fast), str(slow)]


def test_a_run_that_failed_does_not_pass(tmp_path):
    write(tmp_path / "a.py", "def make(broken): return [] if broken else [[0]] * 9")
    for broken in ("false", "true"):
        cli("bench", "a.py:make", "--set", f"broken={broken}", "--repeat", "1", "-o", broken, cwd=tmp_path)
    done = cli("check", "true", "--against", "false", cwd=tmp_path)
    assert done.returncode == 1 and done.stdout.startswith("INCONCLUSIVE") and "gave no batch" in done.stderr


def test_a_vast_growth_of_a_tiny_noisy_figure_is_a_regression():
    def side(name, sizes):
        rounds = [result(name, [100], memory=size).observations[0] for size in sizes]
        observations = tuple(replace(one, repeat=number) for number, one in enumerate(rounds))
        return replace(result(name, [], sitting="s"), observations=observations)

    found = check(side("a", [8e3, 3e5, 5e4]), side("b", [5e8] * 3))
    assert (found.outcome, found.metric) == ("regressed", "peak_memory_bytes") and "while iterating" in found.reason


def test_another_scenario_is_no_baseline():
    with pytest.raises(unstall.UnstallError, match="the run has a in cold"):
        check(result("a", STEADY, scenario="warm"), result("a", STEADY, scenario="cold"))


@pytest.mark.parametrize("name", ["old/a.py:make", "./old/a.py:make", "old/a.py", "old/../old/a.py:make"])
def test_a_side_may_be_named_by_any_path_to_its_file(name):
    results = [result(factory, STEADY, settings={"factory": factory}) for factory in ("old/a.py:make", "new/a.py:make")]
    assert choosing.named(results, name) == results[:1]


def test_a_neighbour_in_step_with_the_rounds_is_no_regression():
    quiet = result("a", [100, 104, 98, 101, 99, 100], [0.99, 1, 1.01, 1, 0.99, 1], sitting="s")
    disturbed = result("b", [99, 100, 103, 100, 101, 98], [0.75, 0.76, 0.74, 0.75, 0.76, 0.75], sitting="s")
    assert check(quiet, disturbed).outcome == "inconclusive"


def test_long_names_leave_the_metrics_whole():
    name = "../base/loaders.py:make_loader num_workers=4"
    before, after = (result(n, [rate] * 5, sitting="s") for n, rate in (("a", 100_000), (name, 90_000)))
    lines = unstall.render(check(before, after)).splitlines()
    assert f"  {name}:" in lines and any(line.startswith("  steady_samples_per_second  ") for line in lines)
