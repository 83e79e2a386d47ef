"""What a close look at one batch and at its process saw. Sizes are bytes, and times nanoseconds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Batch:
    """The structure of one batch, and none of its content."""

    samples: int
    bytes: int
    wide_bytes: int
    """Those in elements of 4 bytes or more."""
    tensors: int
    opaque: bool = False
    """Whether it holds more than could be seen."""
    slots: int | None = None
    """For sequences: tokens and padding together."""
    tokens: int | None = None
    contents: tuple[int, ...] = ()
    """A fingerprint of each of its first samples."""
    keys: tuple[int, ...] = ()
    """The same, of their names and labels alone."""


@dataclass(frozen=True)
class Gil:
    """Totals on who held the interpreter's lock while batches were produced."""

    looks: int = 0
    held: int = 0
    """The looks that had to wait for it."""
    pool_looks: int = 0
    """The looks that found several helper threads at work."""
    pool_held: int = 0
    beside: int = 0
    """Time in those calls of a background thread for which the next two were measured."""
    trainer_cpu: int = 0
    trainer_wakeups: int = 0


@dataclass(frozen=True)
class Files:
    """Totals over a few glances at the files that were open in the middle of a batch."""

    glances: int
    passing: int
    """Sightings of a file that was closed again by the end of the batch."""
    reopened: int
    """Those of them whose file was seen so in several batches."""
    reopened_files: int
    name: str | None
    bytes: int
    """The size of all the files seen."""


@dataclass(frozen=True)
class Look:
    """Taken just after a batch. The counters are totals of the process; None where the system has none."""

    source: int
    time: int
    cpu: int
    own_cpu: int
    """Of the thread that looked, like `queued`."""
    loading: int
    """That thread's time in the source's calls, and the parts of it on a core and waiting for one."""
    loading_cpu: int
    loading_queued: int
    major_faults: int
    gil: Gil
    batch: Batch | None = None
    files: Files | None = None
    made: int | None = None
    """In a worker, how many batches it made before this one."""
    place: int | None = None
    """The same, within the epoch."""
    queued: int | None = None
    read: int | None = None
    storage_read: int | None = None
    memory: int | None = None
    """Resident, without mapped files."""
    copied: int | None = None
    """In a forked worker, the pages of its parent that it has copied."""
    native_threads: int | None = None
    """How many threads that Python does not know are busy."""
