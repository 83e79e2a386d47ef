"""Combine the trials of a benchmark into its report, or into results that can be compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import msgspec

from unstall.analysis import summary
from unstall.analysis.result import Cpu, Io, Memory, Report, Stage
from unstall.analysis.what_if.predictor import rescale_predictions
from unstall.benchmarking.figures import TrialFigures, TrialSummary, analyse_trial, find_trial_loader, start_result
from unstall.benchmarking.result import Benchmark, Configuration, SpanWithInterval
from unstall.common import intervals, units
from unstall.runfile import layout
from unstall.runfile.benchmark_folder import read_trial_run, read_trials
from unstall.runfile.reader import read_manifest
from unstall.runfile.results import MeasuredResult
from unstall.runfile.run import Manifest

T = TypeVar("T")
Number = TypeVar("Number", int, float)

UNFINISHED_NOTE = "The benchmark was stopped or is still running. These are the repeats that ended."
_COUNT_ADVICE = "Give --count-fn a function that counts them."
_MAX_REPEAT_RATIO = 1.2  # of the fastest repeat to the slowest; repeats on a quiet machine are within a few percent
_MIN_STEADY_BATCHES = 8  # with fewer, one odd batch moves the rate by over a tenth
_STAGE_AMOUNTS = ("share", "seconds", "cpu_seconds", "blocked_seconds")


def load_benchmark(folder: Path) -> Benchmark:
    """Return the report on a benchmark that is finished, stopped or still running."""
    return build_benchmark(folder, read_manifest(folder), _load_trials(folder))


def load_results(folder: Path) -> list[MeasuredResult]:
    """Return one result to compare for each configuration of a stored benchmark."""
    return build_results(read_manifest(folder), _load_trials(folder))


def build_benchmark(folder: Path, manifest: Manifest, trials: Sequence[TrialSummary]) -> Benchmark:
    """Return the report on these trials. The median repeat of each configuration is read again, for its findings."""
    by_name = _group_by_name(trials)
    reports = {name: _diagnose(median) for name, repeats in by_name.items() if (median := _median_trial(repeats))}
    configurations = tuple(_build_configuration(repeats, reports.get(name)) for name, repeats in by_name.items())
    is_finished = (folder / layout.FINISHED).exists()
    has_failure = any(configuration.error is not None for configuration in configurations)
    is_tuning = any(trial.trial.limits.step_time for trial in trials)
    seconds = _sum_known(trial.seconds for trial in trials)
    cpu_seconds = _sum_known(trial.cpu.seconds for trial in trials)
    memory = [trial.memory for trial in trials if trial.figures]
    io = Io(read_bytes=None, storage_read_bytes=None)
    if len(configurations) == 1 and reports:  # the file calls of several configurations are listed with each
        io = reports[configurations[0].name].io
    notes = [] if is_finished else [UNFINISHED_NOTE]
    for configuration in configurations:
        notes += (f"{configuration.name}: {text}" for text in (configuration.error, *configuration.warnings) if text)
    return Benchmark(
        complete=is_finished and not has_failure,
        verdict="inconclusive",
        reason="These are the trials of a tuning." if is_tuning else "A benchmark has no training step to wait for.",
        wait_fraction=None,
        max_speedup=None,
        command=manifest.command,
        exit_status=(1 if has_failure else 0) if is_finished else None,
        seconds=seconds,
        loaders=configurations,
        findings=tuple(finding for report in reports.values() for finding in report.findings),
        unchecked=tuple(sorted({code for report in reports.values() for code in report.unchecked})),
        memory=Memory(
            peak_bytes=max(filter(None, (use.peak_bytes for use in memory)), default=None),
            average_bytes=average([use.average_bytes for use in memory]),
        ),
        cpu=Cpu(
            seconds=cpu_seconds,
            cores_used=cpu_seconds / seconds if cpu_seconds is not None and seconds else None,
            cores_available=next((trial.cpu.cores_available for trial in trials), None),
        ),
        io=replace(
            io,
            read_bytes=_sum_known(trial.io.read_bytes for trial in trials),
            storage_read_bytes=_sum_known(trial.io.storage_read_bytes for trial in trials),
        ),
        notes=tuple(notes),
        path=str(folder.absolute()),
    )


def build_results(manifest: Manifest, trials: Sequence[TrialSummary]) -> list[MeasuredResult]:
    """Return one result to compare for each configuration among these trials."""
    results = []
    for name, repeats in _group_by_name(trials).items():
        typical, succeeded = _median_trial(repeats) or repeats[0], _successful_figures(repeats)
        settings = {
            **(typical.figures.loader_settings if typical.figures else {}),
            "factory": typical.trial.factory,
            "cache": average([figures.repeat.cache for figures in succeeded]),
            **{limit: value for limit, value in vars(typical.trial.limits).items() if value},
            **typical.trial.settings,
        }
        result = start_result(manifest, name, trials[0].run_id, typical.host, typical.versions)
        observations = tuple(figures.observation for figures in succeeded)
        results.append(
            msgspec.structs.replace(result, observations=observations, settings=settings, error=_first_error(repeats))
        )
    return results


def average(values: Sequence[T | None]) -> T | None:
    """Average the values that are known: numbers, dataclasses field by field, and tuples position by position.

    A span also gets the interval of its rate. Texts that differ, which only cache states can, become "mixed".
    """
    known: list[Any] = [value for value in values if value is not None]
    if not known:
        return None
    first = known[0]
    mean: Any
    if isinstance(first, tuple):
        positions = range(max(map(len, known)))
        mean = tuple(average([items[index] for items in known if index < len(items)]) for index in positions)
    elif is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in fields(first)]
        mean = replace(first, **{name: average([getattr(record, name) for record in known]) for name in names})
        if isinstance(mean, SpanWithInterval):
            rates = [span.samples_per_second for span in known if span.samples_per_second is not None]
            interval = intervals.mean_interval(rates)
            mean = replace(mean, low=interval.low, high=interval.high)
    elif isinstance(first, str):
        mean = first if len(set(known)) == 1 else "mixed"
    else:
        mean = round(fmean(known)) if all(isinstance(number, int) for number in known) else fmean(known)
    return mean  # type: ignore[no-any-return]


def average_stages(repeats: Sequence[tuple[Stage, ...]]) -> tuple[Stage, ...]:
    """Average the stages of several repeats, with the largest first.

    A stage that one repeat did not sample counts as zero there. Its line is that of its costliest repeat.
    """
    occurrences: dict[tuple[str, str | None], list[Stage]] = defaultdict(list)
    for stage in (stage for stages in repeats for stage in stages):
        occurrences[stage.name, stage.file].append(stage)
    sampled_repeats = sum(map(bool, repeats))
    averaged = []
    for stages in occurrences.values():
        totals = {amount: sum(getattr(stage, amount) for stage in stages) for amount in _STAGE_AMOUNTS}
        means: dict[str, Any] = {amount: total / sampled_repeats for amount, total in totals.items()}
        averaged.append(replace(max(stages, key=lambda stage: stage.share), **means))
    return tuple(sorted(averaged, key=lambda stage: -stage.share))


def _load_trials(folder: Path) -> list[TrialSummary]:
    return [analyse_trial(trial_folder, trial).summary for trial_folder, trial in read_trials(folder).items()]


def _group_by_name(trials: Iterable[TrialSummary]) -> dict[str, list[TrialSummary]]:
    repeats: dict[str, list[TrialSummary]] = {}
    for trial in trials:
        repeats.setdefault(trial.trial.name, []).append(trial)
    return repeats


def _successful_figures(trials: Iterable[TrialSummary]) -> list[TrialFigures]:
    return [trial.figures for trial in trials if trial.figures]


def _median_trial(repeats: Sequence[TrialSummary]) -> TrialSummary | None:
    """Return the successful repeat of median speed, which stands for its configuration."""
    rates = [(trial.figures.repeat.batches_per_second or 0, trial) for trial in repeats if trial.figures]
    ranked = [trial for _, trial in sorted(rates, key=lambda pair: pair[0])]
    return ranked[len(ranked) // 2] if ranked else None


def _diagnose(trial: TrialSummary) -> Report:
    """Return the trial's own report, with the findings and predictions that take too long to make for every repeat."""
    run = read_trial_run(trial.folder, trial.trial)
    profile = find_trial_loader(trial.trial, run)
    return summary.analyse(run, [profile] if profile else [], _COUNT_ADVICE)


