"""Find the files of a split, and refuse data that is not what the workload describes."""

from __future__ import annotations

import itertools
import os
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from unstall.common import units
from unstall.common.errors import UnstallError
from unstall.emulate.config.workload import Dataset, Split, Workload
from unstall.emulate.data import layout, marker
from unstall.emulate.data.layout import SPLIT_KEYS, FileSeries
from unstall.emulate.data.marker import Marker
from unstall.emulate.storage import Store, data_store

_GENERATE = "run with ++workload.workflow.generate_data=true"


class FileList(Sequence[str]):
    """The full paths of a split's files. It keeps no object for each path, so forked workers share all its memory."""

    def __init__(self, store: Store, split: Split, count: int) -> None:
        self.store, self.split, self._count = store, split, count
        self.warning: str | None = None

    def __len__(self) -> int:
        return self._count

    def _get_slowly(self, index: Any) -> Any:
        """Look up a slice, a negative index, a NumPy integer, or an index that is out of range."""
        chosen = range(self._count)[index]
        return [self[number] for number in chosen] if isinstance(chosen, range) else self[chosen]


class _NumberedFiles(FileList):
    """The first files of a series, whose paths are computed from their numbers."""

    def __init__(self, store: Store, split: Split, count: int, series: FileSeries) -> None:
        super().__init__(store, split, count)
        self._prefixes = [store.path(folder, series.prefix) for folder in series.folders()]
        self._folder_count, self._digits, self._suffix = len(self._prefixes), series.digits, series.suffix

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or not 0 <= index < self._count:
            return self._get_slowly(index)
        return f"{self._prefixes[index % self._folder_count]}{str(index).zfill(self._digits)}{self._suffix}"


class _NamedFiles(FileList):
    """Files with any names, which are stored end to end in one string."""

    def __init__(self, store: Store, split: Split, names: list[str]) -> None:
        super().__init__(store, split, len(names))
        self._folder, self._names = store.path(split, ""), "".join(names)
        self._offsets = array("Q", itertools.accumulate(map(len, names), initial=0))

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or not 0 <= index < self._count:
            return self._get_slowly(index)
        return self._folder + self._names[self._offsets[index] : self._offsets[index + 1]]


def find_files(workload: Workload, split: Split) -> FileList:
    """Return as many files of the split as the workload asks for, in the order of their names."""
    dataset = workload.dataset
    layout.check_dataset(dataset)
    store, wanted, series = data_store(workload), dataset.files(split), FileSeries(dataset, split)
    if not wanted or dataset.format == "synthetic":  # No file will be opened.
        return _NumberedFiles(store, split, wanted, series)
    generated, warning = marker.load_marker(store), None
    if generated and _marker_applies(store, generated, dataset, split):
        warning = _check_generated(store, generated, dataset, split)
        if generated.dataset.files(split) >= wanted:
            series = FileSeries(generated.dataset, split)
    files = (_spot_check_files if dataset.skip_listing else _list_files)(store, dataset, split, series)
    if len(files) < wanted:
        hint = ""
        if generated and generated.dataset.format != dataset.format:
            hint = f" unstall generated {generated.dataset.format} files there."
        raise UnstallError(
            f"{store.path(split)} has {units.count(len(files), dataset.format + ' file')}, but "
            f"dataset.num_files_{SPLIT_KEYS[split]} is {wanted:,}.{hint} Correct that, dataset.format or "
            f"dataset.data_folder, or {_GENERATE}."
        )
    files.warning = " ".join(filter(None, (warning, files.warning))) or None
    return files


def _marker_applies(store: Store, generated: Marker, dataset: Dataset, split: Split) -> bool:
    """Return whether the workload reads the generated files, and not someone else's that lie beside them."""
    if generated.dataset.format != dataset.format:
        return False
    wanted_path = FileSeries(dataset, split).path(0)
    return wanted_path == FileSeries(generated.dataset, split).path(0) or store.size(store.path(wanted_path)) is None


