"""`compare`, and the user's own metrics."""

import dataclasses
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from results import result
from support import cli

import unstall
from unstall.benchmarking import plan
from unstall.comparison import ranking, record_rows

RATES = [100, 101, 99, 100.5, 99.5]
VALUES = {"a": [0.90, 0.91, 0.92], "b": [0.70, 0.71, 0.72]}
LONG = [{"name": n, "metric": "top1", "value": v, "better": "higher"} for n, vs in VALUES.items() for v in vs]
WIDE = "name,top1\n" + "".join(f"{name},{value}\n" for name, values in VALUES.items() for value in values)


def rows(comparison, at=0):
    return [(entry.rank, entry.name, entry.tied) for entry in comparison.rankings[at].entries]


def test_ties_ratios_and_differences():
    results = [
        result("slow", RATES, blur=3, sitting="s", settings={"workers": 0}, versions={"torch": "1", "own": "1"}),
        result("fast", RATES, sitting="s", settings={"workers": 2}, versions={"torch": "2"}),
        result("also", [rate - 0.1 for rate in RATES[::-1]], sitting="s"),
        result("broken", [], sitting="s", error="It raised."),
    ]
    comparison = ranking.compare(results, [], None, None)
    assert rows(comparison) == [(1, "fast", True), (1, "also", True), (3, "slow", False), (None, "broken", False)]
    slow = comparison.rankings[0].entries[2]
    assert slow.ratio_low < 0.5 < slow.ratio_high < 0.51 and [stage.name for stage in slow.stages] == ["blur"]
    assert [(d.name, d.baseline, d.value) for d in slow.differences] == [("workers", 2, 0), ("torch", "2", "1")]


