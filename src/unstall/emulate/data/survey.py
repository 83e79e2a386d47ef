"""Which of a dataset's files a store has, and removing those that are unstall's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from unstall.emulate.data import marker
from unstall.emulate.data.names import SPLITS, Series, folders_of, series_of
from unstall.emulate.stores import PART, Store
from unstall.model.workload import Dataset

_CLOCK_ERROR_SECONDS = 5  # between the servers of one file system, or from an archive that rounds times


def present(store: Store, series: Series) -> NDArray[np.bool_]:
    """For each number, whether something has its name."""
    found = np.zeros(series.count, bool)
    for folder in series.folders() if series.count else ():
        for name in store.entries(store.path(folder)):
            if (number := series.number(folder, name.rstrip("/"))) is not None:
                found[number] = True
    return found


def all_series(dataset: Dataset) -> list[Series]:
    """Of both splits, indexes included."""
    return [series for split in SPLITS for series in series_of(dataset, split) if series.count]


def includes(serieses: list[Series], path: str) -> bool:
    """Whether the relative path is in one of them."""
    folder, _, name = path.rpartition("/")
    return any(series.number(folder, name) is not None for series in serieses)


def changed(store: Store, made: marker.Marker) -> set[str]:
    """The relative paths of files that were written after unstall finished or before it began: not its own."""
    finished = store.modified(store.path(marker.NAME)) if made.finished else None
    found: set[str] = set()
    for series in all_series(made.dataset):
        for folder in series.folders():
            names = set(store.newer(store.path(folder), finished)) if finished is not None else set()
            if made.began is not None:
                since = set(store.newer(store.path(folder), made.began - _CLOCK_ERROR_SECONDS))
                names.update(name for name in store.entries(store.path(folder)) if name not in since)
            found.update(f"{folder}/{name}" for name in names if series.number(folder, name) is not None)
    return found


def _paths(store: Store, dataset: Dataset, but: set[str]) -> Iterator[str]:
    for series in all_series(dataset):
        for folder in series.folders():
            for name in list(store.entries(store.path(folder))):  # removing while listing can skip entries
                if series.number(folder, name.removesuffix(PART)) is not None and f"{folder}/{name}" not in but:
                    yield store.path(folder, name)


def clear(store: Store, made: marker.Marker) -> None:
    """Remove unstall's files, the marker, and the folders that it made if they are empty then."""
    others = changed(store, made)
    if not others:  # with some, the marker's time is all that tells them from ours
        marker.save(store, replace(made, finished=False))
    store.remove_files(_paths(store, made.dataset, but=others))
    store.remove(store.path(marker.NAME))
    if store.is_local:
        for folder in sorted(set(made.made_folders).intersection(folders_of(made.dataset)), reverse=True):
            store.remove(store.path(folder))
