"""Find the files of a split, and refuse data that is not what the workload says."""

from __future__ import annotations

import itertools
import os
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from unstall.common import units
from unstall.common.errors import UnstallError
from unstall.emulate.config.workload import Dataset, Split, Workload
from unstall.emulate.data import limits, marker
from unstall.emulate.data.names import CSV_ENDINGS, Series
from unstall.emulate.stores import Store, store_of

_GENERATE = "run with ++workload.workflow.generate_data=true"


class Files(Sequence[str]):
    """Full paths. There is no object for each, so forked workers share all of its memory."""

    def __init__(self, store: Store, split: Split, count: int) -> None:
        self.store, self.split, self._count = store, split, count
        self.warning: str | None = None

    def __len__(self) -> int:
        return self._count

    def _unusual(self, index: Any) -> Any:
        """A slice, a negative number, one of NumPy's, or one out of range."""
        chosen = range(self._count)[index]
        return [self[number] for number in chosen] if isinstance(chosen, range) else self[chosen]


class _Numbered(Files):
    """The first of a series, which are computed."""

    def __init__(self, store: Store, split: Split, count: int, series: Series) -> None:
        super().__init__(store, split, count)
        self._heads = [store.path(folder, series.head) for folder in series.folders()]
        self._folders, self._digits, self._tail = len(self._heads), series.digits, series.tail

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or not 0 <= index < self._count:
            return self._unusual(index)
        return f"{self._heads[index % self._folders]}{str(index).zfill(self._digits)}{self._tail}"  # `%` is slower


class _Listed(Files):
    """Any names, end to end in one string."""

    def __init__(self, store: Store, split: Split, names: list[str]) -> None:
        super().__init__(store, split, len(names))
        self._top, self._text = store.path(split, ""), "".join(names)
        self._ends = array("Q", itertools.accumulate(map(len, names), initial=0))

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or not 0 <= index < self._count:
            return self._unusual(index)
        return self._top + self._text[self._ends[index] : self._ends[index + 1]]


def find(workload: Workload, split: Split) -> Files:
    """The first `dataset.files(split)`, in the order of their names."""
    dataset = workload.dataset
    limits.check(dataset)
    store, wanted = store_of(workload.storage, dataset.data_folder, under_root=True), dataset.files(split)
    if not wanted or dataset.format == "synthetic":  # never opened
        return _Numbered(store, split, wanted, Series(dataset, split))
    made = marker.load(store)
    own = made if made and _describes(store, made, dataset, split) else None
    doubt = _check_own(store, own, dataset, split) if own else None
    series = Series(own.dataset if own and own.dataset.files(split) >= wanted else dataset, split)
    files = _computed(store, dataset, split, series) if dataset.skip_listing else _list(store, dataset, split, series)
    if len(files) < wanted:
        other = (
            f" unstall generated {made.dataset.format} files there."
            if made and made.dataset.format != dataset.format
            else ""
        )
        key = "train" if split == "train" else "eval"
        raise UnstallError(
            f"{store.path(split)} has {units.count(len(files), dataset.format + ' file')}, but dataset.num_files_{key} "
            f"is {wanted:,}.{other} Correct that, dataset.format or dataset.data_folder, or {_GENERATE}."
        )
    files.warning = " ".join(filter(None, (doubt, files.warning))) or None
    return files


def _describes(store: Store, made: marker.Marker, dataset: Dataset, split: Split) -> bool:
    """Not if the workload's own file names are there beside unstall's, from someone else."""
    ours, asked = Series(made.dataset, split).path(0), Series(dataset, split).path(0)
    return made.dataset.format == dataset.format and (ours == asked or store.size(store.path(asked)) is None)


def _check_own(store: Store, made: marker.Marker, dataset: Dataset, split: Split) -> str | None:
    if not made.finished:
        raise UnstallError(f"The generation of {store.root} did not finish. To resume it, {_GENERATE}.")
    if not (differences := marker.differences(made.dataset, dataset)):
        return None
    said = f"{store.root} was generated with {'; '.join(differences)}."
    first = store.modified(store.path(Series(made.dataset, split).path(0)))
    if first is None or first > (store.modified(store.path(marker.NAME)) or 0):
        return f"{said} Its files have been replaced or copied since, so they are taken as they are."
    raise UnstallError(f"{said} Give the workload those values, or {_GENERATE} to replace the files.")


def _computed(store: Store, dataset: Dataset, split: Split, series: Series) -> Files:
    files, every = _Numbered(store, split, dataset.files(split), series), dataset.listing_validation_interval
    for number in (*range(0, len(files), every if every > 0 else len(files)), len(files) - 1):
        if store.size(files[number]) is None:
            raise UnstallError(
                f"{files[number]} is missing. Turn dataset.skip_listing off if the files have other names, "
                f"or {_GENERATE}."
            )
    return files


def _list(store: Store, dataset: Dataset, split: Split, series: Series) -> Files:
    """Names of the series cost a byte each while they are listed; only others are kept and sorted."""
    seen, others, wanted = bytearray(series.count), [], dataset.files(split)
    for folder, name in _entries(store, dataset, split):
        if (number := series.number(folder, name)) is None:
            others.append(f"{folder}/{name}"[len(split) + 1 :])
        else:
            seen[number] = 1
    found = seen.count(1) + len(others)
    files: Files
    if seen.find(0, 0, wanted) < 0:
        files = _Numbered(store, split, wanted, series)
    else:
        others.extend(series.path(n)[len(split) + 1 :] for n in itertools.compress(itertools.count(), seen))
        others.sort(key=(lambda name: (os.path.basename(name), name)) if dataset.subfolders(split) else None)
        files = _Listed(store, split, others[:wanted])
    if found > wanted:
        files.warning = f"{store.path(split)} has {found:,} {dataset.format} files; only {wanted:,} are used."
    return files


def _entries(store: Store, dataset: Dataset, split: Split) -> Iterator[tuple[str, str]]:
    """The folder and name of each file of the format."""
    endings = tuple(f".{dataset.format}{end}" for end in (CSV_ENDINGS.values() if dataset.format == "csv" else [""]))
    expected, subfolders, flat = dataset.subfolders(split), [], 0

    def is_data(name: str) -> bool:
        return name.lower().endswith(endings) and not name.startswith("._")  # macOS leaves those beside files

    for name in store.entries(store.path(split)):
        if name.endswith("/") and not name.startswith("."):
            subfolders.append(f"{split}/{name[:-1]}")
        elif is_data(name):
            flat += 1
            if expected < 2:
                yield split, name
    if flat and expected < 2:
        return
    # A bucket has no empty folders, so with more subfolders than files it shows fewer.
    if (subfolders or flat) and len(subfolders) not in (expected, min(expected, dataset.files(split))):
        key = "train" if split == "train" else "eval"
        raise UnstallError(
            f"{store.path(split)} has {units.count(len(subfolders), 'subfolder')}, but dataset.num_subfolders_{key} "
            f"is {expected}. Set it to {len(subfolders)}, or {_GENERATE}."
        )
    for folder in subfolders:
        yield from ((folder, name) for name in store.entries(store.path(folder)) if is_data(name))
