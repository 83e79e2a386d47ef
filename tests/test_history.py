"""A history: what it stores, where it finds steps, and that neither rivals nor a kill can spoil it."""

import json
import random
import subprocess
import sys

import pytest
from results import result
from support import TESTS, cli, wait_until

import unstall
from unstall.comparison import gating, trends

WRITER = """
import itertools, sys, unstall
for number in itertools.islice(itertools.count(), int(sys.argv[2])):
    unstall.History("history").add([{"name": sys.argv[1], "metric": "n", "value": number, "better": "lower"}])
"""


def series(levels, seed=0, noise=0.02):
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
    assert trends.step_starts(series(levels)) == starts


def test_noise_makes_no_steps():
    assert sum(bool(trends.step_starts(series([100] * 40, seed, 0.08))) for seed in range(200)) <= 4


def test_a_step_has_its_commit_its_stage_and_what_differed():
    stored = [
        result("a", series([100] * 3, at), blur=1 + (at >= 6), commit=f"c{at}", versions={"pillow": str(1 + (at >= 6))})
        for at in range(10)
    ]
    (step,) = trends.trends(stored, []).series[0].steps
    assert (step.commit, step.outcome, step.stages[0].name) == ("c6", "regressed", "blur")
    assert step.change == pytest.approx(-1 / 3, abs=0.03) and "pillow" in [one.name for one in step.differences]


def test_the_baseline_is_the_level_since_the_last_step_without_the_run_itself():
    stored = [result("a", series([level] * 3, at, 0.01)) for at, level in enumerate([50] * 8 + [100] * 8 + [80])]
    found = gating.check(stored[-1:], stored, gating.Rules(), from_history=True)
    assert found.outcome == "regressed" and found.change == pytest.approx(-0.2, abs=0.02)


def test_the_commands(tmp_path):
    for number, value in enumerate(series([10] * 5 + [15] * 3, noise=0.01)):
        unstall.History(tmp_path / "h").add([{"name": "a", "ms": value}], commit=f"c{number}")
    (tmp_path / "new.csv").write_text("name,ms\na,30\n")
    metric = ["--metric", "ms:lower"]
    assert "commit c5" in " ".join(cli("history", "plot", "h", *metric, cwd=tmp_path).stdout.split())
    assert cli("check", "new.csv", "--against", "h", *metric, cwd=tmp_path).returncode == 3
    said = [cli("history", "add", "h", "new.csv", cwd=tmp_path).stderr for _ in range(2)]
    assert said == ["Added 1 result to h.\n", "h has that already.\n"]
    (listed,) = json.loads(cli("history", "list", "h", *metric, "--json", cwd=tmp_path).stdout)["series"]
    assert [point["commit"] for point in listed["points"]] == [*(f"c{number}" for number in range(8)), None]


def test_writers_at_once_and_one_that_is_killed(tmp_path):
    counts = {"a": 40, "b": 40, "doomed": 10**9}
    *writers, doomed = (
        subprocess.Popen([sys.executable, "-c", WRITER, n, str(c)], cwd=tmp_path) for n, c in counts.items()
    )
    try:
        assert [writer.wait() for writer in writers] == [0, 0]
        wait_until(lambda: len(list(tmp_path.glob("history/*.results.json"))) > 90)
    finally:
        doomed.kill()
        doomed.wait()
    stored = {one.name: [p.value for p in one.points] for one in unstall.History(tmp_path / "history").trends().series}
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
    assert [(one.name, one.samples, len(one.repeats)) for one in benchmark.loaders] == [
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
    history = [result("a", series([100] * 3, at, 0.01), **fields) for at, fields in enumerate(stored)]
    runs = [result("a", series([100] * 3, 99, 0.01), **new), result("unheard of", [1, 2])]
    found = gating.check(runs, history, gating.Rules(), from_history=True)
    assert (found.outcome, found.metric, found.notes) == (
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
