import json

import pytest
from support import TESTS, cli
from synthetic import Synthetic

import unstall
from unstall.api.rendering import render_text
from unstall.common import units

STORED = TESTS / "fixtures" / "format-1"


def test_json_keeps_the_contract():
    report = json.loads(cli("report", STORED, "--json").stdout)
    assert (report["schema"], report["complete"], report["verdict"]) == (1, True, "input-bound")
    assert report["memory"]["peak_bytes"] > 0
    assert {"code", "message", "evidence", "remedy", "function", "location"} <= report["findings"][0].keys()
    loader = report["loaders"][0]
    assert (loader["name"], loader["role"], loader["rank"]) == ("Rows", "train", 0)
    by_change = {json.dumps(prediction["change"]): prediction for prediction in loader["what_if"]}
    assert {f'{{"num_workers": {count}}}' for count in (0, 1, 2, 4, 8)} <= by_change.keys()
    assert all(p["low"] <= p["samples_per_second"] <= p["high"] for p in loader["what_if"])
    assert loader["wait_fraction"] == pytest.approx(loader["wait_seconds"] / loader["seconds"])
    assert loader["samples_per_second"] == pytest.approx(loader["samples"] / loader["seconds"])
    assert {"name", "function", "location", "share"} <= loader["stages"][0].keys()
    shares = [stage["share"] for stage in loader["stages"]]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)


def test_one_screen_has_it_all():
    screen = cli("report", STORED, env={"COLUMNS": "100"}).stdout
    wanted = ["INPUT-BOUND", "A perfect loader", "read (train.py:8)", "warm-up", "steady", "epoch 2", "samples/s"]
    wanted += ["batches/s", "First batch", "p99", "Evaluation loader", "Memory: peak"]
    assert [text for text in wanted if text not in screen] == []
    assert len(screen.partition("Findings")[0].splitlines()) <= 36 and "\x1b" not in screen


def test_the_screen_ends_with_the_best_changes_in_order():
    rows = cli("report", STORED).stdout.partition("What if\n")[2].splitlines()[1:]
    gains = [float(row.split()[0].removesuffix("x")) for row in rows if not row.lstrip().startswith("*")]
    assert len(gains) > 1 and gains == sorted(gains, reverse=True) and "read removed" in "".join(rows)


@pytest.mark.parametrize("columns", [40, 60, 80])
def test_narrow_terminals(columns):
    screen = cli("report", STORED, env={"COLUMNS": str(columns)}).stdout
    assert max(map(len, screen.splitlines())) <= columns
    assert "train.py:8" in screen and "…" not in screen


def test_a_stream_that_is_not_utf8():
    done = cli("report", STORED, env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and done.stdout.isascii() and "?" not in done.stdout


def test_names_stay_text(tmp_path):
    run = Synthetic(tmp_path)
    run.epoch(run.source("[/bold] :smile: \x1b[2J"), [5] * 10, step=1, samples=-1)
    screen = render_text(unstall.load(run.close()), colour=True)
    assert "[/bold] :smile: ?[2J" in screen and "\x1b[1" in screen
    assert "not measured" in screen


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (units.duration(0.00084), "840 µs"),
        (units.duration(0.9999), "1.0 s"),
        (units.duration(200), "3 min 20 s"),
        (units.duration(7500), "2 h 5 min"),
        (units.size(412_000_000), "412 MB"),
        (units.size(999_999_999), "1 GB"),
        (units.percent(0.001), "<1%"),
        (units.percent(None), "not measured"),
    ],
)
def test_units(text, expected):
    assert text == expected
