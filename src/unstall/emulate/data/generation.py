"""Write a workload's dataset, on all ranks at once."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from unstall.emulate.config.workload import Dataset, Workload
from unstall.emulate.data import marker, planning, sizes, survey, writers
from unstall.emulate.data.names import folders_of
from unstall.emulate.ranks import Ranks
from unstall.emulate.stores import Store, store_of


def _store(workload: Workload) -> Store:
    return store_of(workload.storage, workload.dataset.data_folder, under_root=True)


def check(workload: Workload) -> None:
    """Raise UnstallError if `generate` would refuse. Changes nothing."""
    planning.plan(_store(workload), workload.dataset)


def generate(workload: Workload, ranks: Ranks, progress: writers.Progress, warn: Callable[[str], None]) -> int:
    """Collective. Returns the bytes that this rank wrote."""
    store, dataset = _store(workload), workload.dataset
    begun, packed = ranks.from_first(lambda: _prepare(store, dataset, warn))
    if begun is None:
        return 0
    positions = np.flatnonzero(np.unpackbits(packed))[ranks.rank :: ranks.size].copy()
    written = writers.write(workload, store, positions, ranks, progress)
    ranks.from_first(lambda: marker.save(store, replace(begun, finished=True)))
    return written


def remove(workload: Workload) -> None:
    """Remove what unstall generated in the data folder, if that is this workload's dataset. For one rank to call."""
    store = _store(workload)
    made = marker.load(store)
    if made and not marker.differences(made.dataset, workload.dataset):
        survey.clear(store, made)


def _prepare(
    store: Store, dataset: Dataset, warn: Callable[[str], None]
) -> tuple[marker.Marker | None, NDArray[np.uint8]]:
    """The marker as it was saved, None if there is nothing to do; and a bit for each file to write."""
    plan = planning.plan(store, dataset)
    packed = np.packbits(plan.pending)
    if plan.foreign:
        warn(f"{store.root} already has all the files, and unstall did not make them. They are kept as they are.")
    if plan.foreign or (plan.made and plan.made.finished and not plan.replaces and not plan.pending.any()):
        return None, packed
    if sizes.compression(dataset) != dataset.compression:
        warn(f"The format {dataset.format} has no {dataset.compression} compression, so the files are not compressed.")
    if plan.made and plan.replaces:
        survey.clear(store, plan.made)
    folders = folders_of(dataset) if store.is_local else []
    ours = set(plan.made.made_folders if plan.made else ())
    ours.update(folder for folder in folders if not os.path.isdir(store.path(folder)))
    begun = marker.Marker(finished=False, dataset=marker.recipe(dataset), made_folders=tuple(sorted(ours)))
    store.make_folder(store.root)
    marker.save(store, begun)
    for folder in folders:
        store.make_folder(store.path(folder))
    return begun, packed
