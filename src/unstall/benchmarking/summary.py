"""Put a benchmark's trials together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from unstall.analysis.result import Cpu, Io, Memory, Report
from unstall.analysis.what_if.predictor import rescale_predictions
from unstall.benchmarking import merging
from unstall.benchmarking.measured import Figures, Measured
from unstall.benchmarking.result import Benchmark, Configuration, Repeat
from unstall.common import units
from unstall.comparison import observing
from unstall.comparison.result import Result
from unstall.runfile.run import Manifest

_DISAGREEMENT = 1.2  # the fastest repeat over the slowest
_FEW_BATCHES = 8


def by_name(trials: list[Measured]) -> dict[str, list[Measured]]:
    """The repeats of each configuration."""
    found: dict[str, list[Measured]] = {}
    for one in trials:
        found.setdefault(one.trial.name, []).append(one)
    return found


def typical(repeats: list[Measured]) -> Measured | None:
    """The one of median speed, which is the one to diagnose."""
    done = sorted((one.figures.repeat.batches_per_second or 0, at) for at, one in enumerate(repeats) if one.figures)
    return repeats[done[len(done) // 2][1]] if done else None


def report(
    manifest: Manifest, trials: list[Measured], diagnoses: Mapping[str, Report], *, finished: bool, path: str
) -> Benchmark:
    """`diagnoses` has the report on the typical repeat of each configuration."""
    loaders = tuple(_configuration(repeats, diagnoses.get(name)) for name, repeats in by_name(trials).items())
    failed = sum(one.error is not None for one in loaders)
    seconds, cpu = _total(one.seconds for one in trials), _total(one.cpu.seconds for one in trials)
    done = [one for one in trials if one.figures]
    stepped = any(one.trial.limits.step_time for one in trials)
    return Benchmark(
        complete=finished and not failed,
        verdict="inconclusive",
        reason="A benchmark has no training step to wait for." if not stepped else "These are the trials of a tuning.",
        wait_fraction=None,
        max_speedup=None,
        command=manifest.command,
        exit_status=int(bool(failed)) if finished else None,
        seconds=seconds,
        loaders=loaders,
        findings=tuple(finding for one in diagnoses.values() for finding in one.findings),
        unchecked=tuple(sorted({code for one in diagnoses.values() for code in one.unchecked})),
        memory=Memory(
            peak_bytes=max(filter(None, (one.memory.peak_bytes for one in done)), default=None),
            average_bytes=merging.mean([one.memory.average_bytes for one in done]),
        ),
        cpu=Cpu(
            seconds=cpu,
            cores_used=cpu / seconds if cpu is not None and seconds else None,
            cores_available=next((one.cpu.cores_available for one in trials), None),
        ),
        io=replace(
            next(
                (one.io for one in diagnoses.values() if len(loaders) == 1),
                Io(read_bytes=None, storage_read_bytes=None),
            ),
            read_bytes=_total(one.io.read_bytes for one in trials),
            storage_read_bytes=_total(one.io.storage_read_bytes for one in trials),
        ),
        notes=(
            *(["The benchmark was stopped or is still running. These are the repeats that ended."] * (not finished)),
            *(f"{one.name}: {warning}" for one in loaders for warning in filter(None, (one.error, *one.warnings))),
        ),
        path=path,
    )


def results(manifest: Manifest, trials: list[Measured]) -> list[Result]:
    """For comparing: one for each configuration."""
    found = []
    for name, repeats in by_name(trials).items():
        shown = typical(repeats) or repeats[0]
        trial, figures = shown.trial, shown.figures
        limits = {key: value for key, value in vars(trial.limits).items() if value}
        found.append(
            replace(
                observing.result(manifest, name, trials[0].identity, shown.host, shown.versions),
                observations=tuple(one.figures.observation for one in repeats if one.figures),
                settings={
                    **(observing.settings(figures.source) if figures else {}),
                    "factory": trial.factory,
                    "cache": merging.mean([r.cache for r in _repeats(repeats)]),
                    **limits,
                    **trial.settings,
                },
                error=_error(repeats),
            )
        )
    return found


def _total(values: Iterator[Any]) -> Any:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _repeats(trials: list[Measured]) -> list[Repeat]:
    return [one.figures.repeat for one in trials if one.figures]


def _error(trials: list[Measured]) -> str | None:
    failed = next((one.trial for one in trials if one.trial.error), None)
    return f"{f'Repeat {failed.repeat}: ' * (len(trials) > 1)}{failed.error}" if failed else None


def _configuration(trials: list[Measured], diagnosis: Report | None) -> Configuration:
    shown = typical(trials) or trials[0]
    trial, figures = shown.trial, shown.figures
    values: dict[str, Any] = dict.fromkeys(field.name for field in fields(Configuration))
    values |= {"name": trial.name, "role": "train", "rank": 0, "host": shown.host or "", "verdict": "inconclusive"}
    values |= {"epoch_count": 0, "epochs": (), "stages": (), "what_if": (), "graph": ()}
    if figures is not None and diagnosis is not None:
        loader, average = diagnosis.loaders[0], merging.mean(_repeats(trials))
        assert average is not None
        values |= vars(loader) | {key: value for key, value in vars(average).items() if key != "number"}
        scale = (average.batches_per_second or 1) / (loader.batches_per_second or 1)
        values |= {
            key: values[key] and values[key] * scale for key in ("unique_samples_per_second", "tokens_per_second")
        }
        values |= {
            "stages": merging.stages([one.figures.loader.stages for one in trials if one.figures]),
            "what_if": rescale_predictions(loader.what_if, scale),
            "shuffled": figures.source.shuffled,
            "memory_advice": replace(figures.advice, peak_bytes=average.peak_memory_bytes),
        }
    values |= {
        "location": trial.factory,
        "factory": trial.factory,
        "settings": trial.settings,
        "error": _error(trials),
        "warnings": tuple(dict.fromkeys(_warnings(trials, figures, diagnosis))),
        "repeats": tuple(_repeats(trials)),
        "data": trial.data,
        "data_bytes": trial.data_bytes,
        "max_time": trial.limits.max_time,
        "warmup_asked": trial.limits.asks_warmup,
    }
    return Configuration(**values)


def _warnings(trials: list[Measured], shown: Figures | None, diagnosis: Report | None) -> Iterator[str]:
    yield from (note for one in trials for note in one.trial.notes)
    if shown is None or diagnosis is None:
        return
    repeats = _repeats(trials)
    if any(repeat.steady is None for repeat in repeats):
        yield "The data ended during warm-up, so only the figures with warm-up exist. Shorten it, or add --epochs."
    elif shown.repeat.steady and shown.repeat.steady.batches < _FEW_BATCHES:
        yield f"Only {units.count(shown.repeat.steady.batches, 'batch', 'batches')} came after warm-up: a rough figure."
    rates = [(repeat.steady or repeat).batches_per_second or 0 for repeat in repeats]
    if len(rates) > 1 and max(rates) > _DISAGREEMENT * min(rates):
        cause = "some were read cold" if len({r.cache for r in repeats}) > 1 else "the machine's speed may have changed"
        spread = units.ratio(max(rates) / max(min(rates), 1e-9))
        yield f"The repeats disagree: the fastest is {spread} the slowest, and {cause}."
    if trials[0].trial.cold and any(repeat.cache != "cold" for repeat in repeats):
        yield "--cold did not work: files on tmpfs, and files that some process has mapped, stay in memory."
    busy = [one.figures.busy_note for one in trials if one.figures and one.figures.busy_note]
    yield from busy[:1]
    yield from (note for note in diagnosis.notes if note not in busy and not note.startswith("Not checked"))
