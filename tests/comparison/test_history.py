"""A history: what it stores, where it finds steps, and that neither other writers nor a kill can spoil it."""

import random
import subprocess
import sys

import pytest
from built_results import MACHINE, build_result
from in_process import call_cli
from support import TESTS, wait_until

import unstall
from unstall.comparison.gate import GateRules, check_results
from unstall.comparison.trends import find_step_starts, find_trends
from unstall.runfile.history import add_to_history, read_history

WRITER = """
import itertools, sys, unstall
for number in itertools.islice(itertools.count(), int(sys.argv[2])):
    unstall.History("history").add([{"name": sys.argv[1], "metric": "n", "value": number, "better": "lower"}])
"""


def add_noise(levels, seed=0, noise=0.02):
    generator = random.Random(seed)
    return [level * generator.gauss(1, noise) for level in levels]


@pytest.mark.parametrize(
    ("levels", "starts"),
    [
        ([100] * 12 + [85] * 8, [12]),
        ([100] * 20 + [70] * 2, [20]),
        ([100] * 3 + [70] * 3, [3]),
        ([100] * 100 + [80] * 6 + [100] * 100, [100, 106]),
        ([100] * 10 + [50] + [100] * 10, []),
        ([100] * 10 + [50], []),
        ([100] * 3, []),
    ],
)
def test_where_a_step_began(levels, starts):
    assert find_step_starts(add_noise(levels)) == starts


def test_noise_makes_no_steps():
    assert sum(bool(find_step_starts(add_noise([100] * 40, seed, 0.08))) for seed in range(200)) <= 4


def test_a_step_has_its_commit_its_stage_and_what_differed():
    stored = [
        build_result(
            "a",
            add_noise([100] * 3, index),
            blur=1 + (index >= 6),
            commit=f"c{index}",
            versions={"pillow": str(1 + (index >= 6))},
        )
        for index in range(10)
    ]
    (step,) = find_trends(stored).series[0].steps
    assert (step.commit, step.outcome, step.stages[0].name) == ("c6", "regressed", "blur")
    assert step.change == pytest.approx(-1 / 3, abs=0.03) and "pillow" in [item.name for item in step.differences]


def test_the_baseline_is_the_level_since_the_last_step_without_the_run_itself():
    stored = [
        build_result("a", add_noise([level] * 3, index, 0.01))
        for index, level in enumerate([50] * 8 + [100] * 8 + [80])
    ]
    check = check_results(stored[-1:], stored, GateRules(), from_history=True)
    assert check.outcome == "regressed" and check.change == pytest.approx(-0.2, abs=0.02)


def test_the_commands(tmp_path):
    for number, value in enumerate(add_noise([10] * 5 + [15] * 3, noise=0.01)):
        unstall.History(tmp_path / "h").add([{"name": "a", "ms": value}], commit=f"c{number}")
    (tmp_path / "new.csv").write_text("name,ms\na,30\n")
    metric = ["--metric", "ms:lower"]
    assert "commit c5" in " ".join(call_cli("history", "plot", "h", *metric, cwd=tmp_path).stdout.split())
    assert call_cli("check", "new.csv", "--against", "h", *metric, cwd=tmp_path).returncode == 3
    messages = [call_cli("history", "add", "h", "new.csv", cwd=tmp_path).stderr for _ in range(2)]
    assert messages == ["Added 1 result to h.\n", "h has that already.\n"]
    (listed,) = call_cli("history", "list", "h", *metric, "--json", cwd=tmp_path).json["series"]
    assert [point["commit"] for point in listed["points"]] == [*(f"c{number}" for number in range(8)), None]


@pytest.mark.slow
def test_writers_at_once_and_one_that_is_killed(tmp_path):
    counts = {"a": 40, "b": 40, "doomed": 10**9}
    *writers, doomed = (
        subprocess.Popen([sys.executable, "-c", WRITER, name, str(count)], cwd=tmp_path)
        for name, count in counts.items()
    )
    try:
        assert [writer.wait() for writer in writers] == [0, 0]
        wait_until(lambda: len(list(tmp_path.glob("history/*.results.json"))) > 90)
    finally:
        doomed.kill()
        doomed.wait()
    stored = {
        series.name: [point.value for point in series.points]
        for series in unstall.History(tmp_path / "history").trends().series
    }
    assert stored == {"a": list(range(40)), "b": list(range(40)), "doomed": list(range(len(stored["doomed"])))}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("history.json", '{"format": "unstall-history", "version": 99}', "Upgrade unstall"),
        ("history.json", '{"theirs": 1}', "another program's"),
        ("x.results.json", '{"added": 1, "resul', "x.results.json is damaged"),
    ],
)
def test_a_history_that_cannot_be_read_says_why(tmp_path, name, text, message):
    history = unstall.History(tmp_path)
    history.add([{"name": "a", "n": 1}])
    (tmp_path / name).write_text(text)
    with pytest.raises(unstall.UnstallError, match=message):
        history.trends(metric="n:lower")


