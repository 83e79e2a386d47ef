"""Load the results behind each argument of `compare`, `check` and `history add`."""

from __future__ import annotations

import itertools
import os
import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from unstall.benchmarking.summary import load_results
from unstall.common.errors import RunFileError, UsageError
from unstall.common.masking.text import mask_label
from unstall.common.masking.words import MASK
from unstall.comparison import selection
from unstall.comparison.run_figures import summarize_run
from unstall.comparison.user_metrics import files, records
from unstall.runfile import history
from unstall.runfile.benchmark_folder import is_benchmark
from unstall.runfile.masked import mask_results
from unstall.runfile.reader import find_nested_runs, read_run
from unstall.runfile.results import MeasuredResult

PathOrRecords = str | os.PathLike[str] | Iterable[object]


class ResultSource(NamedTuple):
    """The results from one argument. The label tells them from others of the same name."""

    label: str
    results: list[MeasuredResult]
    is_history: bool = False


def load_source(given: PathOrRecords, tag_columns: Collection[str] = ()) -> ResultSource:
    """Load a run, a benchmark, a folder of them, a history, a file of metrics, a list of paths, or records.

    `PATH:NAME` selects some of the results. `tag_columns` are tags in the user's metrics even if they hold numbers.
    """
    if not isinstance(given, (str, os.PathLike)):
        return _load_objects(given, tag_columns)
    text = os.fspath(given)
    # Both the path and the name may contain colons, so the longest prefix that exists is the path.
    ends = [len(text), *(index for index in range(len(text) - 1, 0, -1) if text[index] == ":")]
    if (end := next((end for end in ends if os.path.exists(text[:end])), None)) is None:
        raise RunFileError(
            f"{text or repr(text)} does not exist. Give a run's folder, a history, or a JSON or CSV file."
        )
    source = _load_path(Path(text[:end]), tag_columns)
    if not source.results:
        raise RunFileError(f"{text[:end]} holds no results yet. Give a run that has measured something.")
    return source._replace(results=_require_name(source, text[end + 1 :])) if end < len(text) else source


def load_baseline(against: PathOrRecords, checked: ResultSource, tag_columns: Collection[str]) -> ResultSource:
    """Load the baseline of `check`, which may also be the name of some results in the checked source itself."""
    if not isinstance(against, str):
        return load_source(against, tag_columns)
    may_be_name = against.endswith(".py") or ".py:" in against or not os.path.exists(against)
    if may_be_name and (results := selection.select_by_name(checked.results, against)):
        return ResultSource(checked.label, results)
    try:
        return load_source(against, tag_columns)
    except RunFileError as error:
        if len(checked.results) < 2 or checked.is_history:
            raise
        if selection.select_by_name(checked.results, mask_label(against)):
            return ResultSource(checked.label, _require_name(checked, against))
        names = selection.list_names(result.name for result in checked.results)
        raise UsageError(f"{error} Or name one of those in {checked.label}: {names}.") from error


def label_by_source(sources: Sequence[ResultSource]) -> list[MeasuredResult]:
    """Return all results, renaming by their source's label those that would otherwise pass for repeats."""
    keys_by_source = [{result.key for result in source.results} for source in sources]
    key_counts = Counter(key for keys in keys_by_source for key in keys)
    label_counts = Counter[str]()
    results = []
    for source, keys in zip(sources, keys_by_source, strict=True):
        label_counts[source.label] += 1
        number = label_counts[source.label]
        label = f"{source.label} #{number}" if number > 1 else source.label
        for result in source.results:
            if key_counts[result.key] > 1 or (result.kind == "run" and len(sources) > 1):
                result = replace(result, name=label if len(keys) == 1 else f"{label}:{result.name}")
            results.append(result)
    return results


def _load_objects(given: object, tag_columns: Collection[str]) -> ResultSource:
    if hasattr(given, "columns") and hasattr(given, "to_dict"):
        given = given.to_dict("records")  # a data frame iterates over its headings
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise UsageError(f"{reprlib.repr(given)} cannot be compared. Give a run's folder, a file or records.")
    items = [given] if isinstance(given, Mapping) else list(itertools.islice(given, records.MAX_VALUES + 1))
    if len(items) > records.MAX_VALUES:
        raise records.too_many_values("The list")
    if items and all(isinstance(item, (str, os.PathLike)) for item in items):
        return _merge_as_repeats([load_source(path, tag_columns) for path in items])
    return ResultSource("records", mask_results(records.read_objects(items, tag_columns)))


def _load_path(path: Path, tag_columns: Collection[str]) -> ResultSource:
    label = str(path)
    if path.suffix == ".py":
        raise RunFileError(
            f"{path} is a program, not a result. Measure it first with `unstall bench` or `unstall run`."
        )
    if not path.is_dir():
        return ResultSource(label, mask_results(files.read_metrics_file(path, tag_columns)))
    if history.is_history(path):
        return ResultSource(label, history.read_history(path), is_history=True)
    if is_benchmark(path):
        return ResultSource(label, load_results(path))
    try:
        return ResultSource(label, mask_results([summarize_run(read_run(path))]))
    except RunFileError:
        if not (run_folders := find_nested_runs(path)):
            raise
    return _merge_as_repeats([_load_path(folder, tag_columns) for folder in run_folders])._replace(label=label)


def _merge_as_repeats(sources: Sequence[ResultSource]) -> ResultSource:
    results = [result for source in sources for result in source.results]
    return ResultSource(sources[0].label, results, is_history=len(sources) == 1 and sources[0].is_history)


def _require_name(source: ResultSource, name: str) -> list[MeasuredResult]:
    """Select results by a name as typed or as masked. Raise UsageError if none has it, or if masking hides it."""
    if results := selection.select_by_name(source.results, name):
        return results
    name = mask_label(name)
    if not (results := selection.select_by_name(source.results, name)):
        names = selection.list_names(result.name for result in source.results)
        raise UsageError(f"{source.label} has no {name}. It has: {names}.")
    if any(word.endswith(f"={MASK}") for word in name.split()):
        raise selection.masked_value_error(name)
    return results
