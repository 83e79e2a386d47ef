"""The nodes of a pipeline, as one process described them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Operation:
    """One node. A later event with the same `id` replaces an earlier one."""

    id: int
    source: int
    path: tuple[str, ...]
    """The way to it from the consumer, which is the same in every process. Its consumer's path is one shorter."""
    name: str
    parameters: str = ""
    location: str | None = None
    structure: str | None = None
    threads: int | None = None
    """It runs in so many threads apart from its consumer, and so do its inputs."""
    processes: int | None = None
    waits: bool = False
    """It takes its elements from other threads or processes, so the time that it is blocked is theirs."""
    counted: bool = True
    """False if it is seen only while its consumer is timed."""
    follows: bool = False
    """It is applied to what its consumer has read, as a transform is, and so is drawn after it."""
