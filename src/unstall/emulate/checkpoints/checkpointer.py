"""Save and load one rank's part of a checkpoint, replacing only files that unstall wrote."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Callable, Sequence

import psutil

from unstall.common import units
from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.checkpoints import layout
from unstall.emulate.checkpoints.base import CheckpointFormat, max_overhead_bytes, sync_path
from unstall.emulate.checkpoints.layout import CheckpointFile
from unstall.emulate.checkpoints.tensorflow_format import USE_PYTORCH, TensorflowFormat, import_tensorflow
from unstall.emulate.checkpoints.torch_format import TorchFormat, is_own_archive
from unstall.emulate.config.workload import Workload
from unstall.emulate.ranks import Ranks
from unstall.emulate.schedule import CheckpointId
from unstall.emulate.storage import Store, checkpoint_store, explain_errors

MARKER_NAME = ".unstall-checkpoint"
_MARKER_TEXT = b"unstall emulate wrote this checkpoint, and may replace it.\n"
# This matches a file's name, and after a TensorFlow file's name also the suffixes of its parts.
_CHECKPOINT_ENTRY = re.compile(
    r"(?P<file>"
    r"(?:model_states-\d+|(?:layer_\d+-)?model_\d+_model_states|zero_pp_rank_\d+_mp_rank_\d+_(?:model|optim)_states)"
    r"\.(?:pt|pts3|pb-1))(?:(?<=pb-1)(?:\.index|\.data-\d+-of-\d+|_temp))?/?"
)
# TensorFlow leaves these in a `_temp` folder when it is killed.
_TENSORFLOW_LEFTOVER = re.compile(r"part-\d+(?:-of-\d+)?\.(?:index|data-\d+-of-\d+)(?:\.tempstate\d+)?")


def check_checkpoints(
    workload: Workload, ranks: int, saves: Sequence[CheckpointId], loads: Sequence[CheckpointId]
) -> None:
    """Raise UnstallError unless the `saves` can be written, and the `loads` can be read after that."""
    if not saves and not loads:
        return
    layout.check_parallelism(workload, ranks)
    if not layout.total_bytes(workload, ranks):
        raise UsageError(
            "The model has nothing to checkpoint. Set model.num_layers, or model.model_size_bytes with a model.type "
            "other than transformer."
        )
    file_format = _create_format(workload)
    store = file_format.store
    existing = {name.rstrip("/") for name in store.list_folder(store.root)}
    to_write = dict.fromkeys(checkpoint.folder_name for checkpoint in saves)
    written_earlier = [checkpoint.folder_name for checkpoint in loads if checkpoint.folder_name not in to_write]
    for name in written_earlier:
        if name not in existing:
            raise UnstallError(
                f"There is no checkpoint {store.path(name)} to read. Write it first, lower "
                "checkpoint.num_checkpoints_read, or correct checkpoint.checkpoint_folder."
            )
    for rank in range(ranks if written_earlier else 0):
        for file in layout.rank_files(workload, rank, ranks):
            for name in written_earlier:
                file_format.check_stored(store.path(name, file_format.file_name(file)), file)
    if saves:
        files = layout.representative_files(workload, ranks)
        checkpoint_bytes = sum((file.bytes + max_overhead_bytes(file)) * writers for file, writers in files)
        _check_free_space(store, list(to_write), existing, checkpoint_bytes)
        for folder in (store.root, *(store.path(name) for name in to_write if name in existing)):
            _check_writable(store, folder)


class Checkpointer:
    """Saves and loads one rank's files. No method waits for the other ranks."""

    def __init__(self, workload: Workload, ranks: Ranks) -> None:
        layout.check_parallelism(workload, ranks.size)
        self._workload, self._ranks = workload, ranks
        self._format = _create_format(workload)
        self._store = self._format.store
        # Every rank shifts by the first host's rank count, so that each file has one reader even if hosts differ.
        shift = ranks.hosts.count(ranks.hosts[0]) if workload.checkpoint.recovery_rank_shift else 0
        self._files_to_save = self._files_by_name(ranks.rank)
        self._files_to_load = self._files_by_name((ranks.rank + shift) % ranks.size)
        self._syncs = workload.checkpoint.fsync and self._store.is_local
        self._prepared: CheckpointId | None = None
        # Importing and connecting are slow, and the first timed load should not pay for them.
        if workload.framework == "tensorflow":
            _check_memory(workload, ranks)
            import_tensorflow()
        elif not self._store.is_local:
            self._store.make_folder(self._store.root)

    def prepare(self, checkpoint: CheckpointId) -> None:
        """Do the part of a save that is not timed: clear and mark the folder, and make new content."""
        if self._files_to_save:
            folder = self._store.path(checkpoint.folder_name)
            _claim_folder(self._store, folder, self._is_responsible_for)
            if self._syncs:  # Otherwise the save's own sync would pay for the removals.
                sync_path(folder)
                sync_path(self._store.root)
            self._format.prepare(list(self._files_to_save.values()))
        self._prepared = checkpoint

    def save(self, checkpoint: CheckpointId) -> int:
        """Write this rank's files, and return the bytes of their tensors."""
        if self._prepared != checkpoint:
            self.prepare(checkpoint)
        self._prepared, folder = None, self._store.path(checkpoint.folder_name)
        for name, file in self._files_to_save.items():
            self._format.save(f"{folder}/{name}", file)
        if self._syncs and self._files_to_save:
            sync_path(folder)
        return sum(file.bytes for file in self._files_to_save.values())

    def load(self, checkpoint: CheckpointId) -> int:
        """Read this rank's files, and return the bytes of their tensors."""
        self._prepared, folder = None, self._store.path(checkpoint.folder_name)
        return sum(self._format.load(f"{folder}/{name}", file) for name, file in self._files_to_load.items())

    def _files_by_name(self, rank: int) -> dict[str, CheckpointFile]:
        files = layout.rank_files(self._workload, rank, self._ranks.size)
        return {self._format.file_name(file): file for file in files}

    def _is_responsible_for(self, name: str) -> bool:
        """Return whether this rank removes an old file. Rank 0 also takes what another job size or model left."""
        return name in self._files_to_save or (self._ranks.rank == 0 and name not in self._job_file_names)

    @functools.cached_property
    def _job_file_names(self) -> set[str]:
        return {name for rank in range(self._ranks.size) for name in self._files_by_name(rank)}


