"""The folder of one checkpoint, and which files in it are unstall's to replace."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable

from unstall.common.errors import UnstallError
from unstall.emulate.checkpoints import archive
from unstall.emulate.stores import Store, explained

MARKER = ".unstall-checkpoint"
_NOTE = b"unstall emulate wrote this checkpoint, and may replace it.\n"
_ENTRY = re.compile(
    r"((?:model_states-\d+|(?:layer_\d+-)?model_\d+_model_states|zero_pp_rank_\d+_mp_rank_\d+_(?:model|optim)_states)"
    r"\.(?:pt|pts3|pb-1))(?:(?<=pb-1)(?:\.index|\.data-\d+-of-\d+|_temp))?/?"
)
# What TensorFlow leaves in a `_temp` folder when it is killed.
_PART = re.compile(r"part-\d+(?:-of-\d+)?\.(?:index|data-\d+-of-\d+)(?:\.tempstate\d+)?")


def name(epoch: int, step: int) -> str:
    """As DLIO has it."""
    return f"global_epoch{epoch}_step{step}"


def replaceable(store: Store, folder: str, wanted: Callable[[str], bool] = lambda _: True) -> list[str]:
    """The paths that belong to the wanted checkpoint files. Raises UnstallError if one of them is not unstall's."""
    entries = sorted(store.entries(folder))
    paths = [f"{folder}/{one}" for one in entries if (match := _ENTRY.fullmatch(one)) and wanted(match[1])]
    marked, has_pointer = MARKER in entries, "checkpoint" in entries
    for path in paths:
        # DLIO may have written over a marked checkpoint. With TensorFlow it adds a file named `checkpoint`.
        if not marked or not _is_own(store, path, has_pointer):
            raise UnstallError(
                f"{path.rstrip('/')} is in the way of a checkpoint, and unstall did not write it. Move it away, or "
                "choose another checkpoint.checkpoint_folder."
            )
    return paths


def claim(store: Store, folder: str, wanted: Callable[[str], bool]) -> None:
    """Make and mark it, and remove the wanted files. Ranks may do so at once, each for files of its own."""
    for path in replaceable(store, folder, wanted):
        if path.endswith("/"):
            store.remove_files([path + part for part in store.entries(path) if _PART.fullmatch(part)])
        store.remove(path.rstrip("/"))
    store.make_folder(folder)
    marker = f"{folder}/{MARKER}"
    if store.size(marker) is None:
        with (
            explained("write", marker),
            contextlib.suppress(FileExistsError),
            open(marker, "xb") if store.is_local else store.create(marker) as stream,
        ):
            stream.write(_NOTE)


def _is_own(store: Store, path: str, has_pointer: bool) -> bool:
    if store.is_local and os.path.islink(path.rstrip("/")):
        return False
    if ".pb-1" in path.rstrip("/").rpartition("/")[2]:
        return store.is_local and not has_pointer and path.endswith("/") == path.endswith("_temp/")
    if path.endswith("/"):
        return False
    with explained("read", path), store.open(path) as stream:
        head = stream.read(archive.HEAD_BYTES)
    return not head or archive.is_own(head)  # a save that is killed at once leaves an empty file
