"""A run as it was recorded. Times are nanoseconds on the recording host's monotonic clock."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Rows = NDArray[Any]

Role = Literal["train", "eval", "unknown"]


@dataclass(frozen=True)
class Manifest:
    """What was run, and where."""

    format: str
    version: int
    unstall: str
    created: str
    command: tuple[str, ...]
    python: str
    platform: str
    cpu: str | None
    cores: int | None
    cpu_limit: float | None
    memory_limit_bytes: int | None
    git_commit: str | None
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Process:
    """The first event of every stream."""

    kind: Literal["consumer", "worker", "system"]
    host: str
    pid: int
    python: str
    started: int
    unix_offset: int
    """Added to a time of this stream, it gives nanoseconds since 1970."""
    consumer: str | None = None
    """For a worker, the name of the stream that takes its batches."""
    source: int | None = None
    worker: int | None = None


@dataclass(frozen=True)
class Source:
    """One loader object, watched iterable or function. Those that share a `key` are one loader, rebuilt."""

    id: int
    key: str
    name: str
    rank: int
    location: str | None = None
    role: Role | None = None
    library: str | None = None
    shuffled: bool | None = None
    batch_size: int | None = None
    num_workers: int | None = None
    prefetch_factor: int | None = None
    persistent_workers: bool | None = None
    pin_memory: bool | None = None
    in_order: bool | None = None


@dataclass(frozen=True)
class Link:
    """The source `outer` takes its batches from the source `inner`."""

    inner: int
    outer: int


@dataclass(frozen=True)
class Frame:
    """One line of one function."""

    function: str
    module: str
    file: str
    short_file: str
    line: int
    origin: Literal["user", "library", "stdlib", "label"]


@dataclass(frozen=True)
class End:
    """The last event of a stream that was closed in order."""

    time: int
    error: str | None = None
    """The type of the exception, or the name of the signal, that stopped the program."""
    status: int | None = None
    recording_failed: bool = False


@dataclass(frozen=True)
class Stream:
    """All that one process wrote. runfile/layout.py gives the columns of the tables."""

    name: str
    process: Process
    sources: dict[int, Source]
    links: tuple[Link, ...]
    stacks: dict[int, tuple[Frame, ...]]
    """Outermost frame first."""
    notes: tuple[str, ...]
    end: End | None
    calls: Rows
    work: Rows
    weights: Rows
    usage: Rows


@dataclass(frozen=True)
class Run:
    """A whole run folder."""

    manifest: Manifest
    streams: tuple[Stream, ...]
    torn: tuple[str, ...]
    """The files that stop in the middle of a block."""
    attached: bool
    """Whether any Python process loaded the recorder."""
