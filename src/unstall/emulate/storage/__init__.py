"""Where an emulation keeps its files: in a folder of a file system, or under a prefix in an S3 bucket."""

from __future__ import annotations

import os

from unstall.common.errors import UsageError
from unstall.emulate.config.workload import Storage, Workload
from unstall.emulate.storage.base import LocalStore, Store
from unstall.emulate.storage.s3 import S3Store


def data_store(workload: Workload) -> Store:
    """Return the store of the dataset. A relative folder is below `storage.storage_root`."""
    return _create_store(workload.storage, workload.dataset.data_folder, under_root=True)


def checkpoint_store(workload: Workload) -> Store:
    """Return the store of the checkpoints. As in DLIO, a local folder ignores `storage.storage_root`."""
    return _create_store(workload.storage, workload.checkpoint.checkpoint_folder, under_root=False)


def _create_store(storage: Storage, folder: str, *, under_root: bool) -> Store:
    root = storage.storage_root
    if storage.storage_type == "aistore":
        raise UsageError(
            "storage.storage_type is aistore, which unstall cannot use. Use AIStore's S3 interface: "
            "storage_type s3, with its address in storage.storage_options.endpoint_url."
        )
    if "\0" in folder + root:
        raise UsageError(f"The path {folder!r} under {root!r} has a NUL character. Remove it.")
    if "://" in folder:
        url = folder
    elif storage.storage_type == "s3" or (under_root and "://" in root):
        url = f"{root}/{folder}" if "://" in root else f"s3://{root}/{folder}"
    else:
        return LocalStore(os.path.normpath(os.path.join(root, folder) if under_root else folder))
    scheme, _, location = url.partition("://")
    if scheme != "s3":
        raise UsageError(f"unstall cannot use {scheme}:// addresses. Give a local path or s3://BUCKET/PREFIX.")
    parts = location.split("/")
    if parts[0] in ("", ".", ".."):
        raise UsageError("No S3 bucket is named. Set storage.storage_root to it, or give s3://BUCKET/PREFIX.")
    return S3Store("s3://" + "/".join(part for part in parts if part not in ("", ".")), storage.storage_options)
