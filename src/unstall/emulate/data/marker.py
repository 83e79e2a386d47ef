"""The file that says which files of a data folder are unstall's, and whether they are all there."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields, replace

import msgspec

from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.config.workload import Dataset, Hdf5, Parquet
from unstall.emulate.data import limits, sizes
from unstall.emulate.stores import Store, explained

NAME = "unstall-dataset.json"
_VERSION = 1
_MAX_BYTES = 32 << 20


@dataclass(frozen=True, kw_only=True)
class Marker:
    """Written before the first file, and again after the last."""

    version: int = _VERSION
    finished: bool
    dataset: Dataset
    """A `recipe`."""
    made_folders: tuple[str, ...]


def recipe(dataset: Dataset) -> Dataset:
    """With everything that has no effect on the files set to its default."""
    blank, packed, is_hdf5 = Dataset(), sizes.compression(dataset), dataset.format == "hdf5"
    columns = tuple(replace(column, read=True) for column in dataset.parquet.columns)
    parquet = Parquet(columns=columns, row_group_size=dataset.parquet.row_group_size)
    has_length = not dataset.record_dims and not (dataset.format == "parquet" and columns)
    return replace(
        dataset,
        data_folder=blank.data_folder,
        record_length_bytes=dataset.record_length_bytes if has_length else blank.record_length_bytes,
        record_length_bytes_resize=0,
        record_element_type=str(sizes.element(dataset)),
        compression="none" if packed == "none" else dataset.compression,
        compression_level=blank.compression_level if packed == "none" else dataset.compression_level,
        hdf5=dataset.hdf5 if is_hdf5 else Hdf5(),
        enable_chunking=is_hdf5 and dataset.enable_chunking,
        chunk_size=dataset.chunk_size if is_hdf5 and dataset.enable_chunking else 0,
        parquet=parquet if dataset.format == "parquet" else Parquet(),
        keep_files=True,
        skip_listing=False,
        listing_validation_interval=blank.listing_validation_interval,
    )


def differences(made: Dataset, wanted: Dataset) -> list[str]:
    """In what a file holds, as `key is A, not B`. How many files there are and their random content do not count."""
    wanted, found = recipe(wanted), []
    for key in (field.name for field in fields(Dataset)):
        if key.startswith(("num_files", "num_subfolders", "file_prefix", "seed", "compressibility", "compression_l")):
            continue
        if key == "record_length_bytes" and sizes.mean_shape(made) == sizes.mean_shape(wanted):
            continue
        if (old := getattr(made, key)) != (new := getattr(wanted, key)):
            values = (f"{one:.12g}" if isinstance(one, float) else one for one in (old, new))
            found.append(
                f"another dataset.{key}" if key in ("hdf5", "parquet") else "dataset.{} {}, not {}".format(key, *values)
            )
    return found


def load(store: Store) -> Marker | None:
    """None if there is none."""
    path = store.path(NAME)
    if store.size(path) is None:
        return None
    with explained("read", path), store.open(path) as file:
        text = file.read(_MAX_BYTES)
    try:
        marker = msgspec.json.decode(text, type=Marker)
        limits.check(marker.dataset)
    except (msgspec.MsgspecError, UnicodeError, RecursionError, UsageError) as error:
        raise UnstallError(
            f"{path} is damaged ({error}). Delete it; the files beside it then count as someone else's."
        ) from error
    if marker.version != _VERSION:
        raise UnstallError(f"{path} was written by another version of unstall. Use that one, or another folder.")
    return marker


def save(store: Store, marker: Marker) -> None:
    """Whole or not at all."""
    with store.create_whole(store.path(NAME)) as file:
        file.write(msgspec.json.format(msgspec.json.encode(marker)) + b"\n")
    if store.is_local:
        with explained("write", store.path(NAME)):
            os.utime(store.path(NAME))  # its renaming has moved one of its times, and `moved_in` compares them
