"""The pages for a benchmark, a tuning and advice on memory."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.benchmarking.result import Attempt, Benchmark, Build, Configuration, MemoryAdvice, Rate, Stretch, Tuning
from unstall.common import units
from unstall.report.document import Block, Heading, Page, Table
from unstall.report.file_calls import loader_blocks

_MAX_IN_FULL, _MAX_STAGES, _MAX_EPOCHS, _MAX_FINDINGS, _MAX_SAVINGS = 2, 5, 8, 3, 4
_MIN_SHARE = 0.01
_NOTABLE_SAVING = 1 << 20
_COLUMNS = ("samples/s", "95% interval", "with warm-up", "batches/s")


def of_benchmark(benchmark: Benchmark) -> Page:
    """All configurations side by side, and then each; of many, only the main points."""
    loaders = benchmark.loaders
    repeats = max((len(one.repeats) for one in loaders), default=0)
    text = f"{units.count(len(loaders), 'configuration')}, {units.count(repeats, 'repeat')}"
    rows = [
        (one.name, *_rates(one), units.duration(one.first_batch_seconds), *_memory(one)[::2])
        if one.repeats
        else (one.name, "failed", *[""] * 6)
        for one in loaders
    ]
    page: Page = [
        Heading("BENCHMARK", f"{text}{', interleaved' * (len(loaders) > 1 and repeats > 1)}."),
        Table(("", *_COLUMNS, "first batch", "peak memory", "read"), rows, left=(0, 7), extra=(4, 3, 5)),
    ]
    if not all(one.error for one in loaders):
        page.append("samples/s is after warm-up, and memory is counted from just before the factories ran.")
    for one in loaders:
        page.append(Heading(one.name, f"({one.factory})", "bad" if one.error else "plain"))
        page += [f"Failed: {one.error}"] * bool(one.error)
        findings = [finding for finding in benchmark.findings if finding.loader == one.name]
        if one.repeats and len(loaders) <= _MAX_IN_FULL:
            page += [*_in_full(one), *loader_blocks(one, _MAX_FINDINGS)]
            page += [f"{f.code}{_at(f.location)}: {f.message} Fix: {f.remedy}" for f in findings[:_MAX_FINDINGS]]
        elif one.repeats:
            top = ", ".join(f"{s.name}{_at(s.location)} {units.percent(s.share)}" for s in one.stages[:2])
            codes = ", ".join(finding.code for finding in findings)
            page += filter(None, [top and f"Stages: {top}.", codes and f"Findings: {codes}.", *_facts(one)])
        page += [f"Warning: {warning}" for warning in one.warnings]
    if benchmark.exit_status is None:
        page.append(Heading("Note:", benchmark.notes[0], "unsure"))
    return page


def of_tuning(tuning: Tuning) -> Page:
    """The arguments to paste, and then the evidence."""
    rows = [
        (
            " ".join(f"{name}={value}" for name, value in one.settings.items()),
            *_attempt(one),
            ", ".join(["as given"] * (one is tuning.attempts[0]) + ["chosen"] * (one == tuning.best)),
        )
        for one in tuning.attempts
    ]
    columns = ("tried", "samples/s", "predicted", "waiting", "peak memory", "repeats", "")
    return [
        Heading("FED" if tuning.fed else "NOT FED", tuning.reason, "good" if tuning.fed else "bad"),
        Heading("Use:", tuning.arguments),
        *tuning.notes,
        Heading("Trials", f"under a step of {units.duration(tuning.step_seconds)}"),
        Table(columns, rows, left=(0, 6), extra=(5, 2)),
        *(f"{row[0]} failed: {one.error}" for row, one in zip(rows, tuning.attempts, strict=True) if one.error),
    ]


def of_memory(advice: MemoryAdvice) -> Iterator[Block]:
    """The figures in a line, and a line for each saving."""
    ahead = f", and the workers hold up to {units.size(advice.prefetched_bytes)}" if advice.prefetched_bytes else ""
    yield (
        f"Memory: peak {units.size(advice.peak_bytes)}, retained {units.size(advice.retained_bytes)}, growth per batch "
        f"{units.size(advice.growth_bytes_per_batch)}. Size of a batch: {units.size(advice.batch_bytes)}{ahead}."
    )
    for saving in advice.savings[:_MAX_SAVINGS]:
        if saving.saved_bytes >= min(_NOTABLE_SAVING, (advice.peak_bytes or 0) / 10):
            yield f"To save {units.size(saving.saved_bytes)}: {saving.message}"


def _attempt(one: Attempt) -> tuple[str, ...]:
    if not one.repeats:
        return "failed", "", "", "", ""
    predicted = units.number(one.predicted_samples_per_second) if one.predicted_samples_per_second else ""
    figures = units.percent(one.wait_fraction), units.size(one.peak_memory_bytes)
    return units.number(one.samples_per_second), predicted, *figures, str(one.repeats)


def _in_full(one: Configuration) -> Iterator[Block]:
    stages = [
        (units.percent(s.share), s.name + (f" > {s.detail}" if s.detail else ""), s.location or "")
        for s in one.stages[:_MAX_STAGES]
        if s.share >= _MIN_SHARE
    ]
    if stages:
        yield Table(("share", "stage", "line"), stages, left=(1, 2))
    spans = [
        ("all", one),
        *((f"epoch {n}", e) for n, e in enumerate(one.epochs[:_MAX_EPOCHS], 1) if len(one.epochs) > 1),
    ]
    rows = [(title, units.number(s.batches), *_rates(s), _latency(s), *_memory(s)) for title, s in spans]
    columns = ("", "batches", *_COLUMNS, "p50, p90, p99", "peak", "average", "read")
    yield Table(columns, rows, left=(0, 9), extra=(3, 5, 4, 8))
    yield from filter(None, _facts(one))
    if one.memory_advice is not None:
        yield from of_memory(one.memory_advice)


def _facts(one: Configuration) -> Iterator[str]:
    built = [
        _built(what, build) for what, build in (("Dataset", one.dataset_build), ("Loader", one.loader_build)) if build
    ]
    yield " ".join(built + [f"On disk: {units.size(one.data_bytes)}."] * (one.data is not None))


def _built(what: str, build: Build) -> str:
    memory = f"peak {units.size(build.peak_memory_bytes)}, keeps {units.size(build.kept_memory_bytes)}"
    return f"{what} built in {units.duration(build.seconds)} ({memory})."


def _rates(stretch: Stretch) -> tuple[str, str, str, str]:
    steady: Rate | None = stretch.steady
    interval = f"{units.number(steady.low)} to {units.number(steady.high)}" if steady and steady.low else ""
    rates = (
        steady.samples_per_second if steady else None,
        stretch.samples_per_second,
        (steady or stretch).batches_per_second,
    )
    after, overall, batches = map(units.number, rates)
    return after, interval, overall, batches


def _latency(stretch: Stretch) -> str:
    waits = stretch.wait_percentiles
    return ", ".join(map(units.duration, (waits.p50, waits.p90, waits.p99))) if waits else units.NOT_MEASURED


def _memory(stretch: Stretch) -> tuple[str, str, str]:
    sizes = units.size(stretch.peak_memory_bytes), units.size(stretch.average_memory_bytes)
    return *sizes, stretch.cache or units.NOT_MEASURED


def _at(location: str | None) -> str:
    return f" ({location})" if location else ""