def test_the_stored_benchmark_and_history_of_format_1_open():
    benchmark = unstall.load(TESTS / "fixtures" / "benchmark-1")
    assert [(loader.name, loader.samples, len(loader.repeats)) for loader in benchmark.loaders] == [
        ("sleepy", 160, 2),
        ("raises", None, 0),
    ]
    (stored,) = unstall.History(TESTS / "fixtures" / "history-1").trends().series
    assert stored.points[0].value == pytest.approx(benchmark.loaders[0].steady.samples_per_second)


@pytest.mark.parametrize(
    ("stored", "new", "metric"),
    [
        ([{}] * 8 + [{"blur": 3}], {"blur": 3}, "steady_samples_per_second"),
        ([{}] * 10 + [{"memory": 5e8}] * 10, {}, "peak_memory_bytes"),
    ],
)
def test_neither_an_odd_result_nor_an_old_level_hides_a_regression(stored, new, metric):
    history = [build_result("a", add_noise([100] * 3, index, 0.01), **fields) for index, fields in enumerate(stored)]
    runs = [build_result("a", add_noise([100] * 3, 99, 0.01), **new), build_result("unheard of", [1, 2])]
    check = check_results(runs, history, GateRules(), from_history=True)
    assert (check.outcome, check.metric, check.notes) == (
        "regressed",
        metric,
        ("unheard of has no baseline, and was not checked.",),
    )


def test_nothing_is_added_that_could_not_be_read_again(tmp_path, monkeypatch):
    history, record = unstall.History(tmp_path), {"name": "a", "n": 1, "half \ud800": 2, "tags": {"\ud800": "x"}}
    history.add([record], commit=123)
    monkeypatch.setattr("unstall.runfile.layout.MAX_BLOCK_BYTES", 2000)
    with pytest.raises(unstall.UnstallError, match="limit for one addition"):
        history.add([record] * 100)
    assert [point.commit for point in history.trends(metric="n:lower").series[0].points] == ["123"]


def test_a_small_change_is_no_step_however_clear():
    assert [find_step_starts([100] * 10 + [level] * 10) for level in (96, 94)] == [[], [10]]


def test_the_baseline_comes_from_the_same_hardware_and_tags_if_it_can():
    other_machine = build_result("a", [300] * 3, machine={**MACHINE, "cpu": "two"})
    stored = [build_result("a", [100] * 3), other_machine, build_result("a", [200] * 3, tags={"disk": "ssd"})]
    check = check_results([build_result("a", [100] * 3)], stored, GateRules(), from_history=True)
    assert (check.gates[0].baseline, check.other_machine) == (100, False)


def test_the_baseline_is_the_latest_twenty_results():
    stored = [build_result("a", [100 + index / 10]) for index in range(30)]
    check = check_results([build_result("a", [100])], stored, GateRules(), from_history=True)
    assert check.gates[0].baseline == pytest.approx(101.95)


def test_results_that_lack_ranks_are_left_out_of_a_series():
    trends = find_trends([build_result("a", [100]), build_result("a", [50], missing_ranks=(1,))])
    assert [point.value for point in trends.series[0].points] == [100]
    assert trends.notes == ("a: Left out 1 result without rank 1.",)


def test_the_page_of_a_history():
    levels = [100] * 3 + [50] * 3
    trends = find_trends(
        [build_result("a", [level], created=f"2026-01-0{day}T00:00:00Z") for day, level in enumerate(levels, 1)]
    )
    markdown = unstall.render(trends, "markdown")
    assert f"| 50 samples/s | {'█' * 15} | step: -50% |" in markdown
    assert "It regressed from 100 samples/s to 50 samples/s, beginning at 2026-01-04 00:00:00." in markdown
    assert "1 for the worse, 0 for the better" in unstall.render(trends, "html")


def test_results_are_stored_under_the_names_of_format_1_and_read_back_oldest_first(tmp_path):
    new, old = (build_result("a", [100], created=year) for year in ("2026", "2025"))
    assert add_to_history(tmp_path, [new, old], now_ns=0) == 2
    file = next(tmp_path.glob("*.results.json"))
    assert all(f'"{key}":' in file.read_text() for key in ("added", "sitting", "costs", "crowded", "blank"))
    (tmp_path / "copy.results.json").write_bytes(file.read_bytes())
    assert read_history(tmp_path) == [old, new]


@pytest.mark.parametrize(("missing_ranks", "rate"), [(None, 40), ((), 10)])
def test_a_run_stored_with_the_batch_rate_of_one_rank_gets_that_of_all(tmp_path, missing_ranks, rate):
    result = build_result("a", [100], kind="run", settings={"ranks": 4}, missing_ranks=missing_ranks)
    result.observations[0].values["batches_per_second"] = 10
    add_to_history(tmp_path, [result], now_ns=0)
    values = read_history(tmp_path)[0].observations[0].values
    assert (values["batches_per_second"], values["steady_samples_per_second"]) == (rate, 100)
