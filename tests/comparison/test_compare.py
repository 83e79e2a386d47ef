"""`compare`: ranks, ties and notes, and the arguments that it refuses."""

import dataclasses

import numpy as np
import pytest
from built_results import MACHINE, STEADY_RATES, build_result
from in_process import call_cli
from support import TESTS

import unstall
from unstall.benchmarking.plan import require_number
from unstall.comparison.ranking import rank_results

RECORDS = [{"name": "a", "metric": "top1", "value": value, "better": "higher"} for value in (0.9, 0.91)]


def ranks(comparison):
    return [(entry.rank, entry.name, entry.tied) for entry in comparison.rankings[0].entries]


@pytest.fixture(scope="module")
def four_loaders():
    shared = {"session_id": "s"}
    return rank_results(
        [
            build_result(
                "slow", STEADY_RATES, blur=3, settings={"workers": 0}, versions={"torch": "1", "own": "1"}, **shared
            ),
            build_result("fast", STEADY_RATES, settings={"workers": 2}, versions={"torch": "2"}, **shared),
            build_result("also", [rate - 0.1 for rate in STEADY_RATES[::-1]], **shared),
            build_result("broken", [], error="It raised.", **shared),
        ]
    )


def test_ties_ratios_and_differences(four_loaders):
    assert ranks(four_loaders) == [(1, "fast", True), (1, "also", True), (3, "slow", False), (None, "broken", False)]
    fast, _, slow, _ = four_loaders.rankings[0].entries
    assert (fast.value, fast.ratio, fast.ratio_low, fast.observations) == (pytest.approx(100), 1, None, 5)
    assert (slow.ratio_low, slow.ratio, slow.ratio_high) == pytest.approx((0.4975, 0.5, 0.5025), abs=1e-4)
    assert [stage.name for stage in slow.stages] == ["blur"]
    assert [(item.name, item.baseline, item.value) for item in slow.differences] == [
        ("workers", 2, 0),
        ("torch", "2", "1"),
    ]


def test_the_page_of_a_ranking(four_loaders):
    markdown = unstall.render(four_loaders, "markdown")
    assert "| 1 (tie) | fast | 100 samples/s | 99 to 101 | 1x | 5 |" in markdown
    assert "| 3 | slow | 50 samples/s | 49.5 to 50.5 | 0.5x (0.498 to 0.503) | 5 |" in markdown
    assert (
        "slow: Differs in workers (0, not 2), torch (1, not 2). Stages, for each sample: blur (15 ms, not 5 ms)."
        in markdown
    )
    assert "| broken | failed |" in markdown and "broken: It raised." in markdown
    assert "Tied for first by steady_samples_per_second: fast, also." in unstall.render(four_loaders, "html")


@pytest.mark.parametrize(("rate", "tied"), [(99.2, True), (98.5, False)])
def test_steady_timings_tie_within_one_percent(rate, tied):
    results = [build_result(name, [value] * 3, session_id="s") for name, value in (("a", 100), ("b", rate))]
    assert [entry.tied for entry in rank_results(results).rankings[0].entries] == [tied, tied]


def test_a_result_that_lacks_ranks_is_not_ranked_beside_complete_ones():
    results = [build_result("whole", STEADY_RATES), build_result("part", [900] * 3, missing_ranks=(1,))]
    comparison = rank_results(results)
    assert ranks(comparison) == [(1, "whole", False), (None, "part", False)]
    assert comparison.rankings[0].entries[1].error.startswith("Not ranked, since it lacks rank 1.")
    assert ranks(rank_results(results[1:])) == [(1, "part", False)]


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ({"name": "a", "tags": {"disk": "ssd"}}, "a averages results that differ in disk. Split them with --by."),
        ({"name": "a", "missing_ranks": (1,)}, "a: Left out 1 result without rank 1."),
        ({"name": "b", "kind": "run"}, "A run has a training step and a benchmark has none"),
        ({"name": "b", "machine": {**MACHINE, "cpu": "two"}}, "These results come from different machines."),
        ({"name": "b", "notes": ("It was cut off.",)}, "b: It was cut off."),
        ({"name": "a", "machine": {**MACHINE, "host": "b"}, "settings": {"cache": "cold"}}, None),
    ],
)
def test_notes_on_results_that_are_not_alike(fields, note):
    notes = rank_results([build_result("a", STEADY_RATES), build_result(rates=STEADY_RATES, **fields)]).notes
    assert [text[: len(note)] for text in notes] == [note] if note else notes == ()


