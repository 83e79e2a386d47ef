"""Save and load one rank's part of a checkpoint, and refuse beforehand what would fail."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Sequence

import psutil

from unstall.common import units
from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.checkpoints import folders, sizes, tensorflow_files
from unstall.emulate.checkpoints.backend import Backend, most_overhead, sync
from unstall.emulate.checkpoints.torch_files import TorchFiles
from unstall.emulate.config.workload import Workload
from unstall.emulate.ranks import Ranks
from unstall.emulate.stores import Store, explained, store_of


def check(workload: Workload, ranks: int, saves: Sequence[tuple[int, int]], loads: Sequence[tuple[int, int]]) -> None:
    """Raises UnstallError if those checkpoints, each an epoch and a step, cannot be written and then read."""
    if not saves and not loads:
        return
    sizes.check(workload, ranks)
    if not sizes.total_bytes(workload, ranks):
        raise UsageError(
            "The model has nothing to checkpoint. Set model.num_layers, or model.model_size_bytes with a model.type "
            "other than transformer."
        )
    backend = _backend(workload)
    store = backend.store
    present, written = set(store.names(store.root)), set(saves)
    earlier = [folders.name(*one) for one in loads if one not in written]
    for name in earlier:
        if name not in present:
            raise UnstallError(
                f"There is no checkpoint {store.path(name)} to read. Write it first, lower "
                "checkpoint.num_checkpoints_read, or correct checkpoint.checkpoint_folder."
            )
    for rank in range(ranks if earlier else 0):
        for file in sizes.files_of(workload, rank, ranks):
            for name in earlier:
                backend.check(store.path(name, backend.name(file)), file)
    if saves:
        names = list(dict.fromkeys(folders.name(*one) for one in saves))
        each = sum((file.bytes + most_overhead(file)) * many for file, many in sizes.kinds_of_file(workload, ranks))
        _check_room(store, names, present, each)
        for folder in (store.root, *(store.path(name) for name in names if name in present)):
            _check_writable(store, folder)


class Checkpointer:
    """One rank's. No method is collective, and all raise UnstallError."""

    def __init__(self, workload: Workload, ranks: Ranks) -> None:
        sizes.check(workload, ranks.size)
        self._workload, self._ranks, self._backend = workload, ranks, _backend(workload)
        self._store = self._backend.store
        # The first host's count for all, so that each file has one reader even if the hosts differ.
        shift = ranks.hosts.count(ranks.hosts[0]) if workload.checkpoint.recovery_rank_shift else 0
        self._saved = sizes.files_of(workload, ranks.rank, ranks.size)
        self._loaded = sizes.files_of(workload, (ranks.rank + shift) % ranks.size, ranks.size)
        self._names = {self._backend.name(file) for file in self._saved}
        self._syncs = workload.checkpoint.fsync and self._store.is_local
        self._prepared: tuple[int, int] | None = None
        if workload.framework == "tensorflow":
            _check_memory(workload, ranks)
            tensorflow_files.library()
        elif not self._store.is_local:
            self._store.make_folder(self._store.root)  # connects, which the first load should not pay for

    def prepare(self, epoch: int, step: int) -> None:
        """All of the next save that is not to be timed."""
        if self._saved:
            folder = self._store.path(folders.name(epoch, step))
            folders.claim(self._store, folder, self._replaces)
            if self._syncs:
                sync(folder)  # or the save would pay for the removals
                sync(self._store.root)
            self._backend.prepare(self._saved)
        self._prepared = epoch, step

    def save(self, epoch: int, step: int) -> int:
        """The bytes of the tensors that this rank wrote."""
        if self._prepared != (epoch, step):
            self.prepare(epoch, step)
        self._prepared, folder = None, folders.name(epoch, step)
        for file in self._saved:
            self._backend.save(self._store.path(folder, self._backend.name(file)), file)
        if self._syncs and self._saved:
            sync(self._store.path(folder))
        return sum(file.bytes for file in self._saved)

    def load(self, epoch: int, step: int) -> int:
        """The bytes of the tensors that this rank read."""
        self._prepared, folder = None, folders.name(epoch, step)
        return sum(self._backend.load(self._store.path(folder, self._backend.name(one)), one) for one in self._loaded)

    def _replaces(self, name: str) -> bool:
        """Rank 0 also takes what an earlier run with other ranks or another model left."""
        return name in self._names or (self._ranks.rank == 0 and name not in self._everyones_names)

    @functools.cached_property
    def _everyones_names(self) -> set[str]:
        size = self._ranks.size
        return {self._backend.name(file) for rank in range(size) for file in sizes.files_of(self._workload, rank, size)}


def _backend(workload: Workload) -> Backend:
    store = store_of(workload.storage, workload.checkpoint.checkpoint_folder, under_root=False)
    kind = TorchFiles if workload.framework == "pytorch" else tensorflow_files.TensorflowFiles
    return kind(store, workload.checkpoint)


def _check_room(store: Store, names: Sequence[str], present: set[str], each: int) -> None:
    """An earlier checkpoint frees its room only when its turn comes."""
    free, used, needed = store.free_bytes(), 0, 0
    for name in names:
        old = folders.replaceable(store, store.path(name)) if name in present else []
        used += each - (0 if free is None else sum(store.size(path) or 0 for path in old))
        needed = max(needed, used)
    if free is not None and needed > free:
        raise UnstallError(
            f"Writing {units.count(len(names), 'checkpoint')} of {units.size(each)} needs {units.size(needed)} more in "
            f"{store.root}, but {units.size(free)} is free. Free some room, write fewer or smaller checkpoints, or "
            "choose another checkpoint.checkpoint_folder."
        )


def _check_writable(store: Store, folder: str) -> None:
    probe = f"{folder}/.unstall-probe-{uuid.uuid4().hex}"
    store.make_folder(folder)
    with explained("write", probe):
        store.create(probe).close()
    store.remove(probe)


def _check_memory(workload: Workload, ranks: Ranks) -> None:
    held = sum(file.bytes for rank in ranks.neighbours for file in sizes.files_of(workload, rank, ranks.size))
    if held > (memory := psutil.virtual_memory().total):
        raise UnstallError(
            f"TensorFlow holds a checkpoint in memory: {units.size(held)} on this host, which has "
            f"{units.size(memory)}. Use more hosts, or use {tensorflow_files.INSTEAD}."
        )
