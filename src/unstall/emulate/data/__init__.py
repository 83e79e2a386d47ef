"""Datasets in DLIO's layout and formats: their sizes, and generating, finding and reading them."""

from __future__ import annotations

from unstall.emulate.config.workload import Workload

_LIBRARIES = {"hdf5": "h5py", "jpeg": "PIL", "png": "PIL", "parquet": "pyarrow", "tfrecord": "google_crc32c"}


def needs(workload: Workload) -> list[tuple[str, str]]:
    """The modules that the workload's dataset takes, each with the extra that installs it."""
    dataset, storage, generates = workload.dataset, workload.storage, workload.workflow.generate_data
    if not generates and (not workload.read_splits or workload.reader.data_loader == "synthetic"):
        return []
    # Images are only decoded for a framework's loader, and TensorFlow checks its own records.
    loader = workload.reader.data_loader
    unused = dataset.format == "tfrecord" or (dataset.format in ("jpeg", "png") and loader == "builtin")
    found = []
    if dataset.format in _LIBRARIES and (generates or not unused):
        found.append((_LIBRARIES[dataset.format], "formats"))
    if storage.storage_type == "s3" or "s3://" in (dataset.data_folder[:5], storage.storage_root[:5]):
        found.append(("s3fs", "s3"))
    return found