def test_by_makes_a_ranking_for_each_value():
    results = [build_result("a", [rate] * 3, tags={"disk": disk}) for disk, rate in (("hdd", 100), ("ssd", 1000))]
    rankings = rank_results(results, by="disk").rankings
    assert [(ranking.scenario, ranking.entries[0].value) for ranking in rankings] == [
        ("disk=hdd", 100),
        ("disk=ssd", 1000),
    ]
    with pytest.raises(unstall.UnstallError, match=r"No result has the tag or setting dsk. There are: disk"):
        rank_results(results, by="dsk")


def test_the_direction_is_never_guessed():
    records = [{"name": "a", "loss": 1.0}, {"name": "b", "loss": 2.0}]
    with pytest.raises(unstall.UnstallError, match="loss:lower"):
        unstall.compare(records)
    for metric in (unstall.Metric("loss", "nats", "lower"), "loss:lower:nats"):
        comparison = unstall.compare(records, metric=metric)
        assert ranks(comparison) == [(1, "a", False), (2, "b", False)] and comparison.rankings[0].unit == "nats"


def test_scenarios_and_tags():
    record = dataclasses.make_dataclass("Record", ["name", "scenario", "batch", "ms"])
    costs = {("a", "x"): 2, ("a", "y"): 1, ("b", "x"): 1, ("b", "y"): 2}
    records = [record(*key, batch, batch * cost) for key, cost in costs.items() for batch in (1, 8)]
    comparison = unstall.compare(records, metric="ms:lower", by="batch")
    assert [(ranking.scenario, ranking.entries[0].name) for ranking in comparison.rankings] == [
        (f"{scenario} batch={batch}", f"{winner} batch={batch}")
        for scenario, winner in ("xb", "ya")
        for batch in (1, 8)
    ]
    (ranking,) = unstall.compare(records, metric="ms:lower", scenario="y", tags={"batch": 8}).rankings
    assert [entry.value for entry in ranking.entries] == [8, 16]
    with pytest.raises(unstall.UnstallError, match="The scenarios are: x, y"):
        unstall.compare(records, metric="ms:lower", scenario="z")


def test_equal_names_are_labelled_by_their_files_and_a_list_of_files_holds_repeats(tmp_path):
    for file, value in (("old.csv", 1), ("new.csv", 3)):
        (tmp_path / file).write_text(f"name,ms\nnet,{value}\n")
    output = call_cli("compare", "old.csv", "new.csv", "old.csv", "--metric", "ms:lower", "--json", cwd=tmp_path)
    assert [entry["name"] for entry in output.json["rankings"][0]["entries"]] == ["old.csv", "old.csv #2", "new.csv"]
    (entry,) = unstall.compare([tmp_path / "old.csv", tmp_path / "new.csv"], metric="ms:lower").rankings[0].entries
    assert (entry.name, entry.value, entry.observations) == ("net", 2, 2)


