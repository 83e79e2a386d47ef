"""Check what the user asked for, and turn it into one job for each configuration."""

from __future__ import annotations

import itertools
import math
import numbers
import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from unstall.benchmarking.trials.job import FunctionOrName, TrialJob, parse_function_name, short_name, storable_settings
from unstall.common import page_cache
from unstall.common.errors import UsageError
from unstall.common.masking.text import mask_source_name, mask_value
from unstall.runfile.trial import Trial, TrialLimits

# More than these is a slip of the keyboard, and would run for days.
MAX_CONFIGURATIONS = 1000
MAX_REPEATS = 1000
MAX_EPOCHS = 10_000
_MAX_STORABLE_NUMBER = 1e18  # fits a 64-bit integer
_MIN_SECONDS = 0.001

FactoryOrLoader = FunctionOrName | Iterable[Any]
DataPaths = str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]] | None


def require_number(name: str, value: Any, least: float, most: float = math.inf, *, whole: bool = False) -> Any:
    """Return the value as a Python number, since NumPy's cannot be stored. Raise UsageError if it is out of bounds."""
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if is_number and value > _MAX_STORABLE_NUMBER:
        most = min(most, _MAX_STORABLE_NUMBER)
    if is_number and least <= value <= most:
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    bounds = f"from {least:g} to {most:,g}" if most < math.inf else f"of at least {least:g}"
    raise UsageError(f"{name} must be a {'whole number' if whole else 'number'} {bounds}, not {reprlib.repr(value)}.")


def optional_number(name: str, value: Any, least: float, most: float = math.inf, *, whole: bool = False) -> Any:
    """Check a value as `require_number` does, but let None through."""
    return None if value is None else require_number(name, value, least, most, whole=whole)


def require_function(name: str, function: object) -> None:
    """Raise UsageError unless the argument is a function, or names one in a file that exists."""
    if isinstance(function, str):
        parse_function_name(function)
    elif not callable(function):
        raise UsageError(f"{name} must be a function or FILE.py:NAME, not {reprlib.repr(function)}.")


def make_template(limits: TrialLimits, *, cold: bool = False, timeout: float | None = None, **fields: Any) -> TrialJob:
    """Return a job with all that the configurations share, and no factory yet. `fields` are those of `TrialJob`."""
    limits = replace(
        limits,
        epochs=require_number("epochs", limits.epochs, 1, MAX_EPOCHS, whole=True),
        max_time=optional_number("max-time", limits.max_time, _MIN_SECONDS),
        max_batches=optional_number("max-batches", limits.max_batches, 1, whole=True),
        warmup_time=optional_number("warmup-time", limits.warmup_time, 0),
        warmup_batches=optional_number("warmup-batches", limits.warmup_batches, 0, whole=True),
    )
    for name in ("dataset", "count_fn", "sync_fn"):
        if fields.get(name) is not None:
            require_function(name, fields[name])
    trial = Trial(name="", repeat=1, factory="", settings={}, limits=limits, cold=bool(cold))
    return TrialJob(trial=trial, factory="", timeout=optional_number("timeout", timeout, _MIN_SECONDS), **fields)


def plan_jobs(
    sources: Sequence[FactoryOrLoader | Mapping[str, FactoryOrLoader]],
    sweep: Mapping[str, Iterable[Any]],
    data: DataPaths,
    template: TrialJob,
) -> list[TrialJob]:
    """Return a job for each factory with each combination of the swept values."""
    named_sources = list(_name_sources(sources))
    combinations = _expand_sweep(sweep, template.arguments, len(named_sources))
    paths = data if isinstance(data, Mapping) else {"": data}
    names = [name for name, _ in named_sources]
    if unknown := paths.keys() - {"", *names}:
        raise UsageError(f"There is data for {min(map(str, unknown))}, but the factories are {', '.join(names)}.")
    jobs = []
    data_sizes: dict[str, int] = {}
    label_counts = Counter[str]()
    for (name, source), swept in itertools.product(named_sources, combinations):
        job = _set_factory(replace(template, arguments={**template.arguments, **swept}), source)
        settings = (f"{key}={value}" for key, value in storable_settings(swept).items())
        label = mask_source_name(" ".join([name, *settings])).encode(errors="replace").decode()
        label_counts[label] += 1
        if label_counts[label] > 1:
            label += f" #{label_counts[label]}"
        trial = replace(job.trial, name=label)
        if (path := _expand_data_path(paths.get(name, paths.get("")), job)) is not None:
            if path not in data_sizes:
                data_sizes[path] = page_cache.data_size(path)
            trial = replace(trial, data=path, data_bytes=data_sizes[path])
        jobs.append(replace(job, trial=trial))
    return jobs


