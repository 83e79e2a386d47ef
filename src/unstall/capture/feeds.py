"""A source of batches as the recorder knows it, and how a loader that is built anew is recognised."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from time import monotonic_ns
from typing import Any
from zlib import crc32

from unstall.capture import concealing, versions
from unstall.capture.device.clock import Clock
from unstall.capture.freeing import Freeing
from unstall.capture.graph.beside import Beside
from unstall.capture.inspection.batches import SampleCounter
from unstall.capture.inspection.locations import user_call_lines
from unstall.capture.recorder import Recorder
from unstall.capture.sampler.account import Account
from unstall.capture.snapshots.inspector import Inspector
from unstall.runfile.codes import UNKNOWN

_COUNTS = ("batch_size", "num_workers", "prefetch_factor")  # which a user may give as True, or as one of NumPy's
# Each launcher's variables for a process's rank and for the number of ranks.
_RANK_VARIABLES = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
}


class Feed:
    """One source within one recorder."""

    def __init__(self, recorder: Recorder, **description: Any) -> None:
        concealing.conceal_modules()
        self.recorder = recorder
        self.id = next(recorder.ids)
        self.account = Account(self.id)
        self.inspector = Inspector(recorder.writer, self.account, (monotonic_ns() - recorder.started) / 1e9)
        self.counter = SampleCounter()
        self.freeing = Freeing()
        self.count_fn: Callable[[Any], int] | None = None
        self.trusts_items = False
        """Whether each item that is collated is one sample, so that no look at the batch is needed."""
        self.usual_samples = UNKNOWN
        """What its settings say of a batch's size, for batches that do not show it."""
        self.keeps_batches = True
        """False for a wrapper that is known to regroup the samples of the loader inside."""
        self.key = description.get("key")
        self._outer: int | None = None
        self.name, self.location = str(description["name"]), description.get("location")
        self.tree = recorder.forest.tree(self.key, self.id)
        self.account.anchor = self.tree.root
        self.clock: Clock | None = None
        if note := versions.note_if_unknown(str(description.get("library"))):
            recorder.note(note)
        description |= {key: int(description[key]) for key in _COUNTS if description.get(key) is not None}
        if "rank" not in description:
            description["rank"], description["world_size"] = _rank_and_world_size()
        recorder.writer.event("source", id=self.id, **description)

    def begin_epoch(self) -> None:
        """Count the epoch, together with those of the loaders that this one was rebuilt from."""
        self.account.epoch = self.recorder.epochs[self.key]
        self.recorder.epochs[self.key] += 1
        self.inspector.begin_epoch(self.account.epoch)

    def feeds(self, outer: Account) -> None:
        """Note that another source takes its batches from this one."""
        if outer.source not in (self.id, self._outer):
            self._outer = outer.source
            outer.has_workers |= self.account.has_workers
            self.recorder.writer.event("link", inner=self.id, outer=outer.source)


class Origin:
    """Where the user's code made a source.

    Sources made by the same lines are one loader, rebuilt, unless several are made before any is used: those
    stand side by side, like `{split: DataLoader(...) for split in splits}`, and each has a slot of its own.
    """

    def __init__(self) -> None:
        self._lines = user_call_lines()
        self._unused = _unused.setdefault(self._lines, weakref.WeakSet())
        self._slot = len(self._unused)
        self._unused.add(self)
        self._feed: Feed | None = None

    def feed(self, recorder: Recorder, make: Callable[..., Feed]) -> Feed:
        """This source's feed. On first use in a recorder, `make(recorder, key=, location=)` creates it."""
        if self._feed is None or self._feed.recorder is not recorder:
            if self in self._unused:
                self._unused.clear()
            key = f"{crc32(repr(self._lines).encode(errors='replace')):08x}.{self._slot}"
            self._feed = make(recorder, key=key, location=self._lines[0] if self._lines else None)
        return self._feed


_unused: dict[tuple[str, ...], weakref.WeakSet[Origin]] = {}
_origins: Beside[Origin] = Beside()


def origin_of(source: object) -> Origin:
    """The origin of one of the user's objects; the first call fixes it.

    It is kept beside the object, because frameworks copy, pickle and rebuild loaders from their attributes.
    """
    return _origins.get(id(source)) or _origins.keep(source, Origin())


def _rank_and_world_size() -> tuple[int, int | None]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank()), int(distributed.get_world_size())
    for rank_name, size_name in _RANK_VARIABLES.items():
        rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
        if rank.isdecimal():
            if rank_name == "SLURM_PROCID" and not int(rank):
                # A batch script is task 0 of the whole allocation too, although it runs alone. Only srun sets this.
                size = os.environ.get("SLURM_STEP_NUM_TASKS", "")
            return int(rank), int(size) if size.isdecimal() else None
    return 0, None