def test_a_stored_run_is_compared_by_its_training_loader():
    folder = TESTS / "fixtures" / "format-1"
    report = unstall.load(folder)
    metrics = ["steady_samples_per_second", "batches_per_second", "first_batch_seconds", "peak_memory_bytes"]
    values = [ranking.entries[0].value for ranking in unstall.compare(folder, metric=metrics).rankings]
    loader = report.loaders[0]
    expected = [loader.steady.samples_per_second, loader.batches_per_second, loader.first_batch_seconds]
    assert values == pytest.approx([*expected, report.memory.peak_bytes])
    assert unstall.check(folder, folder).outcome == "unchanged"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("nowhere", "nowhere does not exist"),
        ("programs/factories.py", "is a program, not a result"),
        ("fixtures/benchmark-1:nope", "has no nope. It has: sleepy, raises"),
    ],
)
def test_what_is_no_result_is_refused(path, message):
    with pytest.raises(unstall.UnstallError, match=message):
        unstall.compare(f"{TESTS}/{path}")


def test_names_stay_text():
    comparison = unstall.compare([{"name": "<img>|[a](b) *c* @d\x1b[31m\nx_y", "n": 1}], metric="n:lower")
    row = unstall.render(comparison, "markdown").splitlines()[-1]
    assert r"&lt;img&gt;\|\[a\](b) \*c\* @&#8203;d?\[31m?x_y" in row
    assert "\x1b" not in unstall.render(comparison) and "[a](b)" in unstall.render(comparison)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: unstall.bench(list, arguments="a=1"), "arguments must be a mapping"),
        (lambda: unstall.bench(list, sweep=[1]), "sweep must be a mapping"),
        (lambda: unstall.bench(list, sweep={"a": "12"}), "needs a list of values"),
        (lambda: unstall.bench(list, tags=["a"]), "tags must be a mapping"),
        (lambda: unstall.bench(list, epochs=None), "epochs must be a whole number"),
        (lambda: unstall.bench(list, max_batches=10**30), "max-batches must be a whole number from 1 to"),
        (lambda: unstall.bench(list, data=["a"]), "data must be a path"),
        (lambda: unstall.bench(list, data={"other": "."}), "There is data for other"),
        (lambda: unstall.bench(list, csv=True), "csv must be a path"),
        (lambda: unstall.bench(list, csv=""), "empty prefix"),
        (lambda: unstall.bench(list, folder=3), "folder must be a path"),
        (lambda: unstall.bench(list, count_fn=3), "count_fn must be a function"),
        (lambda: unstall.bench([[0]], arguments={"a": 1}), "already built takes no arguments"),
        (lambda: unstall.bench(None), "must be a function"),
        (lambda: unstall.tune(list), "--step-time"),
        (lambda: unstall.tune([[0]], step_time=1), "needs one function"),
        (lambda: unstall.tune(list, step_time=1, trial_time=None), "trial-time must be"),
        (lambda: unstall.memory_advice(3, 4), "must be a function"),
        (lambda: unstall.compare(), "Nothing to compare"),
        (lambda: unstall.compare(RECORDS, metric={"top1": "higher"}), "metric must be"),
        (lambda: unstall.compare(RECORDS, metric=unstall.Metric("top1", "", "up")), "better must be"),
        (lambda: unstall.compare(RECORDS, by=["a"]), "by must be"),
        (lambda: unstall.check(RECORDS, RECORDS, threshold=5), "would be 500%"),
        (lambda: unstall.check(RECORDS, RECORDS, threshold={"top1": None}), "threshold must be"),
        (lambda: unstall.check(RECORDS, RECORDS, threshold={"top5": 0.1}), "top5, which is not gated"),
        (lambda: unstall.History(None), "folder must be a path"),
        (lambda: unstall.load(None), "folder must be a path"),
        (lambda: unstall.render(RECORDS, "json"), "result must be"),
    ],
)
def test_wrong_arguments_are_refused_by_name(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(unstall.UnstallError, match=message):
        call()
    assert not list(tmp_path.iterdir())


def test_numpy_numbers_become_python_numbers():
    assert type(require_number("repeat", np.int64(2), 1, whole=True)) is int
    assert type(require_number("max-time", np.float32(2), 1)) is float
