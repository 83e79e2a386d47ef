"""How trials are scheduled and combined, tested on the trials of a stored benchmark with changed figures."""

from dataclasses import replace

import pytest
from support import TESTS

import unstall
from unstall.benchmarking import plan, session, summary
from unstall.benchmarking.figures import AnalysedTrial, analyse_trial
from unstall.runfile.benchmark_folder import read_trials
from unstall.runfile.reader import read_manifest
from unstall.runfile.trial import TrialLimits

FOLDER = TESTS / "fixtures" / "benchmark-1"
BUSY = "Other programs kept 1.2 of the 2 cores busy, which may add to the wait."


@pytest.fixture(scope="module")
def stored_trial():
    return analyse_trial(*next(iter(read_trials(FOLDER).items()))).summary


def with_figures(trial, number, rate, steady_batches=16, **fields):
    """Return the trial as repeat `number`, with a speed of `rate` batches a second."""
    rates = {"batches_per_second": rate, "samples_per_second": 8 * rate}
    steady = replace(trial.figures.repeat.steady, batches=steady_batches, **rates)
    repeat = replace(trial.figures.repeat, number=number, steady=steady, **rates, **fields)
    figures = replace(
        trial.figures, repeat=repeat, memory_advice=replace(trial.figures.memory_advice, batch_bytes=number)
    )
    return replace(trial, trial=replace(trial.trial, repeat=number), figures=figures)


def build_benchmark(trials):
    return summary.build_benchmark(FOLDER, read_manifest(FOLDER), trials)


def test_repeats_are_averaged_and_the_median_one_gives_the_advice(stored_trial):
    rates_and_peaks = [(102, 10), (110, 20), (100, 61)]
    trials = [
        with_figures(stored_trial, number, rate, peak_memory_bytes=peak)
        for number, (rate, peak) in enumerate(rates_and_peaks, 1)
    ]
    benchmark = build_benchmark(trials)
    (loader,) = benchmark.loaders
    assert (loader.batches_per_second, loader.peak_memory_bytes, loader.warnings) == (104, 30, (BUSY,))
    assert (loader.steady.low, loader.steady.samples_per_second, loader.steady.high) == pytest.approx(
        (734, 832, 943), abs=1
    )
    assert (loader.memory_advice.batch_bytes, loader.memory_advice.peak_bytes) == (1, 30)
    assert benchmark.seconds == pytest.approx(3 * stored_trial.seconds) and benchmark.exit_status == 0


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"rate": 125}, "the fastest is 1.25x the slowest, and the machine's speed may have changed."),
        ({"rate": 50, "cache": "cold"}, "the fastest is 2.0x the slowest, and some were read cold."),
        ({"rate": 101, "steady_batches": 7}, "Only 7 batches came after warm-up: a rough figure."),
    ],
)
def test_warnings_on_doubtful_figures(stored_trial, changes, warning):
    benchmark = build_benchmark(
        [with_figures(stored_trial, 1, 100, cache="warm"), with_figures(stored_trial, 2, **changes)]
    )
    text, busy = benchmark.loaders[0].warnings
    assert text.endswith(warning) and benchmark.notes == (f"sleepy: {text}", f"sleepy: {busy}")


def test_a_failed_repeat_is_named_and_the_earlier_ones_are_kept(stored_trial):
    failed = replace(stored_trial, trial=replace(stored_trial.trial, repeat=2, error="It broke."), figures=None)
    benchmark = build_benchmark([stored_trial, failed])
    assert (benchmark.loaders[0].error, benchmark.loaders[0].samples) == ("Repeat 2: It broke.", 160)
    assert (benchmark.complete, benchmark.exit_status) == (False, 1)
    (result,) = summary.build_results(read_manifest(FOLDER), [stored_trial, failed])
    assert (result.error, len(result.observations), result.settings["read_ms"]) == ("Repeat 2: It broke.", 1, 6)


def test_the_observation_of_a_trial_has_each_stage_per_sample(stored_trial):
    figures = stored_trial.figures
    expected = {stage.name: stage.seconds / 160 for stage in figures.loader.stages if stage.share >= 0.002}
    assert {name: cost.seconds for name, cost in figures.observation.stage_costs.items()} == pytest.approx(expected)
    assert figures.observation.values["loader_seconds"] == figures.repeat.loader_build.seconds
    assert figures.observation.repeat == 1 and figures.observation.cpu_share < 0.5


@pytest.mark.parametrize(
    ("values", "mean"),
    [([None], None), ([1, None, 4], 2), ([1.0, 4], 2.5), ([(1, 10), (3,)], (2, 10)), (["warm", "cold"], "mixed")],
)
def test_average(values, mean):
    assert summary.average(values) == mean


def test_a_stage_counts_as_zero_in_a_repeat_that_sampled_only_others(stored_trial):
    def stage(name, share, line=1):
        return replace(stored_trial.figures.loader.stages[0], name=name, share=share, line=line)

    stages = summary.average_stages([(stage("rare", 0.6), stage("usual", 0.4)), (stage("usual", 1, line=2),), ()])
    assert [(stage.name, stage.share, stage.line) for stage in stages] == [("usual", 0.7, 2), ("rare", 0.3, 1)]


@pytest.mark.parametrize(
    ("rounds", "conclusive_after", "order"),
    [(2, 99, "a!bba"), (None, 1, "a!bbaab"), (None, 5, "a!bbaabbaab"), (None, 99, "a!b" + "baab" * 19 + "ba")],
)
def test_rounds_alternate_drop_failures_and_go_on_until_conclusive(stored_trial, rounds, conclusive_after, order):
    class FakeSession(session.BenchSession):
        def run_trial(self, job, total_trials=None):
            trial = replace(job.trial, error="It broke." if job.trial.name == "!" else None)
            self.trials.append(replace(stored_trial, trial=trial))
            return AnalysedTrial(self.trials[-1], None)

    bench_session = FakeSession(read_manifest(FOLDER), FOLDER)
    jobs = plan.plan_jobs([dict.fromkeys("a!b", list)], {}, None, plan.make_template(TrialLimits()))
    bench_session.run_rounds(jobs, rounds, lambda results: len(results[0].observations) >= conclusive_after)
    assert "".join(trial.trial.name for trial in bench_session.trials) == order


def test_the_report_shows_few_configurations_in_full_and_many_in_brief():
    benchmark = unstall.load(FOLDER)
    text = unstall.render(benchmark, "markdown")
    assert text.startswith("**BENCHMARK** 2 configurations, 2 repeats, interleaved.")
    assert "| raises | failed |" in text and "Failed: The factory raises raised ValueError" in text
    assert f"| sleepy | {benchmark.loaders[0].steady.samples_per_second:.0f} |" in text
    assert "| all | 20 |" in text and "Loader built in" in text and "Memory: peak" in text
    brief = unstall.render(replace(benchmark, loaders=benchmark.loaders * 2, exit_status=None), "markdown")
    assert "Stages: read" in brief and "| all |" not in brief and "was stopped" in brief


def test_the_page_has_the_timeline_of_the_median_repeat_or_says_why_not(tmp_path):
    benchmark = unstall.load(FOLDER)
    faster = max(benchmark.loaders[0].repeats, key=lambda repeat: repeat.batches_per_second)
    assert f"Timeline of repeat {faster.number}" in unstall.render(benchmark, "html")
    moved = unstall.render(replace(benchmark, path=str(tmp_path / "gone")), "html")
    assert "Timeline of repeat" not in moved and str(tmp_path / "gone") in moved