def _check_generated(store: Store, generated: Marker, dataset: Dataset, split: Split) -> str | None:
    """Raise UnstallError if the generated files do not fit the workload. Return a warning if that cannot be told."""
    if not generated.finished:
        raise UnstallError(f"The generation of {store.root} did not finish. To resume it, {_GENERATE}.")
    if not (differences := marker.describe_differences(generated.dataset, dataset)):
        return None
    mismatch = f"{store.root} was generated with {'; '.join(differences)}."
    first_file_time = store.modified(store.path(FileSeries(generated.dataset, split).path(0)))
    if first_file_time is None or first_file_time > (store.modified(store.path(marker.MARKER_NAME)) or 0):
        return f"{mismatch} Its files have been replaced or copied since, so they are taken as they are."
    raise UnstallError(f"{mismatch} Give the workload those values, or {_GENERATE} to replace the files.")


def _spot_check_files(store: Store, dataset: Dataset, split: Split, series: FileSeries) -> FileList:
    files, interval = _NumberedFiles(store, split, dataset.files(split), series), dataset.listing_validation_interval
    for number in (*range(0, len(files), interval if interval > 0 else len(files)), len(files) - 1):
        if store.size(files[number]) is None:
            raise UnstallError(
                f"{files[number]} is missing. Turn dataset.skip_listing off if the files have other names, "
                f"or {_GENERATE}."
            )
    return files


def _list_files(store: Store, dataset: Dataset, split: Split, series: FileSeries) -> FileList:
    # A file of the series costs one byte during the listing. Only other names are kept and sorted.
    is_present, other_paths, wanted = bytearray(series.count), [], dataset.files(split)
    for folder, name in _walk_data_files(store, dataset, split):
        if (number := series.parse_number(folder, name)) is None:
            other_paths.append(f"{folder}/{name}")
        else:
            is_present[number] = 1
    file_count = is_present.count(1) + len(other_paths)
    files: FileList
    if is_present.find(0, 0, wanted) < 0:
        files = _NumberedFiles(store, split, wanted, series)
    else:
        paths = other_paths + [series.path(number) for number, present in enumerate(is_present) if present]
        paths.sort(key=(lambda path: (os.path.basename(path), path)) if dataset.subfolders(split) else None)
        files = _NamedFiles(store, split, [path.removeprefix(f"{split}/") for path in paths[:wanted]])
    if file_count > wanted:
        files.warning = f"{store.path(split)} has {file_count:,} {dataset.format} files; only {wanted:,} are used."
    return files


def _walk_data_files(store: Store, dataset: Dataset, split: Split) -> Iterator[tuple[str, str]]:
    """Yield the folder and the name of each file that has the dataset's format."""
    compressions = layout.CSV_SUFFIXES.values() if dataset.format == "csv" else [""]
    suffixes = tuple(f".{dataset.format}{compression}" for compression in compressions)
    expected, subfolders, has_top_files = dataset.subfolders(split), [], False

    def is_data(name: str) -> bool:
        return name.lower().endswith(suffixes) and not name.startswith("._")  # macOS leaves `._` files beside others.

    for name in store.list_folder(store.path(split)):
        if name.endswith("/") and not name.startswith("."):
            subfolders.append(f"{split}/{name[:-1]}")
        elif is_data(name):
            has_top_files = True
            if expected < 2:
                yield split, name
    if has_top_files and expected < 2:
        return
    # A bucket has no empty folders, so it shows at most one subfolder for each file.
    if (subfolders or has_top_files) and len(subfolders) not in (expected, min(expected, dataset.files(split))):
        raise UnstallError(
            f"{store.path(split)} has {units.count(len(subfolders), 'subfolder')}, but "
            f"dataset.num_subfolders_{SPLIT_KEYS[split]} is {expected}. Set it to {len(subfolders)}, or {_GENERATE}."
        )
    for folder in subfolders:
        yield from ((folder, name) for name in store.list_folder(store.path(folder)) if is_data(name))
