"""The marker file, which records the files that unstall generated in a data folder. No other file is ever removed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import msgspec

from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.config.workload import Dataset, Hdf5, Parquet
from unstall.emulate.data import layout
from unstall.emulate.storage import PARTIAL_SUFFIX, Store, explain_errors

MARKER_NAME = "unstall-dataset.json"
_VERSION = 1
_MAX_MARKER_BYTES = 32 << 20  # This is room for the names of the most subfolders that a dataset can have.
# Files can be read whatever these keys were: they set only the number, the names and the random content.
_KEYS_WITHOUT_EFFECT_ON_READING = (
    "num_files_train", "num_files_eval", "num_subfolders_train", "num_subfolders_eval", "file_prefix", "seed",
    "compressibility", "compression_level",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Marker:
    """The content of the marker file. It is written before the first data file, and again after the last."""

    version: int = _VERSION
    finished: bool
    dataset: Dataset
    """The dataset's keys, as `normalise_dataset` returns them."""
    made_folders: tuple[str, ...]


def load_marker(store: Store) -> Marker | None:
    path = store.path(MARKER_NAME)
    if store.size(path) is None:
        return None
    with explain_errors("read", path), store.open(path) as file:
        text = file.read(_MAX_MARKER_BYTES)
    try:
        marker = msgspec.json.decode(text, type=Marker)
        layout.check_dataset(marker.dataset)
    except (msgspec.MsgspecError, UnicodeError, RecursionError, UsageError) as error:
        raise UnstallError(
            f"{path} is damaged ({error}). Delete it; the files beside it then count as someone else's."
        ) from error
    if marker.version != _VERSION:
        raise UnstallError(f"{path} was written by another version of unstall. Use that one, or another folder.")
    return marker


def save_marker(store: Store, marker: Marker) -> None:
    path = store.path(MARKER_NAME)
    with store.create_atomic(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(marker)) + b"\n")
    if store.is_local:
        with explain_errors("write", path):
            os.utime(path)  # The rename has moved its ctime, and `changed_since` needs it to equal the mtime.


def normalise_dataset(dataset: Dataset) -> Dataset:
    """Reset every key that has no effect on the generated files, so that equal files mean equal keys."""
    default = Dataset()
    is_compressed, is_hdf5 = layout.effective_compression(dataset) != "none", dataset.format == "hdf5"
    uses_length = not dataset.record_dims and not layout.has_columns(dataset)
    columns = tuple(replace(column, read=True) for column in dataset.parquet.columns)
    parquet = Parquet(columns=columns, row_group_size=dataset.parquet.row_group_size)
    return replace(
        dataset,
        data_folder=default.data_folder,
        record_length_bytes=dataset.record_length_bytes if uses_length else default.record_length_bytes,
        record_length_bytes_resize=0,
        record_element_type=layout.element_type_name(dataset),
        compression=dataset.compression if is_compressed else "none",
        compression_level=dataset.compression_level if is_compressed else default.compression_level,
        hdf5=dataset.hdf5 if is_hdf5 else Hdf5(),
        enable_chunking=is_hdf5 and dataset.enable_chunking,
        chunk_size=dataset.chunk_size if is_hdf5 and dataset.enable_chunking else 0,
        parquet=parquet if dataset.format == "parquet" else Parquet(),
        keep_files=True,
        skip_listing=False,
        listing_validation_interval=default.listing_validation_interval,
    )


def describe_differences(generated: Dataset, wanted: Dataset) -> list[str]:
    """List how the content of the generated files differs from the wanted, as `dataset.KEY old, not new`."""
    wanted, differences = normalise_dataset(wanted), []
    for key in (field.name for field in fields(Dataset)):
        old, new = getattr(generated, key), getattr(wanted, key)
        if old == new or key in _KEYS_WITHOUT_EFFECT_ON_READING:
            continue
        if key in ("hdf5", "parquet"):
            differences.append(f"another dataset.{key}")
        elif key != "record_length_bytes" or layout.mean_shape(generated) != layout.mean_shape(wanted):
            old, new = (f"{value:.12g}" if isinstance(value, float) else value for value in (old, new))
            differences.append(f"dataset.{key} {old}, not {new}")
    return differences


def find_overwritten(store: Store, marker: Marker) -> set[str]:
    """Return the relative paths of generated files that something else has replaced since generation finished."""
    if not marker.finished:
        return set()
    return {
        f"{folder}/{name}"
        for series in layout.all_series(marker.dataset)
        for folder in series.folders()
        for name in store.changed_since(store.path(folder), store.path(MARKER_NAME))
        if series.parse_number(folder, name) is not None
    }


def remove_generated(store: Store, marker: Marker) -> None:
    """Remove the generated files and the marker, and then the folders that unstall made, if they are empty."""
    overwritten = find_overwritten(store, marker)
    if not overwritten:  # Otherwise the marker's time must stay, since only it tells those files from unstall's.
        save_marker(store, replace(marker, finished=False))
    store.remove(store.path(path) for path in _list_generated(store, marker.dataset) if path not in overwritten)
    store.remove([store.path(MARKER_NAME)])
    if store.is_local:
        folders = set(marker.made_folders).intersection(layout.all_folders(marker.dataset))
        store.remove(store.path(folder) for folder in sorted(folders, reverse=True))


def _list_generated(store: Store, dataset: Dataset) -> Iterator[str]:
    for series in layout.all_series(dataset):
        for folder in series.folders():
            for name in list(store.list_folder(store.path(folder))):  # Removing while listing can skip entries.
                if series.parse_number(folder, name.removesuffix(PARTIAL_SUFFIX)) is not None:
                    yield f"{folder}/{name}"