@pytest.mark.parametrize(
    "text",
    [
        WIDE,
        "\ufeff" + WIDE.replace("\n", "\r\n"),
        "Results of Monday\n\n" + WIDE.replace(",", ";").replace(".", ",").replace("name", " Name ") + ";\n",
        WIDE.replace(",", "\t").replace("0.9\n", "90%\n") + "b\tN/A\n",
        json.dumps(LONG),
        f"```csv\n{WIDE.replace('top1', 'Top1')}```\n",
        "\n".join(map(json.dumps, LONG)),
        json.dumps({"results": [{"name": name, "metrics": {"top1": values}} for name, values in VALUES.items()]}),
        json.dumps({name: {"top1": values} for name, values in VALUES.items()}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_every_form_of_file_reads_the_same(tmp_path, text, encoding):
    (tmp_path / "m").write_bytes((text.lstrip("\ufeff") if encoding == "utf-16" else text).encode(encoding))
    entries = unstall.compare(tmp_path / "m", metric="top1:higher").rankings[0].entries
    assert [(e.name, round(e.value, 6), e.observations) for e in entries] == [("a", 0.91, 3), ("b", 0.71, 3)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row of headings"),
        ("name,top1\na,0.9\nb,fast\n", "row 3 has 'fast' for top1"),
        ('name,top1\na,"1,234"\n', "row 2 has '1,234'"),
        ("name,top1\na,0,9\n", "more cells"),
        ("name,top1,top1\na,1,2\n", "top1 twice"),
        ("name,top1\n,1\n", "row 2 has no name"),
        ('[{"name": "a", "top1": 1e999}]', "finite"),
        ('[{"name": "a", "top1": 1,}]', "line 1 column"),
        ("[" * 100_000, "nested too deeply"),
        ("name,metric,value,unit\na,top1,1,s\nb,top1,1,ms\n", "row 3 gives top1 as ms"),
        ("name,top1,n\na,9 ms,1\n", "holds text"),
        ("name,top2\na,1\n", "Did you mean top2"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_gets_its_cause_and_place(tmp_path, text, message):
    (tmp_path / "m").write_text(text)
    with pytest.raises(unstall.UnstallError, match=message):
        unstall.compare(tmp_path / "m", metric="top1:higher")


plain = st.none() | st.booleans() | st.floats() | st.integers() | st.text("ab1.,%-e ", max_size=5)
keys = st.sampled_from(["name", "metric", "value", "unit", "better", "tags", "metrics", "repeat", "scenario", "x"])
nested = st.recursive(plain, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.fixed_dictionaries({"name": st.sampled_from("ab"), "x": plain}, optional={"y": nested, "tags": nested}),
        max_size=6,
    )
)
def test_any_records_give_a_result_or_our_error(records):
    try:
        shown = [
            unstall.compare(records, metric="x:lower"),
            unstall.check(records[::2], records[1::2], metric="x:lower"),
        ]
    except unstall.UnstallError:
        return
    assert all(unstall.render(one, form) for one in shown for form in ("text", "json", "markdown"))


def test_the_direction_is_never_guessed():
    records = [{"name": "a", "loss": 1.0}, {"name": "b", "loss": 2.0}]
    with pytest.raises(unstall.UnstallError, match="loss:lower"):
        unstall.compare(records)
    comparison = unstall.compare(records, metric=unstall.Metric("loss", "nats", "lower"))
    assert rows(comparison) == [(1, "a", False), (2, "b", False)] and comparison.rankings[0].unit == "nats"


def test_scenarios_and_tags():
    @dataclasses.dataclass
    class Record:
        name: str
        scenario: str
        batch: int
        ms: float

    records = [Record(n, s, b, b * (2 if (n == "a") == (s == "x") else 1)) for n in "ab" for s in "xy" for b in (1, 8)]
    comparison = unstall.compare(records, metric="ms:lower", by="batch")
    assert [(r.scenario, r.entries[0].name) for r in comparison.rankings] == [
        (f"{s} batch={b}", f"{n} batch={b}") for s, n in ("xb", "ya") for b in (1, 8)
    ]
    (only,) = unstall.compare(records, metric="ms:lower", scenario="y", tags={"batch": 8}).rankings
    assert [entry.value for entry in only.entries] == [8, 16]


def test_own_metrics_are_gated(tmp_path):
    for name, values in VALUES.items():
        (tmp_path / f"{name}.csv").write_text("name,top1\n" + "".join(f"model,{value}\n" for value in values))
    gate = ["--metric", "top1:higher"]
    assert cli("check", "b.csv", "--against", "a.csv", *gate, cwd=tmp_path).returncode == 3
    assert cli("check", "a.csv", "--against", "b.csv", *gate, cwd=tmp_path).returncode == 0
    old, new = ([{"name": "model", "bytes": size}] for size in (100, 120))
    outcomes = [unstall.check(new, old, metric="bytes:lower", noise=noise).outcome for noise in (None, 0, 0.3)]
    assert outcomes == ["inconclusive", "regressed", "inconclusive"]
    assert (
        unstall.check([{"name": "a", "n": 3}], [{"name": "a", "n": 0}], metric="n:lower", noise=0).outcome
        == "regressed"
    )


def test_names_stay_text():
    comparison = unstall.compare([{"name": "<img>|[a](b) *c* @d\x1b[31m\nx_y", "n": 1}], metric="n:lower")
    row = unstall.render(comparison, "markdown").splitlines()[-1]
    assert r"&lt;img&gt;\|\[a\](b) \*c\* @&#8203;d?\[31m?x_y" in row
    assert "\x1b" not in unstall.render(comparison) and "[a](b)" in unstall.render(comparison)


def test_sittings_with_other_tags_are_split_or_noted():
    results = [result("a", [rate] * 3, tags={"disk": disk}) for disk, rate in (("hdd", 100), ("ssd", 1000))]
    assert [r.entries[0].value for r in ranking.compare(results, [], "disk", None).rankings] == [100, 1000]
    assert "differ in disk" in ranking.compare(results, [], None, None).notes[0]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: unstall.bench(list, arguments="a=1"), "arguments must be a mapping"),
        (lambda: unstall.bench(list, sweep=[1]), "sweep must be a mapping"),
        (lambda: unstall.bench(list, tags=["a"]), "tags must be a mapping"),
        (lambda: unstall.bench(list, epochs=None), "epochs must be a whole number"),
        (lambda: unstall.bench(list, max_batches=10**30), "max-batches must be a whole number from 1 to"),
        (lambda: unstall.bench(list, data=["a"]), "data must be a path"),
        (lambda: unstall.bench(list, csv=True), "csv must be a path"),
        (lambda: unstall.bench(list, csv=""), "empty prefix"),
        (lambda: unstall.bench(list, folder=3), "folder must be a path"),
        (lambda: unstall.bench(None), "must be a function"),
        (lambda: unstall.tune(list, step_time=1, trial_time=None), "trial-time must be"),
        (lambda: unstall.memory_advice(3, 4), "must be a function"),
        (lambda: unstall.compare(LONG, metric={"top1": "higher"}), "metric must be"),
        (lambda: unstall.compare(LONG, by=["a"]), "by must be"),
        (lambda: unstall.check(LONG, LONG, threshold=5), "would be 500%"),
        (lambda: unstall.check(LONG, LONG, threshold={"top1": None}), "threshold must be"),
        (lambda: unstall.History(None), "folder must be a path"),
        (lambda: unstall.load(None), "folder must be a path"),
        (lambda: unstall.render(LONG, "json"), "result must be"),
    ],
)
def test_wrong_arguments_are_refused_by_name(call, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(unstall.UnstallError, match=said):
        call()
    assert not list(tmp_path.iterdir())


def test_numpy_numbers_become_plain():
    assert type(plan.number("repeat", np.int64(2), 1, whole=True)) is int
    assert type(plan.number("max-time", np.float32(2), 1)) is float


@pytest.mark.parametrize(
    "text",
    ["name,x\n" + "\n" * 1_002_000, "[" + "[]," * 4_000_001, json.dumps({"name": "a", "x": [1] * 1_000_001})],
    ids=["lines", "brackets", "list"],
)
def test_too_many_values_are_refused_before_they_are_read(text, tmp_path, monkeypatch):
    monkeypatch.delattr(record_rows, "Numerals")
    (tmp_path / "metrics").write_text(text)
    with pytest.raises(unstall.UnstallError, match="more than 1,000,000"):
        unstall.compare(tmp_path / "metrics")


def test_endless_records_and_too_many_names_are_refused(monkeypatch):
    with pytest.raises(unstall.UnstallError, match="more than 1,000,000"):
        unstall.compare(itertools.repeat(LONG[0]))
    monkeypatch.setattr(record_rows, "MAX_RESULTS", 1)
    with pytest.raises(unstall.UnstallError, match="combinations of name"):
        unstall.compare(LONG)


@pytest.mark.parametrize(("text", "said"), [("// a\n[]", "does not begin"), ('{"name": "a", "x": 1e999}', "has inf")])
def test_a_json_file_is_refused_in_its_own_terms(text, said, tmp_path):
    (tmp_path / "metrics.json").write_text(text)
    with pytest.raises(unstall.UnstallError, match=said):
        unstall.compare(tmp_path / "metrics.json")
