"""Decide which files generation has to write, and refuse before it starts if it cannot."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unstall.common import units
from unstall.common.errors import UnstallError
from unstall.emulate.config.workload import Dataset
from unstall.emulate.data import limits, marker, sizes, survey
from unstall.emulate.data.names import SPLITS, series_of
from unstall.emulate.stores import Store

_BLOCK = 4096


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What was found, and what follows from it."""

    pending: NDArray[np.bool_]
    """For each position, training files first: whether to write it."""
    made: marker.Marker | None
    replaces: bool = False
    """Whether the files of `made` go first."""
    foreign: bool = False
    """Whether all the files are there, from someone else."""


def plan(store: Store, dataset: Dataset) -> Plan:
    """Changes nothing."""
    limits.check(dataset)
    made, total = marker.load(store), dataset.num_files_train + dataset.num_files_eval
    found = [[(series, survey.present(store, series)) for series in series_of(dataset, split)] for split in SPLITS]
    resumes = made is not None and made.dataset == marker.recipe(dataset)
    pending = ~np.concatenate([np.all([there for _, there in split], axis=0) for split in found])
    if resumes and not pending.any():
        return Plan(pending=pending, made=made)

    changed = survey.changed(store, made) if made else set()
    own = survey.all_series(made.dataset) if made else []
    paths = (series.path(int(n)) for split in found for series, there in split for n in np.flatnonzero(there))
    in_the_way = next((path for path in paths if path in changed or not survey.includes(own, path)), None)
    if in_the_way is None:
        result = Plan(
            pending=pending if resumes else np.ones(total, bool), made=made, replaces=bool(made and not resumes)
        )
        _check_space(store, dataset, result)
        return result
    data_files = sum(int(split[0][1].sum()) for split in found)
    if in_the_way in changed:
        raise UnstallError(
            f"{store.path(in_the_way)} was changed or copied after unstall generated it, so unstall will not write "
            f"over this dataset. Delete {units.count(len(changed), 'such file')}, or change dataset.data_folder."
        )
    if data_files < total:
        raise UnstallError(
            f"{store.root} has {data_files:,} of the {units.count(total, 'file')} to generate, and unstall did not "
            f"make {store.path(in_the_way)}. Move or delete what is there, or choose another dataset.data_folder."
        )
    return Plan(pending=np.zeros(total, bool), made=made, foreign=True)


def _on_disk(dataset: Dataset, files: int) -> int:
    return files * (math.ceil(sizes.file_bytes(dataset) / _BLOCK) + len(series_of(dataset, "train")) - 1) * _BLOCK


def _check_space(store: Store, dataset: Dataset, planned: Plan) -> None:
    needed, free = _on_disk(dataset, int(planned.pending.sum())), store.free_bytes()
    if free is None or needed <= free:
        return
    if planned.made and planned.replaces:
        old = planned.made.dataset
        free += _on_disk(old, sum(int(survey.present(store, series_of(old, split)[0]).sum()) for split in SPLITS))
    if needed > free:
        raise UnstallError(
            f"The dataset needs about {units.size(needed)}, but {store.root} has {units.size(free)} free. "
            "Lower dataset.num_files_train, or choose another dataset.data_folder."
        )
