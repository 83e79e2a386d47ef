"""The values of the user's own metrics: NaN, infinity, empty cells and decimal marks."""

import json
import math

import pytest
from in_process import call_cli

import unstall

FINITE = [0.301, 0.302, 0.300, 0.301, 0.302]


def write_losses(path, values, name="net"):
    path.write_text(
        "name,seed,loss,top1\n" + "".join(f"{name},{seed},{loss},0.9\n" for seed, loss in enumerate(values))
    )
    return path


def records(values, name="net"):
    return [{"name": name, "loss": value} for value in values]


@pytest.mark.parametrize("spelling", ["nan", "NaN", "-nan", "inf", "-Infinity", "1e999"])
@pytest.mark.parametrize("count", [1, 5])
def test_a_value_that_is_not_finite_is_a_regression(tmp_path, spelling, count):
    before, after = (
        write_losses(tmp_path / "a", FINITE),
        write_losses(tmp_path / "b", [spelling] * count + FINITE[count:]),
    )
    check = unstall.check(after, before, metric="loss:lower")
    assert check.outcome == "regressed" and f"{count} value" in check.reason and "row 2" in check.reason
    assert json.loads(unstall.render(check, "json"))["change"] is None and unstall.render(check, "html")
    assert unstall.check(after, before, metric="top1:higher").outcome == "unchanged"
    with pytest.raises(unstall.UnstallError, match=r"baseline.*row 2"):
        unstall.check(before, after, metric="loss:lower")


@pytest.mark.parametrize("after", [records([*FINITE, math.nan]), records([[None, math.inf, *FINITE]])])
def test_a_value_that_is_not_finite_in_records_is_a_regression(after):
    assert unstall.check(after, records(FINITE), metric="loss:higher").outcome == "regressed"


@pytest.mark.parametrize(
    ("cells", "status"), [(["nan"], 3), ([""], 1), (["N/A"] * 5, 1), (["#DIV/0!"] * 5, 1), ([], 0)]
)
def test_the_exit_status(tmp_path, cells, status):
    write_losses(tmp_path / "a", FINITE), write_losses(tmp_path / "b", cells + FINITE[len(cells) :])
    output = call_cli("check", "b", "--against", "a", "--metric", "loss:lower", cwd=tmp_path)
    assert output.returncode == status


def test_nan_is_an_error_even_without_a_baseline():
    check = unstall.check(records(FINITE) + records([math.nan], "new"), records(FINITE), metric="loss:lower")
    assert check.error.startswith("new: loss is NaN")


def test_empty_cells_on_both_sides_are_noted():
    check = unstall.check(records([None, *FINITE]), records([*FINITE, None]), metric="loss:lower")
    assert (check.outcome, check.error, check.notes) == ("unchanged", None, ("net: Left out 1 record with no loss.",))


def test_what_diverged_is_not_ranked():
    given = records(FINITE) + records([0.1, math.nan, 0.1], "lucky")
    first, second = unstall.compare(given, metric="loss:lower").rankings[0].entries
    assert (first.name, second.rank, second.value) == ("net", None, None) and "Record 7" in second.error


def test_a_history_leaves_out_nan_and_says_so(tmp_path):
    history = unstall.History(tmp_path)
    history.add(records([0.1, math.nan]))
    with pytest.raises(unstall.UnstallError, match="NaN"):
        unstall.check(records(FINITE), history, metric="loss:lower")
    history.add(records(FINITE))
    check, trends = unstall.check(records(FINITE), history, metric="loss:lower"), history.trends(metric="loss:lower")
    assert check.outcome == "unchanged" and "1 stored result" in check.notes[0]
    assert len(trends.series[0].points) == 1 and trends.notes == check.notes


def test_a_history_that_was_edited_to_nan_is_refused(tmp_path):
    unstall.History(tmp_path).add(records(FINITE))
    [path] = tmp_path.glob("*.results.json")
    path.write_text(path.read_text().replace("0.301", "NaN"))
    with pytest.raises(unstall.UnstallError, match="NaN or infinite"):
        unstall.check(records(FINITE), tmp_path, metric="loss:lower")


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("option", ["threshold", "noise"])
def test_a_limit_must_be_finite(option, value):
    with pytest.raises(unstall.UnstallError, match=f"{option} must be"):
        unstall.check(records(FINITE), records(FINITE), metric="loss:lower", **{option: value})


def read_column(tmp_path, delimiter, others, cells):
    rows = [("name", "other", "ms"), *zip("ab", others, cells, strict=True)]
    (tmp_path / "m.csv").write_text("".join(delimiter.join(f'"{cell}"' for cell in row) + "\n" for row in rows))
    entries = unstall.compare(tmp_path / "m.csv", metric="ms:lower").rankings[0].entries
    return [entry.value for entry in sorted(entries, key=lambda entry: entry.name)]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("others", [("0,1", "0,1"), ("0,1", "2,3"), ("0,1", "all"), ("0", "0,1,2,3"), ("1.2", "nan")])
def test_a_label_changes_no_number(tmp_path, delimiter, others):
    assert read_column(tmp_path, delimiter, others, ("12.125", "11.375")) == [12.125, 11.375]
    assert read_column(tmp_path, delimiter, others, ("12,125", "11,5")) == [12.125, 11.5]


@pytest.mark.parametrize(
    ("delimiter", "others", "cells", "values"),
    [
        (",", ("0,93", "0,91"), ("12.125", "11.375"), [12.125, 11.375]),
        (",", ("0.93", "0.91"), ("12,125", "980"), [12125, 980]),
        (",", ("x", "y"), ("12,125", "980.5"), [12125, 980.5]),
        (";", ("x", "y"), ("12,125", "980"), [12.125, 980]),
        (";", ("1.2", "1.3"), ("12,125", "980"), [12.125, 980]),
        (";", ("x", "y"), ("12.125", "1.980,5"), [12125, 1980.5]),
        (";", ("0,93", "0,91"), ("12.125", "980"), [12125, 980]),
        ("\t", ("0,93", "0,91"), ("12,125", "980"), [12.125, 980]),
    ],
)
def test_the_decimal_mark(tmp_path, delimiter, others, cells, values):
    assert read_column(tmp_path, delimiter, others, cells) == values


@pytest.mark.parametrize(
    ("delimiter", "others", "cells", "cause"),
    [
        (",", ("x", "y"), ("12.125", "0,1"), "'0,1' in the same metric"),
        (";", ("0,93", "0,93"), ("12.125", "980"), "'0,93' in other"),
        (",", ("0,1", "0,1"), ("12,125", "980"), "no other value"),
        (",", ("3.11", "3.11"), ("12,125", "980"), "no other value"),
        (";", ("x", "y"), ("12,125", "0.5"), "both decimal marks"),
    ],
)
def test_an_ambiguous_number_gets_its_cause(tmp_path, delimiter, others, cells, cause):
    with pytest.raises(unstall.UnstallError, match=f"row 2 .* may be 12.125 or 12125, since .*{cause}"):
        read_column(tmp_path, delimiter, others, cells)
