"""A loader and its training loop, reduced to what decides their speed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unstall.runfile.run import Rows


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Times are seconds as they would be with a core to spare; the replay adds the waits for one."""

    epochs: tuple[int, ...]
    """The batches in each."""
    work: Rows
    """To make each of a run of typical batches."""
    work_cores: float
    """How many cores that keeps busy: under 1 if it blocks, and over 1 if it has threads."""
    step: Rows
    step_on_cpu: float
    """The part of a step that needs the CPU; the rest is the accelerator's."""
    step_cores: float

    workers: int
    usable_workers: int | None = None
    """If the dataset has work for only so many."""
    prefetch: int = 2
    in_order: bool = True
    persistent: bool = False
    background: bool = False
    """A thread of the program's own reads the loader, so the step does not wait while that receives a batch."""

    # For each batch that comes from a worker.
    send: float
    receive: float
    receive_delay: float
    """More, while the worker is busy and slow to give up its GIL."""
    freeing: float
    serial: float = 0
    """The loader's own work in the trainer."""
    sharing: float
    """The part of `work` that goes on writing into shared memory, which a loader without workers is spared."""

    # For each epoch.
    opening: float
    refill: float = 0
    """Each worker's first batch takes so much longer."""

    # For each worker that starts.
    launch: float
    start_up: float
    shutdown: float

    cores: float
    other_load: float = 0
    """The cores that other programs use."""