def _create_format(workload: Workload) -> CheckpointFormat:
    format_class = TorchFormat if workload.framework == "pytorch" else TensorflowFormat
    return format_class(checkpoint_store(workload), workload.checkpoint)


def _claim_folder(store: Store, folder: str, is_wanted: Callable[[str], bool]) -> None:
    """Remove the wanted files from a folder, and mark it as unstall's. Ranks may do so at once for different files."""
    for path in _find_replaceable(store, folder, is_wanted):
        if path.endswith("/"):
            store.remove([path + name for name in store.list_folder(path) if _TENSORFLOW_LEFTOVER.fullmatch(name)])
        store.remove([path.rstrip("/")])
    store.make_folder(folder)
    marker = f"{folder}/{MARKER_NAME}"
    if store.size(marker) is None:
        with (
            explain_errors("write", marker),
            contextlib.suppress(FileExistsError),
            open(marker, "xb") if store.is_local else store.create(marker) as stream,
        ):
            stream.write(_MARKER_TEXT)


def _find_replaceable(store: Store, folder: str, is_wanted: Callable[[str], bool] = lambda _: True) -> list[str]:
    """Return the paths that belong to the wanted checkpoint files. Raise UnstallError if one is not unstall's."""
    names = sorted(store.list_folder(folder))
    matches = filter(None, map(_CHECKPOINT_ENTRY.fullmatch, names))
    paths = [f"{folder}/{match.string}" for match in matches if is_wanted(match["file"])]
    # DLIO may have written over a marked checkpoint. With TensorFlow, it then adds a file named `checkpoint`.
    is_marked, dlio_has_saved = MARKER_NAME in names, "checkpoint" in names
    for path in paths:
        if not is_marked or not _is_own_entry(store, path, dlio_has_saved):
            raise UnstallError(
                f"{path.rstrip('/')} is in the way of a checkpoint, and unstall did not write it. Move it away, or "
                "choose another checkpoint.checkpoint_folder."
            )
    return paths


def _is_own_entry(store: Store, path: str, dlio_has_saved: bool) -> bool:
    is_folder = path.endswith("/")
    if store.is_local and os.path.islink(path.rstrip("/")):
        return False
    if ".pb-1" in os.path.basename(path.rstrip("/")):
        return store.is_local and not dlio_has_saved and is_folder == path.endswith("_temp/")
    return not is_folder and is_own_archive(store, path)


def _check_free_space(store: Store, names: Sequence[str], existing: set[str], checkpoint_bytes: int) -> None:
    """Raise UnstallError if the checkpoints do not fit. An old one frees its space only when it is replaced."""
    free, growth, peak_growth = store.free_bytes(), 0, 0
    for name in names:
        old_paths = _find_replaceable(store, store.path(name)) if name in existing else []
        growth += checkpoint_bytes - (0 if free is None else sum(store.size(path) or 0 for path in old_paths))
        peak_growth = max(peak_growth, growth)
    if free is not None and peak_growth > free:
        raise UnstallError(
            f"Writing {units.count(len(names), 'checkpoint')} of {units.size(checkpoint_bytes)} needs "
            f"{units.size(peak_growth)} more in {store.root}, but {units.size(free)} is free. Free some room, write "
            "fewer or smaller checkpoints, or choose another checkpoint.checkpoint_folder."
        )


def _check_writable(store: Store, folder: str) -> None:
    probe = f"{folder}/.unstall-probe-{uuid.uuid4().hex}"
    store.make_folder(folder)
    with explain_errors("write", probe):
        store.create(probe).close()
    store.remove([probe])


def _check_memory(workload: Workload, ranks: Ranks) -> None:
    needed = sum(file.bytes for rank in ranks.local_ranks for file in layout.rank_files(workload, rank, ranks.size))
    if needed > (memory := psutil.virtual_memory().total):
        raise UnstallError(
            f"TensorFlow holds a checkpoint in memory: {units.size(needed)} on this host, which has "
            f"{units.size(memory)}. Use more hosts, or use {USE_PYTORCH}."
        )
