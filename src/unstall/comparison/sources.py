"""Find the results behind what the user gave to `compare`, `check` or `history add`."""

from __future__ import annotations

import itertools
import os
import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from unstall.benchmarking import loading
from unstall.common.errors import RunFileError, UsageError
from unstall.common.masking.text import mask_label
from unstall.common.masking.words import MASK
from unstall.comparison import choosing, observing, records
from unstall.comparison.record_rows import MAX_VALUES, too_many
from unstall.comparison.result import Result
from unstall.runfile import documents, history, masked
from unstall.runfile.reader import find_nested_runs, read_run

Given = str | os.PathLike[str] | Iterable[object]


class Found(NamedTuple):
    """`label` tells its results from others of the same name."""

    label: str
    results: list[Result]
    is_history: bool = False


def find(given: Given, labels: Collection[str] = ()) -> Found:
    """A run, a benchmark, a folder of them, a history, a file of records, or records. `PATH:NAME` chooses a part."""
    if not isinstance(given, (str, os.PathLike)):
        if hasattr(given, "columns") and hasattr(given, "to_dict"):
            given = given.to_dict("records")  # a data frame iterates over its headings
        if not isinstance(given, Iterable) or isinstance(given, bytes):
            raise UsageError(f"{reprlib.repr(given)} cannot be compared. Give a run's folder, a file or records.")
        listed = [given] if isinstance(given, Mapping) else list(itertools.islice(given, MAX_VALUES + 1))
        if len(listed) > MAX_VALUES:
            raise too_many("The list")
        if listed and all(isinstance(one, (str, os.PathLike)) for one in listed):
            return together([find(one, labels) for one in listed])  # type: ignore[arg-type]
        return Found("records", masked.results(records.from_objects(listed, labels)))
    text = os.fspath(given)
    ends = [len(text), *(at for at in range(len(text) - 1, 0, -1) if text[at] == ":")]
    if (end := next((end for end in ends if os.path.exists(text[:end])), None)) is None:
        raise RunFileError(
            f"{text or repr(text)} does not exist. Give a run's folder, a history, or a JSON or CSV file."
        )
    found = _at(Path(text[:end]), labels)
    if not found.results:
        raise RunFileError(f"{text[:end]} holds no results yet. Give a run that has measured something.")
    return found._replace(results=named(found, text[end + 1 :])) if end < len(text) else found


def named(found: Found, name: str) -> list[Result]:
    """Raises UsageError if there is none."""
    if chosen := choosing.named(found.results, name):
        return chosen
    if chosen := choosing.named(found.results, name := mask_label(name)):
        if any(word.endswith(f"={MASK}") for word in name.split()):
            raise choosing.masked_error(name)
        return chosen
    raise UsageError(f"{found.label} has no {name}. It has: {choosing.listed(r.name for r in found.results)}.")


def together(several: Sequence[Found]) -> Found:
    """Results of the same name become repeats."""
    results = [result for found in several for result in found.results]
    return Found(several[0].label, results, is_history=len(several) == 1 and several[0].is_history)


def apart(several: Sequence[Found]) -> list[Result]:
    """Results of the same name stay apart, under the labels of their sources."""
    keys = [{(r.scenario, r.name) for r in found.results} for found in several]
    shared, seen, results = Counter(key for own in keys for key in own), Counter[str](), []
    for found, own in zip(several, keys, strict=True):
        seen[found.label] += 1
        label = found.label + f" #{seen[found.label]}" * (seen[found.label] > 1)
        for result in found.results:
            if shared[result.scenario, result.name] > 1 or (result.kind == "run" and len(several) > 1):
                result = replace(result, name=label if len(own) == 1 else f"{label}:{result.name}")
            results.append(result)
    return results


def _at(path: Path, labels: Collection[str]) -> Found:
    if path.suffix == ".py":
        raise RunFileError(
            f"{path} is a program, not a result. Measure it first with `unstall bench` or `unstall run`."
        )
    if not path.is_dir():
        return Found(str(path), masked.results(records.from_file(path, labels)))
    if history.is_history(path):
        return Found(str(path), history.read(path), is_history=True)
    if documents.is_benchmark(path):
        return Found(str(path), loading.results(path))
    try:
        return Found(str(path), masked.results([observing.of_run(read_run(path))]))
    except RunFileError:
        if not (inside := find_nested_runs(path)):
            raise
    return together([_at(run, labels) for run in inside])._replace(label=str(path))