def _sum_known(values: Iterable[Number | None]) -> Number | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _first_error(repeats: Sequence[TrialSummary]) -> str | None:
    failed = next((repeat.trial for repeat in repeats if repeat.trial.error), None)
    if failed is None:
        return None
    return f"Repeat {failed.repeat}: {failed.error}" if len(repeats) > 1 else failed.error


def _build_configuration(trials: Sequence[TrialSummary], median_report: Report | None) -> Configuration:
    typical, succeeded = _median_trial(trials) or trials[0], _successful_figures(trials)
    trial, warnings = typical.trial, [note for repeat in trials for note in repeat.trial.notes]
    # Without a successful repeat, every figure stays None or empty.
    values: dict[str, Any] = dict.fromkeys(field.name for field in fields(Configuration))
    values |= {"name": trial.name, "role": "train", "rank": 0, "host": typical.host or "", "verdict": "inconclusive"}
    values |= {"epoch_count": 0, "epochs": (), "stages": (), "what_if": (), "graph": ()}
    if typical.figures is not None and median_report is not None:
        values |= _average_figures(succeeded, typical.figures, median_report)
        warnings += _list_warnings(succeeded, typical.figures, median_report, wants_cold=trial.cold)
    values |= {
        "location": trial.factory,
        "factory": trial.factory,
        "settings": trial.settings,
        "error": _first_error(trials),
        "warnings": tuple(dict.fromkeys(warnings)),
        "repeats": tuple(figures.repeat for figures in succeeded),
        "data": trial.data,
        "data_bytes": trial.data_bytes,
        "max_time": trial.limits.max_time,
        "warmup_asked": trial.limits.asks_warmup,
    }
    return Configuration(**values)


