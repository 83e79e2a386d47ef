"""From what the user asked for to one job for each configuration."""

from __future__ import annotations

import itertools
import math
import numbers
import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

from unstall.benchmarking import data_files, factories
from unstall.benchmarking.job import Job, Named
from unstall.common.errors import UsageError
from unstall.common.masking.text import mask_value
from unstall.runfile import masked
from unstall.runfile.trial import Limits, Trial

MAX_CONFIGURATIONS, MAX_REPEATS, MAX_EPOCHS = 1000, 1000, 10_000
_MAX_STORED = 1e18

Source = Named | Iterable[Any]
Data = str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]] | None


def number(name: str, value: Any, least: float, most: float = math.inf, *, whole: bool = False) -> Any:
    """As Python's own type, since NumPy's cannot be stored. Raises UsageError unless it is within the bounds."""
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if is_number and least <= value <= min(most, _MAX_STORED):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    most = min(most, _MAX_STORED) if is_number and value > _MAX_STORED else most
    bounds = f"from {least:g} to {most:,g}" if most < math.inf else f"of at least {least:g}"
    raise UsageError(f"{name} must be a {'whole ' * whole}number {bounds}, not {reprlib.repr(value)}.")


def optional_number(name: str, value: Any, least: float, most: float = math.inf, *, whole: bool = False) -> Any:
    """The same, or None."""
    return None if value is None else number(name, value, least, most, whole=whole)


def _checked(limits: Limits) -> Limits:
    return replace(
        limits,
        epochs=number("epochs", limits.epochs, 1, MAX_EPOCHS, whole=True),
        max_time=optional_number("max-time", limits.max_time, 0.001),
        max_batches=optional_number("max-batches", limits.max_batches, 1, whole=True),
        warmup_time=optional_number("warmup-time", limits.warmup_time, 0),
        warmup_batches=optional_number("warmup-batches", limits.warmup_batches, 0, whole=True),
    )


def jobs(
    sources: Sequence[Source | Mapping[str, Source]], sweep: Mapping[str, Iterable[Any]], data: Data, common: Job
) -> list[Job]:
    """Each source with each combination of the sweep. `common` has all that they share."""
    named = _named(sources)
    for key, values in sweep.items():
        if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
            raise UsageError(f"The sweep of {key} needs a list of values, not {mask_value(key, repr(values))}.")
        if key in common.arguments:
            raise UsageError(f"{key} is both set and swept. Give it once.")
    axes = {key: list(itertools.islice(values, MAX_CONFIGURATIONS + 1)) for key, values in sweep.items()}
    if not 0 < (count := len(named) * math.prod(map(len, axes.values()))) <= MAX_CONFIGURATIONS:
        raise UsageError(f"That makes {count:,} configurations, and a benchmark takes 1 to {MAX_CONFIGURATIONS:,}.")
    for name in ("dataset", "count_fn", "sync_fn"):
        if (function := getattr(common, name)) is not None:
            check_function(name, function)
    paths = data if isinstance(data, Mapping) else {"": data}
    if unknown := paths.keys() - {"", *(name for name, _ in named)}:
        raise UsageError(
            f"There is data for {min(map(str, unknown))}, but the factories are {', '.join(n for n, _ in named)}."
        )
    made, sizes, taken = [], {}, Counter[str]()
    for (name, source), values in itertools.product(named, itertools.product(*axes.values())):
        swept = dict(zip(axes, values, strict=True))
        job = _job(source, replace(common, arguments={**common.arguments, **swept}))
        settings = (f"{key}={value}" for key, value in factories.storable(swept).items())
        label = masked.source_name(" ".join([name, *settings]))
        taken[label] += 1
        path = _data_path(paths.get(name, paths.get("")), job)
        if path is not None and path not in sizes:
            sizes[path] = data_files.size(path)
        label += f" #{taken[label]}" * (taken[label] > 1)
        trial = replace(
            job.trial, name=label.encode(errors="replace").decode(), data=path, data_bytes=sizes.get(path or "")
        )
        made.append(replace(job, trial=trial))
    return made


def common(limits: Limits, *, cold: bool = False, timeout: float | None = None, **fields: Any) -> Job:
    """A job that lacks only its factory."""
    trial = Trial(name="", repeat=1, factory="", settings={}, limits=_checked(limits), cold=bool(cold))
    return Job(trial=trial, factory="", timeout=optional_number("timeout", timeout, 0.001), **fields)


def _named(sources: Sequence[Source | Mapping[str, Source]]) -> list[tuple[str, Source]]:
    found: list[tuple[str, Source]] = []
    sources = [one for source in sources for one in (source if _lists_factories(source) else [source])]
    plain = Counter(factories.split(one)[1] for one in {one for one in sources if isinstance(one, str)})
    for source in sources:
        if isinstance(source, Mapping):
            found += [(str(name), one) for name, one in source.items()]
        elif isinstance(source, str):
            name = factories.split(source)[1]
            found.append((source if plain[name] > 1 else name, source))
        else:
            found.append((factories.name_of(source), source))
    return found


def _lists_factories(source: object) -> TypeGuard[Sequence[Named]]:
    """A list of functions is not meant as a list of batches."""
    is_list = isinstance(source, (list, tuple)) and len(source) > 0
    return is_list and all(callable(one) or (isinstance(one, str) and ".py:" in one) for one in source)  # type: ignore[attr-defined]


def check_function(name: str, function: object) -> None:
    """Raises UsageError."""
    if isinstance(function, str):
        factories.split(function)
    elif not callable(function):
        raise UsageError(f"{name} must be a function or FILE.py:NAME, not {reprlib.repr(function)}.")


def _job(source: Any, job: Job) -> Job:
    is_live = not isinstance(source, (str, type)) and hasattr(type(source), "__iter__")
    is_live |= not isinstance(source, str) and not callable(source) and hasattr(type(source), "__getitem__")
    if is_live and (job.arguments or job.dataset):
        raise UsageError(
            "A loader that is already built takes no arguments or dataset. Give a function that builds it."
        )
    if not is_live:
        check_function("A factory", source)
    shown = source if isinstance(source, str) else factories.name_of(source)
    trial = replace(job.trial, factory=shown, settings=factories.storable(job.arguments))
    return replace(job, trial=trial, factory=(lambda: source) if is_live else source, live=is_live)


def _data_path(path: str | os.PathLike[str] | None, job: Job) -> str | None:
    if path is None:
        if job.trial.cold:
            raise UsageError("--cold needs to know the dataset's files. Name them with --data PATH.")
        return None
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"data must be a path, or a mapping of factories to paths, not {reprlib.repr(path)}.")
    text = os.fspath(path)
    for key, value in job.arguments.items():
        text = text.replace(f"{{{key}}}", str(value)) if f"{{{key}}}" in text else text
    return text
