"""Which of a dataset's files a store has, and removing those that are unstall's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from unstall.emulate.config.workload import Dataset
from unstall.emulate.data import marker
from unstall.emulate.data.names import SPLITS, Series, folders_of, series_of
from unstall.emulate.stores import PART, Store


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
    """The relative paths of files that something else has put there since unstall finished, and so are not its own."""
    finished = store.modified(path := store.path(marker.NAME))
    if not made.finished or finished is None:
        return set()
    return {
        f"{folder}/{name}"
        for series in all_series(made.dataset)
        for folder in series.folders()
        for name in chain(store.newer(store.path(folder), finished), store.moved_in(store.path(folder), path))
        if series.number(folder, name) is not None
    }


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