def _expand_sweep(
    sweep: Mapping[str, Iterable[Any]], fixed: Mapping[str, Any], factory_count: int
) -> list[dict[str, Any]]:
    """Return every combination of the swept values. Raise UsageError if that makes too many configurations."""
    for key, values in sweep.items():
        if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
            raise UsageError(f"The sweep of {key} needs a list of values, not {mask_value(key, repr(values))}.")
        if key in fixed:
            raise UsageError(f"{key} is both set and swept. Give it once.")
    axes = [list(itertools.islice(values, MAX_CONFIGURATIONS + 1)) for values in sweep.values()]
    if not 0 < (count := factory_count * math.prod(map(len, axes))) <= MAX_CONFIGURATIONS:
        raise UsageError(f"That makes {count:,} configurations, and a benchmark takes 1 to {MAX_CONFIGURATIONS:,}.")
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*axes)]


def _name_sources(arguments: Sequence[Any]) -> Iterator[tuple[str, FactoryOrLoader]]:
    """Yield each factory with its name: its key in a mapping, its function's name, or its whole path if need be."""
    sources = [source for argument in arguments for source in (argument if _is_factory_list(argument) else [argument])]
    paths = {source for source in sources if isinstance(source, str)}
    name_counts = Counter(parse_function_name(path).name for path in paths)
    for source in sources:
        if isinstance(source, Mapping):
            yield from ((str(name), factory) for name, factory in source.items())
        elif isinstance(source, str):
            name = parse_function_name(source).name
            yield source if name_counts[name] > 1 else name, source
        else:
            yield short_name(source), source


def _is_factory_list(argument: object) -> bool:
    """Return whether the argument is a list of functions, which is not meant as a list of batches."""
    if not isinstance(argument, (list, tuple)) or not argument:
        return False
    return all(callable(item) or (isinstance(item, str) and ".py:" in item) for item in argument)


def _is_built_loader(source: object) -> bool:
    if isinstance(source, (str, type)):
        return False
    return hasattr(type(source), "__iter__") or (not callable(source) and hasattr(type(source), "__getitem__"))


def _set_factory(job: TrialJob, source: Any) -> TrialJob:
    name = source if isinstance(source, str) else short_name(source)
    job = replace(job, trial=replace(job.trial, factory=name, settings=storable_settings(job.arguments)))
    if not _is_built_loader(source):
        require_function("A factory", source)
        return replace(job, factory=source)
    if job.arguments or job.dataset:
        raise UsageError(
            "A loader that is already built takes no arguments or dataset. Give a function that builds it."
        )
    return replace(job, factory=lambda: source, is_prebuilt=True)


def _expand_data_path(path: str | os.PathLike[str] | None, job: TrialJob) -> str | None:
    """Return the path of the job's data, with each `{key}` replaced by that argument."""
    if path is None:
        if job.trial.cold:
            raise UsageError("--cold needs to know the dataset's files. Name them with --data PATH.")
        return None
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"data must be a path, or a mapping of factories to paths, not {reprlib.repr(path)}.")
    text = os.fspath(path)
    for key, value in job.arguments.items():
        if (placeholder := f"{{{key}}}") in text:  # the text of any other argument may be huge
            text = text.replace(placeholder, str(value))
    return text