def _average_figures(repeats: Sequence[TrialFigures], median: TrialFigures, median_report: Report) -> dict[str, Any]:
    """Return a configuration's measured fields: averages where each repeat has them, and else the median repeat's."""
    loader, mean = median_report.loaders[0], average([figures.repeat for figures in repeats])
    assert mean is not None
    to_mean_speed = (mean.batches_per_second or 1) / (loader.batches_per_second or 1)
    unique_rate, token_rate = loader.unique_samples_per_second, loader.tokens_per_second
    return {
        **vars(loader),
        **{name: value for name, value in vars(mean).items() if name != "number"},
        "unique_samples_per_second": unique_rate and unique_rate * to_mean_speed,
        "tokens_per_second": token_rate and token_rate * to_mean_speed,
        "stages": average_stages([figures.loader.stages for figures in repeats]),
        "what_if": rescale_predictions(loader.what_if, to_mean_speed),
        "shuffled": median.shuffled,
        "memory_advice": replace(median.memory_advice, peak_bytes=mean.peak_memory_bytes),
    }


def _list_warnings(
    succeeded: Sequence[TrialFigures], median: TrialFigures, median_report: Report, *, wants_cold: bool
) -> Iterator[str]:
    repeats = [figures.repeat for figures in succeeded]
    if any(repeat.steady is None for repeat in repeats):
        yield "The data ended during warm-up, so only the figures with warm-up exist. Shorten it, or add --epochs."
    elif (steady := median.repeat.steady) and steady.batches < _MIN_STEADY_BATCHES:
        yield f"Only {units.count(steady.batches, 'batch', 'batches')} came after warm-up: a rough figure."
    rates = [(repeat.steady or repeat).batches_per_second or 0 for repeat in repeats]
    cache_states = {repeat.cache for repeat in repeats}
    if max(rates) > _MAX_REPEAT_RATIO * min(rates):
        cause = "some were read cold" if len(cache_states) > 1 else "the machine's speed may have changed"
        ratio = units.ratio(max(rates) / max(min(rates), 1e-9))
        yield f"The repeats disagree: the fastest is {ratio} the slowest, and {cause}."
    if wants_cold and cache_states != {"cold"}:
        yield "--cold did not work: files on tmpfs, and files that some process has mapped, stay in memory."
    busy_notes = [figures.busy_machine_note for figures in succeeded if figures.busy_machine_note]
    yield from busy_notes[:1]
    yield from (note for note in median_report.notes if note not in busy_notes and not note.startswith("Not checked"))
